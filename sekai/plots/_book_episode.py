"""A picture of one episode in an order book."""

from typing import Any

import numpy as np
import pandas as pd

from sekai.plots._style import (
    BLUE,
    GREEN,
    GREY,
    INK,
    RED,
    legend,
    panels,
    require_columns,
    time_axis,
    whole_ticks,
)

_OWN = ("inventory", "bid_quote", "ask_quote", "buy_price", "sell_price")


def book_episode(frame: pd.DataFrame) -> Any:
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
    bottom.fill_between(times, frame["inventory"], step="post", color=BLUE, alpha=0.6, linewidth=0)
    bottom.axhline(0, color=INK, linewidth=0.8)
    bottom.set_ylabel("inventory in lots")
    for axes in (top, bottom):
        whole_ticks(axes.yaxis)
    time_axis(bottom, times)
    figure.align_ylabels()
    return figure


def _shade(axes: Any, frame: pd.DataFrame, side: str, color: str) -> Any:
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
