"""An account over time."""

from typing import Any

import numpy as np

from sekai.plots import _style as style

WEIGHT_PREFIX = "weight:"


def backtest(frame: Any) -> Any:
    """Equity, drawdown and weights over the frame's index.

    `frame` is what `sekai.backtest` returns, or a DataFrame with the column "equity" and a column
    "weight:NAME" for each asset. Shorts hang below zero. Beyond ten assets, the smallest are drawn as one.
    """
    frame = frame if hasattr(frame, "columns") else getattr(frame, "frame", frame)
    style.require_columns(frame, "equity")
    held = [name for name in frame.columns if str(name).startswith(WEIGHT_PREFIX)]
    times, equity = frame.index.to_numpy(), style.numbers("equity", frame["equity"])
    ratios = [3, 1.3, 3][: 3 if held else 2]
    figure, axes = style.panels((10, 7 if held else 4.5), len(ratios), sharex=True, height_ratios=ratios)

    axes[0].plot(times, equity, color=style.BLUE, linewidth=1.4)
    style.equity_scale(axes[0], equity.min(), equity.max())
    drawdown = equity / np.fmax.accumulate(equity) - 1
    axes[1].fill_between(times, drawdown, color=style.RED, alpha=0.45, linewidth=0)
    axes[1].set(ylabel="drawdown", ylim=(1.08 * np.nanmin(drawdown, initial=-0.01), 0))
    if held:
        names = [name.removeprefix(WEIGHT_PREFIX) for name in held]
        _weights(axes[2], times, np.nan_to_num(frame[held].to_numpy(float)), names)
    for one in axes:
        one.margins(x=0)
    for one in axes[1:]:
        one.yaxis.set_major_formatter(style.matplotlib("ticker").PercentFormatter(1))
    style.time_axis(axes[-1], times)
    if times.dtype.kind == "M" and len(times) == 1:
        axes[-1].set_xlim(times[0], times[0] + np.timedelta64(7, "D"))
    elif times.dtype.kind == "i":
        style.whole_ticks(axes[-1].xaxis)
    figure.align_ylabels()
    return figure


def _weights(axes: Any, times: np.ndarray, weights: np.ndarray, names: list[str]) -> None:
    shown = np.sort(np.argsort(-np.abs(weights).sum(0), kind="stable")[: len(style.PALETTE)])
    labels, colors = [names[i] for i in shown], list(style.PALETTE[: len(shown)])
    if len(names) > len(shown):
        labels, colors = [*labels, f"{len(names) - len(shown)} others"], [*colors, "#c9cdd2"]
    for side in (weights.clip(min=0), weights.clip(max=0)):
        layers = [*side[:, shown].T, np.delete(side, shown, axis=1).sum(1)][: len(labels)]
        areas = axes.stackplot(times, layers, colors=colors, step="post", linewidth=0, alpha=0.9)
    axes.axhline(0, color=style.INK, linewidth=0.8)
    axes.use_sticky_edges = bool(weights.min() >= 0)
    axes.set_ylabel("weights")
    style.legend(axes, areas[::-1], labels[::-1], beside=True)
