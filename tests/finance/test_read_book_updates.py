"""Depth updates with trades, and the queue that is assumed for them."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import sekai
from sekai.finance import read_book
from tests.finance.order_flow_files import ASK, BID, depth, events, spans, tardis, written

SNAPSHOT = [(0, True, "bid", 50.0, 1.0), (0, True, "bid", 49.5, 0.1), (0, True, "ask", 50.5, 0.7)]
GROWN = [*SNAPSHOT, (1, False, "bid", 50.0, 1.4)]  # ten old lots, and four behind them
DAY = 86_400


def test_the_tick_and_the_lot_are_inferred_and_a_first_snapshot_is_no_event():
    data = read_book(tardis(GROWN, []))
    assert (data.tick_size, data.lot_size, data.symbol) == (0.5, 0.1, "ABC")
    assert depth(data, 0) == [[100, 99], [10, 1], [101, 0], [7, 0]]
    assert events(data) == [(1, "add", BID, 100, 4, 1)]


def test_an_unexplained_fall_cancels_from_the_back():
    data = read_book(tardis([*GROWN, (2, False, "bid", 50.0, 0.9)], []))
    assert events(data, after=1) == [(2, "remove", BID, 100, 4, 1), (2, "remove", BID, 100, 1, None)]


@pytest.mark.parametrize("update_time", [2, 3])
@pytest.mark.parametrize(
    ("left", "then"), [(0.3, []), (0.2, [("remove", BID, 100, 1, 1)]), (0.5, [("add", BID, 100, 2)])]
)
def test_a_trade_fills_from_the_front_and_explains_a_fall_of_its_size(update_time, left, then):
    data = read_book(tardis([*GROWN, (update_time, False, "bid", 50.0, left)], [(2, "sell", 50.0, 1.1)]))
    assert events(data, after=1) == [
        (2, "fill", BID, 100, 10, None),
        (2, "remove", BID, 100, 10, None),
        (2, "fill", BID, 100, 1, 1),
        (2, "remove", BID, 100, 1, 1),
        *((update_time, *event, update_time)[:6] for event in then),
    ]
    assert depth(data, 2)[1][0] == (round(left * 10) if update_time == 2 else 3)


def test_trades_beyond_the_queue_between_ticks_or_with_no_side():
    trades = [(2, "buy", 50.5, 0.9), (3, "buy", 50.25, 0.1), (4, "unknown", 51.0, 0.2)]
    assert events(read_book(tardis(SNAPSHOT, trades))) == [
        (2, "fill", ASK, 101, 7, None),
        (2, "remove", ASK, 101, 7, None),
        (2, "fill", ASK, 101, 2, 2),
        (3, "hidden", 0, 100.5, 1, 3),
        (4, "hidden", 0, 102, 2, 4),
    ]


def test_a_trade_takes_its_lots_and_every_better_price_out_of_the_book_at_once():
    data = read_book(tardis([*SNAPSHOT, (1, False, "bid", 49.0, 0.8)], [(2, "sell", 49.0, 0.3)]))
    assert depth(data, 1.9, 3)[:2] == [[100, 99, 98], [10, 1, 8]]
    assert depth(data, 2, 3)[:2] == [[98, 0, 0], [5, 0, 0]]


def test_a_market_order_just_after_a_sweep_pays_the_prices_that_are_left():
    later = [(2.1, False, "bid", 50.0, 0), (9, False, "bid", 49.0, 0.1)]
    data = read_book(tardis([*SNAPSHOT, *later], [(1.99, "sell", 50.0, 1.0)]))
    env = sekai.make("BookReplay-v0", data=data, session_length=3)
    env.reset(options={"start": 2})
    assert env.step([0, 0, 0]).info["cash"] == 99


@pytest.mark.parametrize(("side", "price", "hit"), [("bid", 50.0, "sell"), ("ask", 50.5, "buy")])
@pytest.mark.parametrize(("update_time", "left"), [(3, 0.1), (1.5, 0.1), (1.5, 0)])
def test_a_trade_of_unknown_side_at_a_best_price_is_one_with_that_queue(side, price, hit, update_time, left):
    updates = [*SNAPSHOT, (update_time, False, side, price, left)]
    unknown, known = (read_book(tardis(updates, [(2, name, price, 0.6)])) for name in ("unknown", hit))
    assert events(unknown) == events(known)


@pytest.mark.parametrize(("side", "price", "best"), [("ask", 50.0, [99, 100]), ("bid", 51.0, [102, 103])])
def test_an_update_removes_the_older_levels_that_it_crosses(side, price, best):
    data = read_book(tardis([*SNAPSHOT, (0, True, "ask", 51.5, 0.1), (3, False, side, price, 0.2)], []))
    assert [prices[0] for prices in depth(data, 3)[::2]] == best


def test_a_run_of_snapshot_rows_is_one_snapshot_until_a_level_comes_again():
    first = [(index / 1000, *row[1:]) for index, row in enumerate(SNAPSHOT)]
    second = [(5, True, "ask", 51.0, 0.2), (5, True, "bid", 50.0, 0.3), (5.001, True, "ask", 51.5, 0.4)]
    data = read_book(tardis(first + second, [(5.0005, "buy", 50.25, 0.1)]))
    assert depth(data, 4) == [[100, 99], [10, 1], [101, 0], [7, 0]] and events(data)[0][0] > 5
    assert depth(data, 6) == [[100, 0], [3, 0], [102, 103], [2, 4]]


@pytest.mark.parametrize(("trade_time", "filled", "ahead"), [(2.3, 0, 4), (3.2, 0, 4), (3.3, 2, 0)])
def test_with_one_clock_a_fall_in_the_second_before_a_trade_was_that_trade(trade_time, filled, ahead):
    later = [(2.2, False, "bid", 50.0, 0.4), (9, False, "ask", 50.5, 0.8)]
    data = read_book(tardis(SNAPSHOT + later, [(trade_time, "sell", 50.0, 0.6)]))
    env = sekai.make("BookReplay-v0", data=data, session_length=4, order_size=5)
    env.reset(options={"start": 1})
    result = [env.step([1, 0, 1]) for _ in range(3)][-1]
    assert (result.info["inventory"], result.observation["agent"][4]) == (filled, ahead)


def test_a_fall_that_was_a_trade_moves_the_agent_up_its_queue():
    """Ten lots are ahead and four behind. A fall of three seems to be from behind, until its trade comes."""
    later = [(1.5, False, "bid", 50.0, 1.4), (2.9, False, "bid", 50.0, 1.1), (9, False, "ask", 50.5, 0.8)]
    data = read_book(tardis(SNAPSHOT + later, [(3.1, "sell", 50.0, 0.3)]))
    env = sekai.make("BookReplay-v0", data=data, session_length=4)
    env.reset(options={"start": 1})
    assert [env.step([1, 0, 1]).observation["agent"][4] for _ in range(3)] == [10, 10, 7]


def test_with_two_clocks_the_stamps_decide_between_a_trade_and_an_update():
    deep = [*SNAPSHOT, (1, False, "bid", 49.0, 0.8)]
    sweep = [(2, "sell", 49.5, 0.1), (2, "sell", 49.0, 0.3)]
    # Updates from before the sweep arrive after it, and must not bring its lots back.
    updates, trades = tardis([*deep, (1.9, False, "bid", 50.0, 0.2), (1.9, False, "bid", 49.0, 0.9)], sweep)
    assert depth(read_book((delayed(updates, 0.5), trades)), 3)[:2] == [[98, 0], [6, 0]]
    # The sweep arrives after a later update, whose level it never met.
    updates, trades = tardis([*deep, (2.1, False, "bid", 50.0, 0.2)], sweep)
    assert depth(read_book((updates, delayed(trades, 0.5))), 3)[:2] == [[100, 98], [2, 5]]


def test_random_depth_matches_a_plain_book():
    rng, book, updates, trades, expected = np.random.default_rng(1), {}, [], [], {}
    for time in range(0, 1200, 2):  # too far apart for a fall to be taken for a trade
        side, lots = int(rng.choice([BID, ASK])), int(rng.integers(9))
        price = 100 - side * int(rng.integers(-2, 8))
        if time and rng.random() < 0.25:
            trades.append((time, "sell" if side == BID else "buy", price, lots + 1))
            book = {(s, p): n for (s, p), n in book.items() if s != side or side * p <= side * price}
            book[side, price] = max(book.get((side, price), 0) - lots - 1, 0)
        else:
            updates.append((time, False, "bid" if side == BID else "ask", price, lots))
            book = {
                (s, p): n for (s, p), n in book.items() if s == side or side * p > side * price or not lots
            }
            book[side, price] = lots
        expected[time] = {level: lots for level, lots in book.items() if lots}
    data = read_book(tardis(updates, trades), levels=12)
    for time, levels in expected.items():
        bids, bid_sizes, asks, ask_sizes = depth(data, time, 12)
        shown = zip([BID] * 12 + [ASK] * 12, bids + asks, bid_sizes + ask_sizes, strict=True)
        assert {(side, price): lots for side, price, lots in shown if lots} == levels


def test_a_later_snapshot_acts_as_the_updates_that_it_implies():
    data = read_book(tardis([*GROWN, (5, True, "bid", 50.0, 1.4), (5, True, "ask", 50.5, 0.8)], []))
    assert events(data, after=1) == [(5, "add", ASK, 101, 1, 5), (5, "remove", BID, 99, 1, None)]
    assert depth(data, 5) == [[100, 0], [14, 0], [101, 0], [8, 0]]


def test_random_trades_fill_exactly_their_sizes_and_nothing_looks_ahead():
    rng = np.random.default_rng(0)
    times = np.sort(rng.integers(1, 300, (2, 500))).tolist()
    updates = SNAPSHOT + [
        (t, False, "bid", rng.choice([49, 49.5, 50]), rng.integers(9) / 10) for t in times[0]
    ]
    trades = [(t, "sell", rng.choice([49.5, 50]), rng.integers(1, 6) / 10) for t in times[1]]
    data = read_book(tardis(updates, trades))
    filled, traded = np.zeros((2, 300), int)
    for time, kind, _, _, lots, _ in events(data):
        filled[int(time)] += lots * (kind == "fill")
    for time, _, _, amount in trades:
        traded[time] += round(amount * 10)
    np.testing.assert_array_equal(filled, traded)
    early = read_book(tardis(*([row for row in rows if row[0] <= 150] for rows in (updates, trades))))
    assert early._identity() == data.between(end=early.end)._identity()


def delayed(frame, seconds):
    return frame.assign(local_timestamp=frame.timestamp + round(seconds * 1e6))


@pytest.mark.parametrize("lag", [0.5, 3.5])
def test_trades_that_arrive_after_their_updates_fill_the_same_orders(lag):
    rng, size, updates, trades = np.random.default_rng(0), 10, list(SNAPSHOT), []
    for time in range(5, 1000, 5):
        traded, cancelled = rng.multinomial(size, [0.3, 0.2, 0.5])[:2]
        trades += [(time, "sell", 50.0, lots / 10) for lots in (traded // 2, traded - traded // 2) if lots]
        size -= traded + cancelled
        updates += [(time, False, "bid", 50.0, size / 10), (time + 1, False, "ask", 50.5, time % 7 + 1)]
        size += rng.integers(1, 9)
        updates.append((time + 4, False, "bid", 50.0, size / 10))
    updates, trades = tardis(updates, trades)

    def lots_by_entry(data):
        filled = Counter()
        for time, kind, _, _, lots, entered in events(data):
            filled[time // 5, entered] += lots * (kind == "fill")
        return +filled

    def lots_by_kind(data):
        return pd.DataFrame(events(data)).groupby(1)[4].sum().to_dict()

    prompt, late = read_book((updates, trades)), read_book((updates, delayed(trades, lag)))
    assert lots_by_entry(late) == lots_by_entry(prompt) and lots_by_kind(late) == lots_by_kind(prompt)
    # Nothing of a trade shows before it arrives.
    assert {time % 5 for time, kind, *_ in events(late) if kind == "fill"} == {lag}


@pytest.mark.parametrize(("stamp", "lag", "filled"), [(2.3, 0.2, 0), (2.4, 0.1, 0), (2.45, 0.05, 2)])
def test_an_update_that_overtakes_its_trade_does_not_fill_the_agent(stamp, lag, filled):
    """Ten lots are ahead and six trade. That reaches the agent only if six others left first."""
    later = [(2.4, False, "bid", 50.0, 0.4), (9, False, "ask", 50.5, 0.8)]
    updates, trades = tardis(SNAPSHOT + later, [(stamp, "sell", 50.0, 0.6)])
    env = sekai.make(
        "BookReplay-v0", data=read_book((updates, delayed(trades, lag))), session_length=4, order_size=5
    )
    env.reset(options={"start": 1})
    assert [env.step([1, 0, 1]).info["inventory"] for _ in range(3)] == [0, filled, filled]


def test_files_and_other_dataframes_read_alike(tmp_path):
    frames = tardis(GROWN, [(2, "sell", 50.0, 0.3)])
    paths = [written(frame, tmp_path / f"{n}.csv.gz") for n, frame in enumerate(frames)]
    bare = [frame.drop(columns=["exchange", "symbol", "local_timestamp"]) for frame in frames]
    for source in [
        paths[::-1],
        tmp_path,
        [frame.assign(timestamp=pd.to_datetime(frame.timestamp, unit="us")) for frame in bare],
        [frame.astype({"price": "float32", "amount": "float32"}) for frame in bare],
        [frame.convert_dtypes() for frame in frames],
        [frame.assign(timestamp=-frame.timestamp) for frame in frames],  # the time of arrival rules
    ]:
        assert read_book(source)._identity() == read_book(frames)._identity()


def test_days_are_sessions_and_each_needs_its_trades():
    first = tardis(GROWN, [(-5, "sell", 50.0, 0.1), (2, "sell", 50.0, 0.1), (9000, "sell", 50.0, 0.1)])
    second = tardis([(DAY, True, "bid", 60.0, 1.0)], [(DAY + 7, "sell", 60.0, 0.1)])
    data = read_book([second, first])
    assert spans(data._recording.sessions) == [(0, 2), (DAY, DAY + 7)]
    assert depth(data, f"{data.end.date()}") == [[120, 0], [10, 0], [0, 0], [0, 0]]
    with pytest.raises(ValueError, match="starts at 2021-03-05 00:00:00, but no trades are of that day"):
        read_book([first, second[0]])


def test_bad_input(tmp_path):
    updates, trades = tardis(GROWN, [(3, "sell", 50.0, 0.1), (4, "buy", 50.5, 0.1)])
    backwards = written(trades[::-1], tmp_path / "trades.csv")
    for source, arguments, error in [
        (updates, {}, "pass its trades too"),
        (trades, {}, "no column is_snapshot"),
        ((updates, backwards), {}, "trades.csv, row 3: time runs backwards"),
        ((updates, trades.assign(side="bid")), {}, "trades, position 0: unknown side 'bid'"),
        ((updates, trades.assign(symbol="XYZ")), {}, r"several symbols \(ABC, XYZ\)"),
        ((updates, trades.assign(exchange="other")), {}, "exchange changes to 'other'"),
        ((updates, trades.assign(local_timestamp=trades.timestamp // 1000)), {}, "not in microseconds"),
        ((updates, trades.assign(amount=1 / 3)), {}, "cannot be inferred.*lot_size="),
        ((updates, trades), {"tick_size": 1}, "updates, position 1: the price 49.5 is off the tick grid"),
        ((updates, trades), {"tick_size": 1e-9}, "beyond the limit of 2,147,483,647 ticks"),
        ((updates, trades), {"date": "2021-03-04"}, "date is for LOBSTER"),
    ]:
        with pytest.raises(ValueError, match=error):
            read_book(source, **arguments)


def test_a_last_amount_that_may_be_cut_off_is_pointed_out(tmp_path):
    updates, trades = tardis(GROWN, [])
    path = written(updates, tmp_path / "updates.csv")
    path.write_text(path.read_text().rstrip())
    with pytest.warns(UserWarning, match="updates.csv, row 5: .*may be cut off"):
        assert events(read_book((path, trades))) == [(1, "add", BID, 100, 4, 1)]
