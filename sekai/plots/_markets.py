"""Pictures of market making, liquidation, positions and the order book."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sekai.plots._style import (
    BLUE,
    GREEN,
    GREY,
    INK,
    PALETTE,
    RED,
    legend,
    numbers,
    panels,
    require_columns,
    time_axis,
    whole_ticks,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PATHS = 50
_OWN = ("inventory", "bid_quote", "ask_quote", "buy_price", "sell_price")


def quotes(
    mid: ArrayLike, bid: ArrayLike, ask: ArrayLike, inventory: ArrayLike, *, steps: ArrayLike | None = None
) -> "Figure":
    """A dealer's quotes around the mid price, above the inventory. Each is `(T,)`; NaN is no quote."""
    mid = numbers("mid", mid)
    n = len(mid)
    bid, ask, held = numbers("bid", bid, n), numbers("ask", ask, n), numbers("inventory", inventory, n)
    x = np.arange(n) if steps is None else numbers("steps", steps, n)
    figure, (top, bottom) = panels((8, 5), 2, sharex=True, height_ratios=[2, 1])
    lines = [
        top.plot(x, y, color=color, linewidth=width)[0]
        for y, color, width in ((ask, RED, 0.9), (mid, INK, 1.4), (bid, GREEN, 0.9))
    ]
    legend(top, lines, ["ask", "mid", "bid"])
    top.set(ylabel="price", xmargin=0)
    top.ticklabel_format(axis="y", useOffset=False)
    _inventory(bottom, x, held, "inventory")
    figure.align_ylabels()
    return figure


def liquidation(
    holdings: ArrayLike, closed_form: ArrayLike | None = None, *, periods: ArrayLike | None = None
) -> "Figure":
    """What is left to sell after each period, against the Almgren-Chriss schedule `closed_form`.

    `holdings` is `(T,)`, or `(T, N)` for N paths of which the first 50 are drawn. Row 0 is the start,
    unless `periods` `(T,)` numbers the rows otherwise.
    """
    holdings = numbers("holdings", holdings, ndims=(1, 2))
    paths = holdings.reshape(len(holdings), -1)[:, :_MOST_PATHS]
    figure, (axes,) = panels((8, 5))
    look = {"marker": "o", "markersize": 4} if paths.shape[1] == 1 and len(paths) < 100 else {}
    x = np.arange(len(paths)) if periods is None else numbers("periods", periods, len(paths))
    lines = axes.plot(x, paths, color=BLUE, alpha=max(1 / paths.shape[1], 0.3), **look)[:1]
    if closed_form is not None:
        lines += axes.plot(numbers("closed_form", closed_form), color=INK, linestyle="--", linewidth=1.2)
    legend(axes, lines, ["policy", "Almgren-Chriss"][: len(lines)])
    axes.set(xlabel="period", ylabel="left to sell", xmargin=0.01)
    axes.yaxis.set_major_formatter("{x:,.10g}")
    whole_ticks(axes.xaxis)
    return figure


def positions(
    wealth: ArrayLike, held: ArrayLike, delta: ArrayLike | None = None, *, steps: ArrayLike | None = None
) -> "Figure":
    """A trader's wealth `(T,)`, above the positions `held`, and for a hedge the option's `delta` `(T,)`.

    `held` is `(T,)`, or `(T, A)` for A assets of which the first 50 are drawn.
    """
    wealth = numbers("wealth", wealth)
    n = len(wealth)
    held = numbers("held", held, n, ndims=(1, 2)).reshape(n, -1)[:, :_MOST_PATHS]
    x = np.arange(n) if steps is None else numbers("steps", steps, n)
    figure, (top, bottom) = panels((8, 5), 2, sharex=True)
    top.plot(x, wealth, color=INK, linewidth=1.4)
    top.set_ylabel("wealth")
    bottom.set_prop_cycle(color=PALETTE)
    # Each position was held over the step that led to its row.
    lines = bottom.step(x, held, where="pre", linewidth=1.2)[:1]
    if delta is not None:
        lines += bottom.plot(x, numbers("delta", delta, n), color=INK, linestyle="--", linewidth=1.2)
        legend(bottom, lines, ["held", "delta"])
    bottom.set_ylabel("position")
    time_axis(bottom, x)
    figure.align_ylabels()
    return figure


def depth(book: ArrayLike) -> "Figure":
    """The lots at each price as bars, and their running total from the touch outwards.

    `book` is the tuple from `OrderBook.depth(levels)`, or a `(levels, 4)` "book" observation.
    """
    is_observed = not isinstance(book, tuple)
    table = numbers("book", book, ndims=(2,))
    table = table.T if is_observed else table
    if len(table) != 4:
        raise ValueError("book must be the four arrays of OrderBook.depth, or have the shape (levels, 4)")
    figure, (axes,) = panels((8, 5))
    handles = []
    for prices, sizes, color, outwards in ((table[0], table[1], GREEN, -0.5), (table[2], table[3], RED, 0.5)):
        prices, sizes = prices[sizes > 0], sizes[sizes > 0]
        handles.append(axes.fill_between([], [], color=color, linewidth=0))
        if len(prices):
            axes.bar(prices, sizes, width=0.8, color=color, zorder=2)
            edges, totals = np.append(prices - outwards, prices[-1] + outwards), sizes.cumsum()
            axes.fill_between(edges, np.append(totals, totals[-1]), step="post", color=color, alpha=0.15)
    legend(axes, handles, ["bids", "asks"])
    axes.set(xlabel="ticks from the mid" if is_observed else "price in ticks", ylabel="lots, and their total")
    axes.ticklabel_format(axis="x", useOffset=False, style="plain")
    whole_ticks(axes.xaxis)
    whole_ticks(axes.yaxis)
    return figure


def book_episode(frame: pd.DataFrame) -> "Figure":
    """The resting lots as shading, with the mid and the agent's quotes and fills, above its inventory.

    `frame` is what `Evaluation.episode` returns.
    """
    require_columns(frame, *_OWN, "bid_price_1", "ask_price_1")
    times = frame.index.to_numpy()
    figure, (top, bottom) = panels((10, 6), 2, sharex=True, height_ratios=[3, 1])
    handles = [_shade(top, frame, side, color) for side, color in (("bid", GREEN), ("ask", RED))]
    for quote in ("bid_quote", "ask_quote"):  # each was set or kept in the step that ends on its row
        line = top.hlines(frame[quote].to_numpy()[1:], times[:-1], times[1:], color=INK, linewidth=1.5)
    mid = (frame["bid_price_1"] + frame["ask_price_1"]) / 2
    handles += [*top.step(times, mid, where="post", color=GREY, linewidth=1, zorder=1.5), line]
    fills = frame[["buy_price", "sell_price"]].count().sum()
    area = np.interp(fills, [20, 150], [70, 20])  # many large markers would hide the quotes
    for price, marker, color in (("buy_price", "^", GREEN), ("sell_price", "v", RED)):
        look = {"marker": marker, "color": color, "edgecolor": INK, "linewidth": 0.5, "zorder": 3}
        handles.append(top.scatter(times, frame[price], s=area, **look))
    legend(top, handles, ["bids", "asks", "mid", "own quotes", "bought", "sold"])
    top.set_ylabel("price in ticks")
    top.ticklabel_format(axis="y", useOffset=False, style="plain")
    whole_ticks(top.yaxis)
    _inventory(bottom, times, frame["inventory"], "inventory in lots")
    figure.align_ylabels()
    return figure


def _shade(axes: "Axes", frame: pd.DataFrame, side: str, color: str) -> Any:
    """One line for each level and step, darker for more lots. Returns a handle for the legend."""
    prices, sizes = (frame.filter(like=f"{side}_{part}_").to_numpy(float)[:-1] for part in ("price", "size"))
    step, level = np.nonzero(sizes > 0)
    lots, times = sizes[step, level], frame.index.to_numpy()
    if len(lots):
        darkness = 0.08 + 0.42 * np.minimum(lots / np.quantile(lots, 0.95), 1)
        axes.hlines(
            prices[step, level], times[step], times[step + 1], color=color, alpha=darkness, linewidth=3
        )
    return axes.fill_between(times[:0], [], color=color, alpha=0.35, linewidth=0)


def _inventory(axes: "Axes", times: np.ndarray, held: np.ndarray, label: str) -> None:
    axes.fill_between(times, held, step="post", color=BLUE, alpha=0.6, linewidth=0)
    axes.axhline(0, color=INK, linewidth=0.8)
    axes.set_ylabel(label)
    whole_ticks(axes.yaxis)
    time_axis(axes, times)
