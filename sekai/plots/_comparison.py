"""Policies side by side."""

from typing import Any

import numpy as np

from sekai.plots._style import BLUE, GREEN, GREY, INK, RED, legend, panels, require_columns, shortened
from sekai.utils import _checks as check

_MEANS = ["mean", "ci_low", "ci_high"]
_GAPS = ["difference", "difference_low", "difference_high"]


def comparison(evaluation: Any, optimum: float | None = None) -> Any:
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
    draw_intervals(axes[0], frame[_MEANS].to_numpy(float), [BLUE] * len(frame))
    axes[0].set(xlabel="mean return of an episode", ylim=(len(frame) - 0.5, -0.7))
    axes[0].set_yticks(
        range(len(frame)), map(shortened, frame.index), parse_math=False, usetex=False, size=10
    )
    if is_paired:
        gaps = frame[_GAPS].to_numpy(float)
        draw_differences(axes[1], gaps)
        baselines = frame.index[(gaps == 0).all(1)]
        baseline = getattr(
            None if frame is evaluation else evaluation, "baseline", next(iter(baselines), "the baseline")
        )
        axes[1].set_xlabel(f"paired difference from {shortened(baseline)}", parse_math=False, usetex=False)
    return figure


def draw_differences(axes: Any, gaps: np.ndarray, digits: str = ".4g") -> None:
    """`draw_intervals` around zero, in green or red where one excludes it."""
    axes.axvline(0, color=GREY, linewidth=1)
    draw_intervals(
        axes, gaps, [GREEN if low > 0 else RED if high < 0 else GREY for _, low, high in gaps], digits
    )


def draw_intervals(axes: Any, rows: np.ndarray, colors: list[str], digits: str = ".4g") -> None:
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
            place = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
            axes.annotate(format(centre, digits), (centre, y), size=8, color=INK, bbox=backing, **place)
