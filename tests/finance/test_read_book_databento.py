"""Databento's market-by-order records."""

import datetime
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import sekai
from sekai.finance import read_book
from tests.finance.order_flow_files import ASK, BID, OPENING, depth, events, mbo, spans, written

SNAPSHOT, LEVEL, BAD_BOOK = 32 + 8, 16, 4
DAY = 86_400
CLEAR = ("R", "N", np.nan, 0, 0)
VARIED = [
    (0, *CLEAR),
    *OPENING,
    (3.000000001, "T", "N", 10.125, 2, 0),
    (4, "M", "B", 9.75, 5, 1),
    (5, "C", "A", 10.25, 3, 2),
]


def after_opening(*records):
    return read_book(mbo([*OPENING, *records]), tick_size=0.25)


def raw(frame):
    prices = [2**63 - 1 if np.isnan(price) else round(price * 1e9) for price in frame.price]
    return frame.assign(price=prices)


def as_dbn(frame):
    dbn = pytest.importorskip("databento_dbn")
    days = {"start_date": datetime.date(2021, 3, 4), "end_date": datetime.date(2021, 3, 5)}
    mapping = SimpleNamespace(raw_symbol="ABC", intervals=[SimpleNamespace(**days, symbol="7")])
    start, kinds = int(frame.ts_recv[0]), (dbn.SType.RAW_SYMBOL, dbn.SType.INSTRUMENT_ID)
    content = dbn.Metadata("MADE.UP", start, *kinds, dbn.Schema.MBO, ["ABC"], mappings=[mapping]).encode()
    for row in raw(frame).to_dict("records"):
        numbers = {name: row[name] for name in ("order_id", "price", "size", "ts_recv", "flags")}
        words = {"action": dbn.Action(row["action"]), "side": dbn.Side(row["side"])}
        content += bytes(dbn.MBOMsg(publisher_id=1, instrument_id=7, ts_event=start, **numbers, **words))
    return content


def zstd(content):
    return pytest.importorskip("pyarrow").compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize(
    ("price", "size", "expected"),
    [
        (10.00, 5, [(4, "fill", BID, 40, 1, 1)]),
        (10.00, 3, [(3, "remove", BID, 40, 2, 1), (4, "fill", BID, 40, 1, 1)]),
        (10.00, 9, [(3, "remove", BID, 40, 5, 1), (4, "fill", BID, 40, 1, 3)]),
        (9.75, 3, [(3, "remove", BID, 40, 5, 1), (3, "move", BID, 39, 3, 3), (4, "fill", BID, 39, 1, 3)]),
    ],
    ids=["the same", "smaller keeps its place", "larger loses it and is no add", "moved"],
)
def test_a_modification(price, size, expected):
    data = after_opening(
        (3, "M", "B", price, size, 1), (4, "T", "A", price, 1, 0), (4, "F", "B", price, 1, 1)
    )
    assert events(data, after=2) == expected
    assert depth(data, 4)[:2] == [[price * 4, 0], [size, 0]]  # neither T nor F changes the book


def test_an_aggressors_own_fill_is_no_event_but_its_later_one_is():
    data = after_opening(
        (3, "T", "A", 10.00, 5, 2),
        (3, "F", "A", 10.00, 5, 2),
        (3, "F", "B", 10.00, 5, 1),
        (3, "C", "B", 10.00, 5, 1),
        (3, "M", "A", 10.00, 3, 2),
        (4, "T", "B", 10.00, 1, 9),
        (4, "F", "A", 10.00, 1, 2),
    )
    fills = [event for event in events(data) if event[1] == "fill"]
    assert fills == [(3, "fill", BID, 40, 5, 1), (4, "fill", ASK, 40, 1, 3)]


def test_a_trade_with_no_side_is_hidden_and_counts_once():
    data = after_opening((3, "T", "N", 10.125, 4, 0), (3, "F", "N", 10.125, 4, 7))
    assert events(data, after=2) == [(3, "hidden", 0, 40.5, 4, 3)]


def trades(data):
    return [event for event in events(data) if event[1] in ("fill", "hidden")]


def test_an_auction_counts_its_lots_once():
    fills = [(4, "F", "N", 10.25, 3, order) for order in (3, 2)]
    data = after_opening((3, "A", "B", 10.50, 3, 3), (4, "T", "N", 10.25, 3, 0), *fills)
    assert trades(data) == [(4, "hidden", 0, 41, 3, 4)]


@pytest.mark.parametrize(
    ("following", "expected"),
    [
        ([(3, "C", "A", 10.25, 8, 2), (3.001, "C", "B", 10, 5, 1)], [(3.001, "fill", BID, 40, 4, 1)]),
        ([(3, "T", "A", 10, 1, 0), (3, "C", "B", 0, 5, 1)], [(3, "fill", BID, 40, n, 1) for n in (4, 1)]),
        ([(3, "C", "B", 10, 4, 8)], [(3, "fill", BID, 40, 4, None)]),
        ([(3, "F", "B", 10, 4, 1), (3, "C", "B", 10, 4, 1)], [(3, "fill", BID, 40, 4, 1)]),
        ([(3.001, "C", "A", 10.25, 8, 2), (3.002, "C", "B", 10, 5, 1)], []),
        ([(3, "A", "B", 9.75, 5, 3), (3, "C", "B", 9.75, 5, 3)], []),
        ([(5, "C", "B", 10, 5, 1)], []),
    ],
    ids=["next", "two trades", "an older order", "with fills", "not next", "a worse price", "much later"],
)
def test_a_trade_without_fill_records_fills_what_is_reduced_next(following, expected):
    assert trades(after_opening((3, "T", "A", 10, 4, 0), *following)) == expected


def test_a_trade_removes_the_order_whose_lost_deletion_crosses_the_book():
    fallen = (3, "A", "A", 9.75, 2, 3), (3, "A", "B", 9.50, 6, 4)
    data = after_opening(
        *fallen, (5, "T", "A", 9.50, 1, 0), (5, "F", "B", 9.50, 1, 4), (5, "C", "B", 9.50, 1, 4)
    )
    assert depth(data, 4, 1) == [[40], [5], [39], [2]] and depth(data, 5, 1) == [[38], [5], [39], [2]]


@pytest.mark.parametrize("side", "NA")
@pytest.mark.parametrize("price", [np.nan, 0, 2**63 - 1])
def test_a_trade_with_no_price_is_left_out(side, price):
    assert trades(after_opening((3, "T", side, price, 2, 0), (3, "C", "B", 10, 2, 1))) == []


@pytest.mark.parametrize(("venue", "off_market"), [(57, 84), (58, 85), (97, 98), (101, 103), (105, 106)])
def test_the_trades_of_off_market_publishers_are_left_out(tmp_path, venue, off_market):
    frame = mbo([(0, "T", "N", 9.01, 700, 0), *OPENING]).assign(publisher_id=[off_market, venue, venue])
    for source in (frame, written(frame, tmp_path / "ice.csv")):
        assert read_book(source)._identity() == read_book(mbo(OPENING))._identity()
    with pytest.raises(ValueError, match="two venues share no queue"):
        read_book(frame.assign(publisher_id=[1, venue, venue]))


def test_price_levels_are_read_as_depth_updates():
    records = [(1, "A", "B", 10, 5), (1, "A", "B", 9.75, 7), (1, "A", "A", 10.25, 4), (2, "M", "B", 10, 9)]
    records += [(3, "T", "A", 10, 6), (3, "C", "B", 10, 6), (4, "C", "A", 10.25, 0), (5, "R", "N", np.nan, 0)]
    frame = mbo([(*record, 0, LEVEL) for record in records])
    data = read_book(frame)
    assert depth(data, 2) == [[40, 39], [9, 7], [41, 0], [4, 0]]
    assert depth(data, 4) == [[40, 39], [3, 7], [0, 0], [0, 0]] and not np.any(depth(data, 5))
    # The lots that the level gained stand behind those that it had.
    assert trades(data) == [(3, "fill", BID, 40, 5, 1), (3, "fill", BID, 40, 1, 2)]
    with pytest.raises(
        ValueError, match="position 1: flags is 0, an order's, and other records are price levels"
    ):
        read_book(frame.assign(flags=[LEVEL, 0] * 4))


def ticking(first, last, flagged=()):
    """A record in each second."""
    return [
        (time, "A", "B", 5, 1, 100 + time, BAD_BOOK * (time in flagged)) for time in range(first, last + 1)
    ]


@pytest.mark.parametrize(
    ("flagged", "sessions"), [([6], [(1, 5), (6, 12)]), ([6, 7, 8], [(1, 5), (8, 12)]), ([11, 12], [(1, 10)])]
)
def test_a_gap_in_the_feed_ends_the_session_with_a_warning(flagged, sessions):
    with pytest.warns(
        UserWarning, match=rf"position {flagged[0] - 1}: .*lost records.*\({len(flagged)} in all"
    ):
        assert spans(after_opening(*ticking(3, 12, flagged))._recording.sessions) == sessions


@pytest.mark.parametrize("joined", [list, pd.concat], ids=["two files", "one file"])
def test_a_roll_ends_the_session_and_empties_the_book(joined):
    old = mbo([*OPENING, *ticking(3, 9)]).assign(instrument_id=7)
    new = mbo([(9, "A", "B", 11, 2, 1), (9, "A", "A", 11.25, 3, 5), *ticking(10, 15)]).assign(instrument_id=8)
    data = read_book(joined([old, new]))
    assert spans(data._recording.sessions) == [(1, 8), (9, 15)]
    assert depth(data, 9) == [[44, 0], [2, 0], [45, 0], [3, 0]]
    with pytest.raises(ValueError, match="would run into time that was not recorded"):
        sekai.make("BookReplay-v0", data=data, session_length=4).reset(options={"start": 6})


def test_instruments_that_share_a_symbol_at_once_must_be_told_apart():
    frame = mbo([record for record in OPENING for _ in range(2)]).assign(instrument_id=[7, 8, 8, 7])
    frame = pd.concat([frame, frame.tail(1).assign(instrument_id=8, order_id=3)])
    with pytest.raises(ValueError, match="position 4: instrument_id changes back and forth, to 8.*symbol="):
        read_book(frame)
    assert depth(read_book(frame, symbol=7), 2, 1) == [[40], [5], [41], [8]]


def test_records_that_begin_in_mid_session_are_refused_unless_accepted():
    strangers = [(time, "CM"[time % 2], "B", 9.75, 1, time) for time in range(3, 20)]
    # Orders come and go so fast that over a whole file, few are unknown.
    churn = [(time, action, "A", 11, 1, time) for time in range(20, 200) for action in "AC"]
    partial = mbo([*OPENING, *strangers, *churn])
    next_day = partial.assign(ts_recv=partial.ts_recv + DAY * 10**9)
    for source in (partial, [mbo(VARIED), next_day]):
        with pytest.raises(
            ValueError, match="position 0: .* without a snapshot.* 17 were never added.*accept_"
        ):
            read_book(source)
        assert depth(read_book(source, accept_partial_book=True), 2, 1) == [[40], [5], [41], [8]]
    for whole in ([(0, *CLEAR), *OPENING, *strangers], [*OPENING, *strangers[:3], *churn]):
        assert depth(read_book(mbo(whole)), 2, 1) == [[40], [5], [41], [8]]


def test_orders_that_were_never_added():
    data = after_opening((3, "F", "B", 10.00, 2, 7), (3, "C", "B", 10.00, 2, 7), (4, "M", "B", 9.50, 6, 8))
    assert events(data, after=2) == [(3, "fill", BID, 40, 2, None), (4, "add", BID, 38, 6, 4)]
    assert depth(data, 4)[:2] == [[40, 38], [5, 6]]


def test_an_order_with_no_price_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="position 2: an order with no price"):
        assert events(after_opening((3, "A", "B", np.nan, 2, 7)), after=2) == []


def test_a_clear_empties_the_book():
    data = after_opening((3, *CLEAR), (4, "A", "B", 9.50, 1, 1))
    assert events(data, after=2)[:2] == [(3, "remove", BID, 40, 5, 1), (3, "remove", ASK, 41, 8, 2)]
    assert not np.any(depth(data, 3)) and depth(data, 4, 1) == [[38], [1], [0], [0]]


@pytest.mark.parametrize("clear", [[], [(3, *CLEAR, SNAPSHOT)]])
def test_a_snapshot_replaces_the_book_and_known_orders_keep_their_places(clear):
    listed = [(3, "A", "B", 10.00, 5, 1, SNAPSHOT), (3, "A", "A", 10.50, 4, 3, SNAPSHOT)]
    data = after_opening(*clear, *listed, (4, "C", "B", 10.00, 1, 1), (4, "C", "A", 10.50, 1, 3))
    assert depth(data, 3) == [[40, 0], [5, 0], [42, 0], [4, 0]]
    assert events(data, after=2) == [
        (3, "remove", ASK, 41, 8, 2),
        (4, "remove", BID, 40, 1, 1),
        (4, "remove", ASK, 42, 1, None),
    ]


def test_files_run_on_from_each_other_but_not_into_another_day():
    next_hour = mbo([(1000, "A", "B", 9.75, 1, 3), (4000, "A", "B", 9.50, 1, 4)])
    data = read_book([mbo([(DAY + 1, "A", "B", 11.00, 2, 1)]), next_hour, mbo(OPENING)])
    assert spans(data._recording.sessions) == [(1, 1000), (4000, 4000), (DAY + 1, DAY + 1)]
    assert depth(data, 4000, 3)[0] == [40, 39, 38]
    assert depth(data, DAY + 1) == [[44, 0], [2, 0], [0, 0], [0, 0]]
    with pytest.raises(ValueError, match="must not overlap"):
        read_book([mbo(OPENING), mbo(OPENING)])


def test_a_random_book_matches_a_sum_over_its_orders_and_never_looks_ahead():
    rng, orders, records, books = np.random.default_rng(0), {}, [], {}
    for time in np.sort(rng.integers(0, 600, 2000)).tolist():
        order = int(rng.integers(1, 40))
        side = "BA"[order % 2]
        price, size = int(rng.integers(1, 9)) + (100 if side == "B" else 110), int(rng.integers(1, 9))
        action = rng.choice(["M", "C"]) if order in orders else "A"
        if action == "C":
            _, price, size = orders.pop(order)
        else:
            orders[order] = side, price, size
        records.append((time, action, side, price, size, order))
        books[time] = list(orders.values())
    data = read_book(mbo(records), levels=3)
    for time, resting in books.items():
        expected = []
        for side in "BA":
            lots = Counter(price for s, price, size in resting if s == side for _ in range(size))
            prices = (sorted(lots, reverse=side == "B") + [0] * 3)[:3]
            expected += [prices, [lots[price] for price in prices]]
        assert depth(data, time, 3) == expected
    early = read_book(mbo([record for record in records if record[0] <= 300]), levels=3)
    assert early._identity() == data.between(end=early.end)._identity()


def test_every_encoding_reads_alike(tmp_path):
    frame = mbo(VARIED)
    times = pd.to_datetime(frame.ts_recv, utc=True)
    pretty = frame.assign(ts_recv=[time.isoformat().replace("+00:00", "Z") for time in times])
    (tmp_path / "a.csv.zst").write_bytes(zstd(pretty.to_csv(index=False).encode()))
    (tmp_path / "a.dbn").write_bytes(as_dbn(frame))
    (tmp_path / "a.mbo.dbn.zst").write_bytes(zstd(as_dbn(frame)))
    expected = read_book(frame)
    assert expected.tick_size == 0.25 and events(expected)[2][:4] == (3.000000001, "hidden", 0, 40.5)
    for source in [
        *tmp_path.iterdir(),
        *(written(pretty, tmp_path / f"pretty.csv{ending}") for ending in ("", ".gz", ".bz2", ".xz", ".zip")),
        written(raw(frame), tmp_path / "raw.csv"),
        frame.assign(ts_recv=times.dt.tz_convert("Asia/Tokyo")).set_index("ts_recv"),
    ]:
        data = read_book(source)
        assert data._identity() == expected._identity() and data.symbol == "ABC"


def test_a_damaged_dbn_file_and_a_missing_extra(tmp_path, monkeypatch):
    content = as_dbn(mbo(VARIED))
    for name, damaged, error in [
        ("a.dbn", content[:-10], "a.dbn, record 6: it is cut off"),
        ("a.dbn", content[:40], "a.dbn, its header: it is cut off"),
        ("a.dbn", b"some other content" * 20, "a.dbn cannot be read as DBN"),
        ("a.dbn.zst", zstd(content)[:-3], "a.dbn.zst is cut off"),
    ]:
        (tmp_path / name).write_bytes(damaged)
        with pytest.raises(ValueError, match=error):
            read_book(tmp_path / name)
    monkeypatch.setitem(sys.modules, "databento_dbn", None)
    with pytest.raises(ImportError, match=r"sekai\[dbn\]"):
        read_book(tmp_path / "a.dbn")


@pytest.mark.parametrize(
    ("columns", "schema"),
    [
        ({"rtype": 10}, "mbp-10"),
        ({"rtype": "MBP-1"}, "mbp-1"),
        ({"rtype": 0}, "trades"),
        ({"rtype": 99}, "with rtype 99"),
        ({"bid_px_00": 10.0}, "mbp-1"),
    ],
)
def test_another_schema_is_refused_by_name(tmp_path, columns, schema):
    frame = mbo(OPENING).assign(**columns)
    for source in (frame, frame.drop(columns="order_id"), written(frame, tmp_path / "other.csv")):
        with pytest.raises(ValueError, match=f"has Databento's schema {schema}, (but )?not .* expected"):
            read_book(source)
    written(mbo(VARIED).assign(rtype=160), tmp_path / "orders.csv")
    with pytest.warns(UserWarning, match=f"other.csv was left out, as it has Databento's schema {schema}"):
        assert events(read_book(tmp_path)) == events(read_book(mbo(VARIED)))


def test_a_later_record_of_another_schema_is_refused(tmp_path):
    path = written(mbo(OPENING).assign(rtype=[160, 10]), tmp_path / "joined.csv")
    with pytest.raises(ValueError, match="joined.csv, row 3: the record has Databento's schema mbp-10"):
        read_book(path)


def test_one_of_several_symbols(tmp_path):
    path = written(pd.concat([mbo(OPENING, "NA"), mbo(VARIED, "XYZ")]), tmp_path / "two.csv")
    with pytest.raises(ValueError, match=r"two.csv, row 4: .*several symbols \(NA, XYZ\).*symbol="):
        read_book(path)
    with pytest.raises(ValueError, match="two.csv has no symbol 'ABC', only NA, XYZ"):
        read_book(path, symbol="ABC")
    assert events(read_book(path, symbol="NA")) == events(after_opening())


def test_one_odd_price_is_a_fault_and_not_a_finer_tick():
    orders = [(n, "A", "B", 50 + n / 4, 1, n) for n in range(1, 41)]
    with pytest.raises(ValueError, match="position 40: the price 55.1 is off the tick grid of 0.25"):
        read_book(mbo([*orders, (50, "A", "B", 55.1, 1, 50)]))
    assert read_book(mbo([*orders, (50, "A", "B", 55.1, 1, 50)]), tick_size=0.05).tick_size == 0.05
    stubs = [(50, "A", "B", 0.0001, 1, 50), (50, "A", "A", 199999.9999, 1, 51)]
    with pytest.warns(UserWarning, match=r"position 40: the price 0.0001 .* left out \(2 in all\)"):
        assert events(read_book(mbo(orders + stubs))) == events(read_book(mbo(orders)))
    with pytest.raises(ValueError, match="position 42: the price 0.0001 is off the tick grid"):
        read_book(mbo([*orders, *stubs, (51, "F", "B", 0.0001, 1, 50)]))
    with pytest.raises(ValueError, match="cannot be inferred.*tick_size="):
        read_book(mbo(orders[:1]))


@pytest.mark.parametrize(
    ("record", "error"),
    [
        ((1.5, "A", "B", 10, 1, 3), "time runs backwards"),
        ((3, "X", "B", 10, 1, 3), "unknown action 'X'"),
        ((3, "A", "S", 10, 1, 3), "unknown side 'S'"),
        ((3, "A", "N", 10, 1, 3), "an order has the side N"),
        ((3, "A", "B", 10.1, 1, 3), "the price 10.1 is off the tick grid"),
        ((3, "A", "B", -1, 1, 3), "the price -1 is not positive"),
        ((3, "A", "B", 10, 1.5, 3), "the size 1.5 is not a whole number of lots"),
        ((3, "A", "B", 10, 1, 3, 64), "flags is 64"),
    ],
)
def test_a_fault_is_named_with_its_file_and_row(tmp_path, record, error):
    with pytest.raises(ValueError, match=f"bad.csv, row 4: {error}"):
        read_book(written(mbo([*OPENING, record]), tmp_path / "bad.csv"), tick_size=0.25)


@pytest.mark.parametrize("lost", [2, 4, 12])
def test_a_cut_off_last_line(tmp_path, lost):
    path = written(mbo(OPENING), tmp_path / "cut.csv")
    path.write_text(path.read_text()[:-lost])
    with pytest.raises(ValueError, match="cut.csv, row 3: the last line .*cut off"):
        read_book(path)
