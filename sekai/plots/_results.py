"""Pictures of results: policies side by side, an account over time, and strategies on one history."""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from sekai.plots._style import (
    BLUE,
    GREEN,
    GREY,
    INK,
    PALETTE,
    RED,
    equity_scale,
    legend,
    matplotlib,
    numbers,
    panels,
    require_columns,
    shortened,
    time_axis,
    whole_ticks,
)
from sekai.utils import _checks as check

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MEANS = ["mean", "ci_low", "ci_high"]
_GAPS = ["difference", "difference_low", "difference_high"]
_AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}  # for a user's names
WEIGHT_PREFIX = "weight:"


def comparison(evaluation: Any, optimum: float | None = None) -> "Figure":
    """Each policy's mean return with its interval, and its paired difference from the baseline.

    `evaluation` is what `evaluate` returns, or its `to_frame()`. A difference is green or red if its
    interval excludes zero. An interval with no end is dotted, and runs to the edge.
    """
    frame = evaluation
    if not hasattr(evaluation, "columns") and hasattr(evaluation, "to_frame"):
        frame = evaluation.to_frame()
        optimum = getattr(evaluation, "optimum", None) if optimum is None else optimum
    require_columns(frame, *_MEANS)
    is_paired = len(frame) > 1 and set(_GAPS) <= set(frame.columns)
    size = (10 if is_paired else 7, min(1.4 + 0.5 * len(frame), 40))
    figure, axes = panels(size, 1, 1 + is_paired, sharey=True)

    if optimum is not None:
        line = axes[0].axvline(check.real("optimum", optimum), color=INK, linestyle="--", linewidth=1)
        legend(axes[0], [line], [f"optimum {optimum:.5g}"])
    _draw_intervals(axes[0], frame[_MEANS].to_numpy(float), [BLUE] * len(frame))
    axes[0].set(xlabel="mean return of an episode", ylim=(len(frame) - 0.5, -0.7))
    axes[0].set_yticks(range(len(frame)), map(shortened, frame.index), size=10, **_AS_TYPED)
    if is_paired:
        gaps = frame[_GAPS].to_numpy(float)
        _draw_differences(axes[1], gaps)
        baseline = next(iter(frame.index[(gaps == 0).all(1)]), "the baseline")
        baseline = baseline if frame is evaluation else getattr(evaluation, "baseline", baseline)
        axes[1].set_xlabel(f"paired difference from {shortened(baseline)}", **_AS_TYPED)
    return figure


def _draw_differences(axes: "Axes", gaps: np.ndarray, digits: str = ".4g") -> None:
    """`_draw_intervals` around zero, in green or red where one excludes it."""
    axes.axvline(0, color=GREY, linewidth=1)
    colors = [GREEN if low > 0 else RED if high < 0 else GREY for _, low, high in gaps]
    _draw_intervals(axes, gaps, colors, digits)


def _draw_intervals(axes: "Axes", rows: np.ndarray, colors: list[str], digits: str = ".4g") -> None:
    """`rows` is `(P, 3)`: centre, low and high."""
    axes.margins(x=0.1)
    axes.grid(False, axis="y")
    axes.tick_params(axis="y", length=0)
    for y, ((centre, low, high), color) in enumerate(zip(rows, colors, strict=True)):
        if np.isfinite([low, high]).all():
            axes.plot([low, high], [y, y], color=color, linewidth=2.5, alpha=0.6, solid_capstyle="butt")
        else:
            axes.axhline(y, color=color, linestyle=":", linewidth=1.5)
        if np.isfinite(centre):
            axes.plot(centre, y, "o", color=color)
            place: dict[str, Any] = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
            axes.annotate(format(centre, digits), (centre, y), size=8, color=INK, bbox=backing, **place)


def backtest(frame: Any) -> "Figure":
    """Equity, drawdown and weights over the frame's index.

    `frame` is what `sekai.backtest` returns, or a DataFrame with the column "equity" and a column
    "weight:NAME" for each asset. Shorts hang below zero. Beyond ten assets, the smallest are drawn as one.
    """
    frame = frame if hasattr(frame, "columns") else getattr(frame, "frame", frame)
    require_columns(frame, "equity")
    held = [name for name in frame.columns if str(name).startswith(WEIGHT_PREFIX)]
    times, equity = frame.index.to_numpy(), numbers("equity", frame["equity"])
    ratios = [3, 1.3, 3][: 3 if held else 2]
    figure, axes = panels((10, 7 if held else 4.5), len(ratios), sharex=True, height_ratios=ratios)

    axes[0].plot(times, equity, color=BLUE, linewidth=1.4)
    equity_scale(axes[0], equity.min(), equity.max())
    drawdown = equity / np.fmax.accumulate(equity) - 1
    axes[1].fill_between(times, drawdown, color=RED, alpha=0.45, linewidth=0)
    axes[1].set(ylabel="drawdown", ylim=(1.08 * np.nanmin(drawdown, initial=-0.01), 0))
    if held:
        names = [name.removeprefix(WEIGHT_PREFIX) for name in held]
        _weights(axes[2], times, np.nan_to_num(frame[held].to_numpy(float)), names)
    for one in axes:
        one.margins(x=0)
    for one in axes[1:]:
        one.yaxis.set_major_formatter(matplotlib("ticker").PercentFormatter(1))
    time_axis(axes[-1], times)
    if times.dtype.kind == "M" and len(times) == 1:
        axes[-1].set_xlim(times[0], times[0] + np.timedelta64(7, "D"))
    elif times.dtype.kind == "i":
        whole_ticks(axes[-1].xaxis)
    figure.align_ylabels()
    return figure


def _weights(axes: "Axes", times: np.ndarray, weights: np.ndarray, names: list[str]) -> None:
    shown = np.sort(np.argsort(-np.abs(weights).sum(0), kind="stable")[: len(PALETTE)])
    labels, colors = [names[i] for i in shown], list(PALETTE[: len(shown)])
    if len(names) > len(shown):
        labels, colors = [*labels, f"{len(names) - len(shown)} others"], [*colors, "#c9cdd2"]
    for side in (weights.clip(min=0), weights.clip(max=0)):
        layers = [*side[:, shown].T, np.delete(side, shown, axis=1).sum(1)][: len(labels)]
        areas = axes.stackplot(times, layers, colors=colors, step="post", linewidth=0, alpha=0.9)
    axes.axhline(0, color=INK, linewidth=0.8)
    axes.use_sticky_edges = bool(weights.min() >= 0)
    axes.set_ylabel("weights")
    legend(axes, areas[::-1], labels[::-1], beside=True)


def study(
    equity: Mapping[str, pd.DataFrame],
    table: pd.DataFrame,
    baseline: str,
    retrained: Any = (),
    turnover: Mapping[str, pd.DataFrame] | None = None,
) -> "Figure":
    """Each account's equity, drawdown and turnover, and each strategy's Sharpe ratio and its difference.

    `equity` and `turnover` have a DataFrame for each strategy, with a column for each seed, and `table` is a
    `Study`'s `to_frame()`. The dates in `retrained` are marked below the curves.
    """
    require_columns(table, "sharpe", "sharpe_low", "sharpe_high")
    over_time = {"equity": equity, "drawdown": {name: x / x.cummax() - 1 for name, x in equity.items()}}
    if turnover is not None:
        over_time["total turnover"] = {name: traded.cumsum() for name, traded in turnover.items()}
    heights = [*[4.2, 1.5, 1.5][: len(over_time)], min(0.9 + 0.38 * len(table), 20)]
    figure, (*wide, ratios, gaps) = panels((10, sum(heights)), len(heights), 2, height_ratios=heights)
    colors = list(itertools.islice(itertools.cycle(PALETTE), len(equity)))

    for place, (label, curves) in enumerate(over_time.items()):
        axes, lines = wide[2 * place], []
        wide[2 * place + 1].remove()
        axes.set_subplotspec(axes.get_gridspec()[place, :])
        for seeds, color in zip(curves.values(), colors, strict=True):
            times, width = seeds.index.to_numpy(), 1.4 if seeds.shape[1] == 1 and not place else 0.9
            lines.append(axes.plot(times, seeds.to_numpy(), color=color, linewidth=width)[0])
        time_axis(axes, times)
        if place:
            axes.set_ylabel(label)
            axes.yaxis.set_major_formatter(matplotlib("ticker").PercentFormatter(1))
        else:
            equity_scale(axes, *axes.dataLim.intervaly)
            axes.plot(retrained, [0] * len(retrained), "|", color=INK, transform=axes.get_xaxis_transform())
            legend(axes, lines, list(equity), beside=True)

    _draw_intervals(ratios, table[["sharpe", "sharpe_low", "sharpe_high"]].to_numpy(float), colors, ".2f")
    _draw_differences(gaps, table[_GAPS].to_numpy(float), ".2f")
    ratios.set_yticks(range(len(table)), map(shortened, table.index), size=10, **_AS_TYPED)
    ratios.set(xlabel="Sharpe ratio", ylim=(len(table) - 0.5, -0.9))
    gaps.set(yticks=[], ylim=ratios.get_ylim())
    gaps.set_xlabel(f"difference from {shortened(baseline)}", **_AS_TYPED)
    return figure
