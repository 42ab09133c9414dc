"""Several strategies on one history."""

import itertools
from collections.abc import Mapping
from typing import Any

from sekai.plots import _style as style
from sekai.plots._comparison import draw_differences, draw_intervals


def study(equity: Mapping[str, Any], table: Any, baseline: str, retrained: Any = ()) -> Any:
    """Each account's equity, and each strategy's Sharpe ratio and its difference from `baseline`.

    `equity` has a DataFrame for each strategy, with a column for each seed, and `table` is a `Study`'s
    `to_frame()`. The dates in `retrained` are marked below the curves.
    """
    style.require_columns(table, "sharpe", "sharpe_low", "sharpe_high")
    height = min(0.9 + 0.38 * len(table), 20)
    figure, axes = style.panels((10, 4.2 + height), 2, 2, height_ratios=[4.2, height])
    curves, right, ratios, gaps = axes
    right.remove()
    curves.set_subplotspec(curves.get_gridspec()[0, :])

    colors, lines = list(itertools.islice(itertools.cycle(style.PALETTE), len(equity))), []
    for seeds, color in zip(equity.values(), colors, strict=True):
        times, alone = seeds.index.to_numpy(), seeds.shape[1] == 1
        drawn = curves.plot(times, seeds.to_numpy(), color=color, linewidth=1.4 if alone else 0.9)
        lines.append(drawn[0])
    style.equity_scale(curves, *curves.dataLim.intervaly)
    curves.plot(retrained, [0] * len(retrained), "|", color=style.INK, transform=curves.get_xaxis_transform())
    style.time_axis(curves, times)
    style.legend(curves, lines, list(equity), beside=True)

    draw_intervals(ratios, table[["sharpe", "sharpe_low", "sharpe_high"]].to_numpy(float), colors, ".2f")
    draw_differences(gaps, table[["difference", "difference_low", "difference_high"]].to_numpy(float), ".2f")
    plain = {"parse_math": False, "usetex": False}
    ratios.set_yticks(range(len(table)), map(style.shortened, table.index), size=10, **plain)
    ratios.set(xlabel="Sharpe ratio", ylim=(len(table) - 0.5, -0.9))
    gaps.set(yticks=[], ylim=ratios.get_ylim())
    gaps.set_xlabel(f"difference from {style.shortened(baseline)}", **plain)
    return figure
