"""Tables of the best levels, Parquet, and several instruments."""

import numpy as np
import pandas as pd
import pytest

import sekai
from sekai.finance import read_book, read_books
from tests.finance import order_flow_files as files
from tests.finance.order_flow_files import ASK, BID, MIDNIGHT, SECOND, depth, events, written
from tests.markets.order_flow import random_messages, recording

STEPS = {"tick_size": 1, "lot_size": 1}
DATABENTO = ("bid_px_{:02}", "bid_sz_{:02}", "ask_px_{:02}", "ask_sz_{:02}")
TARDIS = ("bids[{}].price", "bids[{}].amount", "asks[{}].price", "asks[{}].amount")
QUOTES = ("bid_price", "bid_amount", "ask_price", "ask_amount")


def level_names(patterns, count):
    return [pattern.format(level) for level in range(count) for pattern in patterns]


def snapshots(rows, trades=(), patterns=TARDIS):
    """From (seconds, bid, its size, ask, its size, and so on) and (seconds, side, price, amount)."""
    frame = pd.DataFrame([row[1:] for row in rows], columns=level_names(patterns, len(rows[0]) // 4))
    frame.insert(0, "timestamp", [MIDNIGHT // 1000 + round(row[0] * 1e6) for row in rows])
    return frame, files.tardis([], trades)[1]


def mbp(rows):
    """From (seconds, action, side, price, size, bid, its size, ask, its size, and so on)."""
    names = ["ts_recv", "action", "side", "price", "size", *level_names(DATABENTO, (len(rows[0]) - 5) // 4)]
    return pd.DataFrame([(MIDNIGHT + round(time * SECOND), *rest) for time, *rest in rows], columns=names)


@pytest.mark.parametrize("count", [1, 3])
def test_the_depth_is_that_of_the_rows_that_a_full_book_gives(count):
    full = recording(random_messages(0, 20))
    times, levels = full._recording.depth
    table = levels[:, :count].reshape(len(times), -1).astype(float)
    rows = pd.DataFrame(np.where(table > 0, table, np.nan), columns=level_names(TARDIS, count))
    trades = full.trades().query("not hidden").rename(columns={"size": "amount"}).rename_axis("timestamp")
    trades = trades.assign(
        price=(100 * trades["price"]).round(), side=trades["side"].map({1: "buy", -1: "sell"})
    )
    data = read_book((rows.assign(timestamp=times.view("M8[ns]")), trades), **STEPS)
    assert data.levels == count and len(data.trades()) == len(trades) > 20
    for time in times.view("M8[ns]"):
        np.testing.assert_array_equal(data.depth(time, count), full.depth(time, count))


def test_a_level_that_leaves_the_shown_ones_is_unknown_and_not_cancelled():
    rows = [
        (1, 99, 5, 101, 5),
        (2, 99, 7, 101, 5),
        (3, 100, 1, 101, 5),
        (4, 99, 8, 101, 5),
        (6, 97, 2, 101, 5),
    ]
    data = read_book(snapshots(rows, [(5, "sell", 99, 6)], QUOTES), **STEPS)
    assert events(data)[:3] == [
        (2, "add", BID, 99, 2, 2),
        (3, "add", BID, 100, 1, 3),
        (4, "remove", BID, 100, 1, 3),
    ]
    assert [event[4:] for event in events(data) if event[1] == "fill"] == [(5, None), (1, 2)]
    assert {event[1] for event in events(data, after=5)} == {"remove"}  # 97 was there all along
    assert depth(data, 5, 1) == [[99], [2], [101], [5]]


def test_a_trade_that_takes_all_that_is_shown_breaks_no_episode_and_shows_no_stale_level():
    rows = [(1, 90, 5, 101, 5), (2, 99, 5, 101, 5), (3.5, 98, 2, 101, 5), (6, 98, 3, 101, 5)]
    data = read_book(snapshots(rows, [(2.5, "sell", 99, 5)], QUOTES), **STEPS)
    assert [depth(data, when, 1)[0] for when in (3, 4)] == [[99], [98]]
    assert sekai.make("BookReplay-v0", data=data, session_length=5).reset().info["mid_price"] == 95.5


@pytest.mark.parametrize(
    "trade",
    [
        [(2, "T", "B", 101, 3, 99, 5, 101, 5), (2.1, "C", "A", 101, 3, 99, 5, 101, 2)],
        [(2, "T", "A", 101, 3, 99, 5, 101, 2)],
    ],
    ids=["as Databento writes it", "with the resting side and the book after"],
)
def test_a_trade_of_mbp_takes_its_lots_once(trade):
    data = read_book(mbp([(1, "A", "B", 99, 5, 99, 5, 101, 5), *trade]), tick_size=1)
    assert events(data) == [(2, "fill", ASK, 101, 3, None), (2, "remove", ASK, 101, 3, None)]
    assert depth(data, 2, 1) == [[99], [5], [101], [2]] and data.trades()["side"].tolist() == [1]


def test_mbp_10_is_read_from_dbn(tmp_path):
    dbn = pytest.importorskip("databento_dbn")
    empty = dbn.BidAskPair(dbn.UNDEF_PRICE, dbn.UNDEF_PRICE, 0, 0, 0, 0)
    content = dbn.Metadata(
        "XNAS.ITCH", MIDNIGHT, dbn.SType.RAW_SYMBOL, dbn.SType.INSTRUMENT_ID, dbn.Schema.MBP_10
    ).encode()
    for second, size in ((1, 5), (2, 7)):
        levels = [dbn.BidAskPair(10 * SECOND, 10_250_000_000, size, 8, 1, 1), *[empty] * 9]
        time, order = MIDNIGHT + second * SECOND, (10 * SECOND, 2, dbn.Action.ADD, dbn.Side.BID, 0)
        content += bytes(dbn.MBP10Msg(2, 1, time, *order, time, levels=levels))
    (tmp_path / "day.dbn").write_bytes(content)
    data = read_book(tmp_path / "day.dbn", tick_size=0.25)
    assert depth(data, 2) == [[40, 0], [7, 0], [41, 0], [8, 0]] and events(data) == [
        (2, "add", BID, 40, 2, 2)
    ]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (snapshots([(1, 99, 5, 101, 5, 100, 5, 102, 5)]), "position 0: the level at 100 is out of order"),
        (snapshots([(1, None, 5, 101, 5)]), "a level has the size 5 and no price"),
        (snapshots([(1, 99, None, 101, 5)]), "the level at 99 has no size"),
        (snapshots([(1, 99, 5, 101, 5)])[0], "pass its trades too"),
        ([*snapshots([(1, 99, 5, 101, 5)]), files.tardis([(1, True, "bid", 9, 1)], [])[0]], "pass one kind"),
        (mbp([(1, "T", "B", 101, 3, 99, 5, 101, 5)]), "schema tbbo"),
        ([mbp([(1, "A", "B", 99, 5, 99, 5, 101, 5)]), files.mbo(files.OPENING)], "pass one schema"),
    ],
)
def test_bad_levels_are_refused(source, words):
    with pytest.raises(ValueError, match=words):
        read_book(source, **STEPS)


def test_every_layout_reads_from_parquet_as_from_csv(tmp_path):
    by_time = files.mbo(files.OPENING).assign(ts_recv=lambda rows: pd.to_datetime(rows["ts_recv"], utc=True))
    sources = [
        [by_time],
        [mbp([(1, "A", "B", 99, 5, 99, 5, None, 0), (2, "A", "A", 101, 3, 99, 5, 101, 3)])],
        snapshots([(1, 99, 5, 101, 5), (3, 99, 6, 101, 5)], [(2, "buy", 101, 1)]),
        files.tardis([(1, True, "bid", 9, 1), (1, True, "ask", 10, 2)], [(2, "buy", 10, 1)]),
    ]
    for frames in sources:
        texts = [written(frame, tmp_path / f"{place}.csv") for place, frame in enumerate(frames)]
        for text, frame in zip(texts, frames, strict=True):
            frame.set_index(frame.columns[0]).to_parquet(text.with_suffix(".parquet"), index=True)
        assert (
            read_book([text.with_suffix(".parquet") for text in texts])._identity()
            == read_book(texts)._identity()
        )
    for text in (texts := files.lobster(tmp_path)):
        pd.read_csv(text, header=None).to_parquet(text.with_suffix(".parquet"))
    data = read_book([text.with_suffix(".parquet") for text in texts])
    assert (data._identity(), data.symbol) == (read_book(texts)._identity(), "ABC")


def test_a_bad_parquet_file_is_named(tmp_path):
    files.mbo(files.OPENING).assign(side=["B", "X"]).to_parquet(path := tmp_path / "day.parquet")
    with pytest.raises(ValueError, match="day.parquet, row 2: unknown side 'X'"):
        read_book(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="day.parquet is cut off or damaged"):
        read_book(path)


def test_files_are_grouped_by_instrument(tmp_path):
    first, other = (
        files.lobster(tmp_path, symbol="XYZ"),
        written(files.mbo(files.OPENING), tmp_path / "a.csv"),
    )
    books = read_books([first[0], other, first[1]])
    assert [book._identity() for book in books] == [read_book(one)._identity() for one in (first, other)]
    assert [book.symbol for book in read_books(first)] == ["XYZ"]
    nameless = written(files.mbo(files.OPENING).drop(columns="symbol"), tmp_path / "b.csv")
    with pytest.raises(ValueError, match="b.csv names no symbol"):
        read_books([*first, other, nameless])
