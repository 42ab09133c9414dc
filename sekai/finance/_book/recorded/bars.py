"""What a recording shows by time: its trades, its bars and its volume."""

import numpy as np
import pandas as pd

from sekai.finance._book.recorded.clock import DAY
from sekai.finance._book.recorded.decisions import multiples
from sekai.finance._book.recorded.recording import Depth, Recording, Trades


def touch_at(depth: Depth, times: np.ndarray) -> np.ndarray:
    """(4, N) the best bid, its lots, the best ask and its lots as of `times`. An empty side is NaN."""
    rows_so_far = depth.time.searchsorted(times, "right")
    touch = depth.levels[:, 0][rows_so_far - 1].T
    return np.where((touch > 0) & (rows_so_far > 0), touch, np.nan)


def totals_between(time: np.ndarray, values: np.ndarray, after: np.ndarray, until: np.ndarray) -> np.ndarray:
    """(N,) the sum of the `values` whose sorted `time` lies in each (after, until]."""
    running = np.append(0, values.cumsum())
    return running[time.searchsorted(until, "right")] - running[time.searchsorted(after, "right")]


def without_auctions(recording: Recording) -> Trades:
    """The trades, less those of no side in a crossed book, which is how Databento shows an auction."""
    trades = recording.trades
    bid, _, ask, _ = touch_at(recording.depth, trades.time - 1)
    is_auction = (trades.side == 0) & (bid >= ask)
    return Trades(*(column[~is_auction] for column in trades))


def bars(recording: Recording, interval: int, tick_size: float, lot_size: float) -> pd.DataFrame:
    """As `BookData.bars` describes them, `interval` nanoseconds apart."""
    time, _ = multiples(recording.sessions, interval, "interval")
    opens = recording.sessions[:, 0]
    opening = opens[opens.searchsorted(time, "right") - 1]
    bid, bid_lots, ask, ask_lots = touch_at(recording.depth, time)
    traded, flow = without_auctions(recording), recording.flow
    volume, signed, value, count = (
        totals_between(traded.time, values, np.maximum(time - interval, opening - 1), time)
        for values in (traded.size, traded.side * traded.size, traded.price * traded.size, traded.size > 0)
    )
    # The messages of a session's first instant set up its book, and so are no flow.
    net_flow = totals_between(flow.time, flow.lots, np.maximum(time - interval, opening), time)
    columns = {
        "mid": (bid + ask) / 2 * tick_size,
        "spread": (ask - bid) * tick_size,
        "microprice": (ask * bid_lots + bid * ask_lots) / (bid_lots + ask_lots) * tick_size,
        "imbalance": (bid_lots - ask_lots) / (bid_lots + ask_lots),
        "volume": volume * lot_size,
        "signed_volume": signed * lot_size,
        "vwap": value / np.where(volume > 0, volume, np.nan) * tick_size,
        "trades": count,
        "order_flow_imbalance": net_flow * lot_size,
    }
    return pd.DataFrame(columns, pd.DatetimeIndex(time.view("M8[ns]"), name="time"))


class VolumeCurve:
    """The lots that a recording trades by time of day, as a mean over the sessions that cover each time."""

    def __init__(self, recording: Recording) -> None:
        traded, (opens, closes) = without_auctions(recording), recording.sessions.T
        order = np.argsort(traded.time % DAY)
        self._time_of_day = time = traded.time[order] % DAY
        days = (closes // DAY - opens // DAY).sum()  # for sessions that pass midnight
        days += np.sort(opens % DAY).searchsorted(time, "right") - np.sort(closes % DAY).searchsorted(time)
        self._running = np.append(0, np.cumsum(traded.size[order] / np.maximum(days, 1)))

    def between(self, after: np.ndarray, until: np.ndarray) -> np.ndarray:
        """(N,) the lots that are expected in (after, until], in nanoseconds on any days."""
        first, last = self._running[self._time_of_day.searchsorted([after % DAY, until % DAY], "right")]
        return (until // DAY - after // DAY) * self._running[-1] + last - first

    def share_after(self, time: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """(N,) of the lots in (first, last], the share after `time`. Without any, that of the seconds."""
        whole = self.between(first, last)
        return np.divide(self.between(time, last), whole, out=(last - time) / (last - first), where=whole > 0)
