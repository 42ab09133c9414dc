"""The look that the figures share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sekai.utils._extras import require
from sekai.utils._text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, RED, GREY, INK = "#2a6fb0", "#e08a1e", "#2e8b67", "#c8463d", "#9aa0a6", "#30343a"
PALETTE = (BLUE, ORANGE, GREEN, RED, "#8661b5", "#8c6248", "#dd82bb", "#b0b235", "#3fb8c9", "#1c3557")
_LONGEST_NAME = 40


def matplotlib(module: str) -> Any:
    return require(f"matplotlib.{module}", "plots")


def panels(
    size: tuple[float, float], rows: int = 1, columns: int = 1, **layout: Any
) -> tuple["Figure", np.ndarray]:
    """A figure of `size` inches, and its axes in a flat array."""
    figure = matplotlib("figure").Figure(figsize=size, dpi=100, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **layout).ravel()
    for one in axes:
        one.spines[["top", "right"]].set_visible(False)
        one.spines[["left", "bottom"]].set_color(GREY)
        one.tick_params(color=GREY, labelsize=9)
        one.grid(color="#e8eaed", linewidth=0.8)
        one.set_axisbelow(True)
    return figure, axes


def shortened(name: object) -> str:
    text = printable(" ".join(str(name).split()))
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"


def legend(axes: "Axes", handles: Sequence[Any], names: Sequence[Any], *, beside: bool = False) -> None:
    """A legend above or beside `axes`, in which `$` and a leading `_` mean nothing special."""
    place: dict[str, Any] = (
        {"loc": "upper left", "bbox_to_anchor": (1, 1), "labelspacing": 0.25}
        if beside
        else {"loc": "lower right", "bbox_to_anchor": (1, 1), "ncols": len(names), "borderaxespad": 0}
    )
    drawn = axes.legend(handles, ["name"] * len(names), frameon=False, fontsize=9, **place)
    for text, name in zip(drawn.get_texts(), names, strict=True):
        text.set(text=shortened(name), parse_math=False, usetex=False)


def time_axis(axes: "Axes", times: np.ndarray) -> None:
    if times.dtype.kind == "M":
        axes.xaxis.set_major_formatter(
            matplotlib("dates").ConciseDateFormatter(axes.xaxis.get_major_locator())
        )
    else:
        axes.set_xlabel("step")
    axes.margins(x=0)


def equity_scale(axes: "Axes", least: float, most: float) -> None:
    """Label the y axis, and make it logarithmic if equity spans so much that its early moves would vanish."""
    axes.set_ylabel("equity")
    if least > 0 and most > 20 * least:
        axes.set(yscale="log", ylabel="equity (log scale)")
        axes.yaxis.set_major_formatter("{x:g}")


def whole_ticks(axis: Any) -> None:
    axis.set_major_locator(matplotlib("ticker").MaxNLocator("auto", integer=True, min_n_ticks=1))


def numbers(
    name: str, values: object, length: int | None = None, ndims: tuple[int, ...] = (1,)
) -> np.ndarray:
    """`values` as a float64 array that is not empty, of `length` rows if that is given."""
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None
    if array.ndim not in ndims or not array.size:
        allowed = " or ".join(map(str, ndims))
        raise ValueError(f"{name} must have {allowed} dimension(s) and some values, got shape {array.shape}")
    if length is not None and len(array) != length:
        raise ValueError(f"{name} must have {length} rows, got {len(array)}")
    return array


def require_columns(frame: Any, *names: str) -> None:
    if missing := [name for name in names if name not in getattr(frame, "columns", ())]:
        raise ValueError(f"a DataFrame with the column {missing[0]!r} is needed")
    if not len(frame):
        raise ValueError("the DataFrame has no rows")
