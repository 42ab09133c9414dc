"""`BookData.trades` and `BookData.bars`."""

import numpy as np
import pandas as pd
import pytest

from sekai.finance import BookData, read_book
from tests.finance import order_flow_files as files
from tests.markets.order_flow import OPEN, at, random_messages, recording, scripted
from tests.reference import replay as reference


@pytest.mark.parametrize("seed", range(2))
def test_bars_equal_the_reference(seed):
    messages = random_messages(seed, 20)
    bars, agent = recording(messages, lot_size=0.5).bars(0.75), reference.FlowWatcher(messages, OPEN, 10)
    assert list(bars.index) == [at(0.75 * step) for step in range(27)]
    assert bars["order_flow_imbalance"].iloc[0] == 0
    for time, bar in bars.iloc[1:].iterrows():
        n_trades, flow_before = len(agent.trades), agent.flow
        agent.run_to(time.value)
        (bid, bid_lots, ask, ask_lots), trades = agent.touch(), agent.trades[n_trades:]
        volume = sum(size for _, size, _ in trades)
        expected = {
            "mid": (bid + ask) / 200,
            "spread": (ask - bid) / 100,
            "microprice": (ask * bid_lots + bid * ask_lots) / (bid_lots + ask_lots) / 100,
            "imbalance": (bid_lots - ask_lots) / (bid_lots + ask_lots),
            "volume": volume,
            "vwap": sum(price * size for price, size, _ in trades) / 100 / volume if volume else np.nan,
            "trades": len(trades),
            "order_flow_imbalance": agent.flow - flow_before,
        }
        assert bar.drop("signed_volume").to_dict() == pytest.approx(expected, nan_ok=True)


def test_trades_are_in_currency_and_units_without_the_auction(tmp_path):
    data = read_book(files.lobster(tmp_path))
    assert data.trades().to_numpy().tolist() == [
        [pytest.approx(20.01), 10, 1, False],
        [pytest.approx(20.005), 7, 0, True],
    ]
    bar = data.bars(5).iloc[-1]
    assert bar[["volume", "signed_volume", "trades", "order_flow_imbalance"]].tolist() == [
        17,
        10,
        2,
        20 - 5 + 10,
    ]
    assert scripted((1, "A", 1, 102, 5, 5), (2, "T", 0, 101, 5, 0)).trades().empty  # which uncrosses the book


def test_a_trade_through_several_assumed_orders_is_one_trade():
    updates = [(1, True, "bid", 10, 2), (1, True, "ask", 11, 2), (2, False, "bid", 10, 5)]
    data = read_book(files.tardis(updates, [(3, "sell", 10, 4)]))
    assert data.trades().to_numpy().tolist() == [[10, 4, -1, False]]


def test_bars_survive_cutting_saving_and_joining(tmp_path):
    data = recording(random_messages(0, 20))
    first, second = data.between(end=at(8)), data.between(at(12))
    for name, part in (("first", first), ("second", second)):
        part.save(tmp_path / name)
    pd.testing.assert_frame_equal(BookData.load(tmp_path / "first").trades(), data.trades()[: at(8)])
    joined, whole = read_book([tmp_path / "first", tmp_path / "second"]).bars(2), data.bars(2)
    pd.testing.assert_frame_equal(joined.drop(at(12)), whole.drop([at(10), at(12)]))
    assert joined.loc[at(12), "volume"] == 0


@pytest.mark.parametrize("interval", [0, "1s", 1e-6])
def test_a_bad_interval_is_refused(interval):
    with pytest.raises(ValueError, match="interval"):
        scripted(until=100).bars(interval)
