"""LOBSTER's files, and what all text files have in common."""

import gzip
import sys
import zipfile

import pandas as pd
import pytest

from sekai.finance import read_book
from sekai.finance._book.recorded import building
from sekai.finance._reading.order_flow import sheets
from tests.finance.order_flow_files import (
    ASK,
    BID,
    BOOK,
    DATE,
    MESSAGES,
    MIDNIGHT,
    SECOND,
    depth,
    events,
    lobster,
    spans,
    write_rows,
)

EVENTS = [
    (100, "add", ASK, 2001, 30, 100),
    (101, "add", BID, 1999, 20, 101),
    (102, "remove", BID, 1999, 5, 101),
    (103, "fill", ASK, 2001, 10, 100),
    (103, "remove", ASK, 2001, 10, 100),
    (104, "hidden", 0, 2000.5, 7, 104),
    (105, "remove", BID, 1998, 40, None),
]


@pytest.fixture(params=[50, 2**22], ids=["small blocks", "one block"])
def any_block_size(request, monkeypatch):
    monkeypatch.setattr(sheets, "_BLOCK", request.param)


def changed(rows, row, column, value):
    """`row` counts from 1, as errors do."""
    rows = [list(cells) for cells in rows]
    rows[row - 1][column] = value
    return rows


def test_each_type_of_message_and_the_book_after_it(tmp_path, any_block_size):
    data = read_book(lobster(tmp_path))
    assert (data.tick_size, data.lot_size, data.symbol, data.levels) == (0.01, 1, "ABC", 2)
    assert events(data) == EVENTS
    assert depth(data, 100) == [[1998, 0], [40, 0], [2001, 2003], [30, 60]]
    assert depth(data, 102.999) == [[1999, 1998], [15, 40], [2001, 2003], [30, 60]]
    assert depth(data, 103) == [[1999, 1998], [15, 40], [2001, 2003], [20, 60]]
    assert depth(read_book(tmp_path, levels=1), 103) == [[1999, 0], [15, 0], [2001, 0], [20, 0]]


def test_a_pair_in_either_order_a_folder_and_a_zip_read_alike(tmp_path):
    (tmp_path / "day").mkdir()
    pair = lobster(tmp_path / "day")
    (tmp_path / "day" / "ReadMe.txt").write_text("About these files")
    with zipfile.ZipFile(tmp_path / "day.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in (tmp_path / "day").iterdir():
            archive.write(path, f"inner/{path.name}")
            archive.writestr(f"__MACOSX/inner/._{path.name}", b"\xff\x00")
    packed = [tmp_path / f"{path.name}.gz" for path in pair]
    for path, target in zip(pair, packed, strict=True):
        target.write_bytes(gzip.compress(path.read_bytes()))
    for source in (pair[::-1], str(tmp_path / "day"), tmp_path / "day.zip", packed):
        assert read_book(source)._identity() == read_book(pair)._identity()


def test_times_keep_every_nanosecond_and_only_the_last_row_of_a_time_is_shown(tmp_path):
    times = ["57599.000000001", "57599.000000001", "57599.999999998", "57599.999999999"]
    messages = [(time, *message[1:]) for time, message in zip(times, MESSAGES, strict=False)]
    recording = read_book(lobster(tmp_path, messages, BOOK[:4]))._recording
    assert (recording.depth.time - MIDNIGHT - 57599 * SECOND).tolist() == [1, 999999998, 999999999]
    assert recording.depth.levels[0, 0].tolist() == [1999, 20, 2001, 30]


def test_an_id_that_is_used_again_has_its_latest_entry_time(tmp_path):
    messages = [(time, kind, 9, 1, 199900, 1) for time, kind in enumerate([3, 1, 3, 1, 2])]
    data = read_book(lobster(tmp_path, messages, BOOK[:5]))
    assert [event[-1] for event in events(data)] == [None, 1, 1, 3, 3]


def test_a_halt_lasts_until_trading_resumes_or_the_day_ends(tmp_path):
    states = [(110, -1), (120, 0), (130, 1), (140, -1)]
    messages = [*MESSAGES, *((time, 7, 0, 0, state, -1) for time, state in states)]
    data = read_book(lobster(tmp_path, messages, BOOK + BOOK[-1:] * 4, close=150_000))
    assert spans(data._recording.halts) == [(110, 129.999999999), (140, 150)]
    assert spans(data.between(115, 145)._recording.halts) == [(115, 129.999999999), (140, 145)]
    assert events(data) == EVENTS


@pytest.mark.parametrize(("close", "end"), [(120_000, 120), (57_600_000, 106)])
def test_a_day_ends_at_the_close_in_its_name_unless_it_is_an_excerpt(tmp_path, close, end):
    assert spans(read_book(lobster(tmp_path, close=close))._recording.sessions) == [(100, end)]


def test_several_days_and_symbols(tmp_path):
    later, earlier = lobster(tmp_path, date="2021-03-05"), lobster(tmp_path)
    data = read_book([later, earlier])
    assert spans(data._recording.sessions) == [(100, 106), (86_500, 86_506)]
    assert events(data)[:7] == EVENTS and events(data)[-1] == (86_505, "remove", BID, 1998, 40, None)
    assert events(read_book(tmp_path, date=DATE)) == EVENTS
    lobster(tmp_path, symbol="XYZ")
    with pytest.raises(ValueError, match=r"several symbols \(ABC, XYZ\); choose one with symbol="):
        read_book(tmp_path)
    with pytest.raises(ValueError, match="no symbol 'Q', only ABC, XYZ"):
        read_book(tmp_path, symbol="Q")
    assert read_book(tmp_path, symbol="ABC")._identity() == data._identity()


def test_files_with_no_date_in_their_names_need_one(tmp_path):
    pair = write_rows(tmp_path / "a.csv", BOOK), write_rows(tmp_path / "b.csv", MESSAGES)
    with pytest.raises(ValueError, match="b.csv has no date in its name.*date="):
        read_book(pair)
    assert events(read_book(pair, date=DATE)) == EVENTS


def test_a_time_with_a_zone_is_converted_to_new_york(tmp_path):
    data = read_book(lobster(tmp_path))
    assert data._nanoseconds("when", pd.Timestamp(f"{DATE} 05:01:40", tz="UTC")) == MIDNIGHT + 100 * SECOND


def test_a_stub_quote_off_the_grid_is_left_out(tmp_path):
    with pytest.warns(UserWarning, match=r"orderbook_2.csv, row 7: the price 0.0001 .* \(1 in all\)"):
        data = read_book(lobster(tmp_path, MESSAGES, changed(changed(BOOK, 7, 6, 1), 7, 7, 100)))
    assert data.tick_size == 0.01 and depth(data, 106)[:2] == [[1999, 0], [15, 0]]


def test_a_price_that_lost_digits_is_pointed_out_and_refused_if_it_traded(tmp_path):
    with pytest.warns(UserWarning, match="message_2.csv, row 2: the price 0.0199 is far from the market"):
        read_book(lobster(tmp_path, changed(MESSAGES, 2, 4, 199)))
    with pytest.raises(ValueError, match="message_2.csv, row 4: the price 0.0201 is off the tick grid"):
        read_book(lobster(tmp_path, changed(MESSAGES, 4, 4, 201)))


@pytest.mark.parametrize(("column", "name"), [(0, "time"), (1, "type")])
def test_a_fault_in_the_first_row_is_named_in_a_folder_too(tmp_path, column, name):
    lobster(tmp_path, changed(MESSAGES, 1, column, "x"))
    with pytest.raises(ValueError, match=f"message_2.csv, row 1: {name} is 'x', which is not a number"):
        read_book(tmp_path)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", ", "),
        lambda text: "time,type,id,size,price,direction\n" + text,
        lambda text: text.replace("\n", "\n\n") + ",,,,,\n",
        lambda text: text.replace("\n", ",null\n"),
        lambda text: text.rstrip(),
    ],
)
def test_messages_as_other_programs_write_them(tmp_path, rewrite, any_block_size):
    messages, _ = lobster(tmp_path)
    messages.write_bytes(rewrite(messages.read_text()).encode())
    assert events(read_book(tmp_path)) == EVENTS


@pytest.mark.parametrize(
    ("messages", "book", "error"),
    [
        (MESSAGES[:5], BOOK, "orderbook_2.csv, row 6: .*unequal length, with 5 rows in .*message.* and 7"),
        (MESSAGES, BOOK[:6], "message_2.csv, row 7: .*unequal length"),
        (changed(MESSAGES, 4, 0, 99), BOOK, "message_2.csv, row 4: time runs backwards"),
        (changed(MESSAGES, 3, 1, 9), BOOK, "message_2.csv, row 3: unknown type 9"),
        (
            changed(MESSAGES, 2, 4, 199950),
            BOOK,
            "message_2.csv, row 2: the price 19.995 is off the tick grid",
        ),
        (MESSAGES, changed(BOOK, 3, 4, 200310), "orderbook_2.csv, row 3: the price 20.031 is off the tick"),
        (
            MESSAGES,
            changed(BOOK, 3, 4, 200000),
            "orderbook_2.csv, row 3: the level at 200000 is out of order",
        ),
        (changed(MESSAGES, 6, 3, "ten"), BOOK, "row 6: size is 'ten', which is not a number"),
        (changed(MESSAGES, 6, 3, ""), BOOK, "row 6: size is empty"),
        (changed(MESSAGES, 6, 3, -4), BOOK, "row 6: the size -4 is negative"),
        (changed(MESSAGES, 6, 4, 19.98), BOOK, "row 6: price is 19.98, which is not a whole number"),
        (changed(MESSAGES, 6, 5, 0), BOOK, "row 6: the direction 0 is neither"),
        (changed(MESSAGES, 6, 5, "1,1"), BOOK, "row 6: the line is too long"),
        ([*MESSAGES[:2], (), (102, 2)], BOOK, "row 4: the line is cut off"),
    ],
)
def test_a_fault_is_named_with_its_file_and_row(tmp_path, messages, book, error, any_block_size):
    with pytest.raises(ValueError, match=error):
        read_book(lobster(tmp_path, messages, book))


@pytest.mark.parametrize("file", [0, 1])
@pytest.mark.parametrize("lost", range(2, 15))
def test_a_last_line_that_is_cut_anywhere_is_refused(tmp_path, file, lost, any_block_size):
    path = lobster(tmp_path, MESSAGES[:4], BOOK[:4])[file]
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(ValueError, match=f"{path.name}, row 4: the last line .*cut off"):
        read_book(tmp_path)


def test_sources_that_are_not_one_whole_pair(tmp_path):
    messages, book = lobster(tmp_path)
    other_day = lobster(tmp_path, date="2021-03-05")
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.csv.gz").write_bytes(gzip.compress(book.read_bytes())[:-12])
    for source, error in [
        (messages, "comes without its orderbook file"),
        ((messages, book, other_day[1]), "03-05.* comes without its message file"),
        ((messages, other_day[1]), "not of the same day"),
        ((messages, book, messages, book), "one day comes twice"),
        ((messages, book, lobster(tmp_path, close=1)), "row 1: it starts at .* must not overlap"),
        ((messages, tmp_path / "cut.csv.gz"), "cut.csv.gz is cut off or damaged"),
        (write_rows(tmp_path / "odd.csv", [("who", "what")]), "odd.csv begins with 'who,what'"),
        (write_rows(tmp_path / "none.csv", []), "none.csv is empty"),
        (tmp_path / "empty", "no order flow was found"),
        (3, "source must be a path"),
    ]:
        with pytest.raises(ValueError, match=error):
            read_book(source)
    with pytest.raises(FileNotFoundError, match="absent.csv"):
        read_book(tmp_path / "absent.csv")


@pytest.mark.parametrize(
    "argument",
    [
        {"tick_size": 0},
        {"lot_size": "1"},
        {"levels": 0},
        {"symbol": ["A"]},
        {"date": "4/3/21"},
        {"date": [1]},
    ],
)
def test_a_bad_argument_is_named(tmp_path, argument):
    with pytest.raises(ValueError, match=f"^{next(iter(argument))} must"):
        read_book(lobster(tmp_path), **argument)


def test_too_many_messages_are_refused_from_the_first_lines(tmp_path, monkeypatch):
    lobster(tmp_path, MESSAGES[:1] * 50_000, BOOK)
    monkeypatch.setattr(building, "MAX_MESSAGES", 40_000)
    monkeypatch.delattr(pd, "read_csv")
    with pytest.raises(ValueError, match="message_2.csv is .* messages, beyond the limit of 40,000"):
        read_book(tmp_path)


def test_only_a_long_read_shows_progress(tmp_path, capsys, monkeypatch):
    read_book(lobster(tmp_path))
    monkeypatch.setattr("sekai.finance._reading.order_flow.request._SILENT_SECONDS", 0)
    read_book(tmp_path)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    read_book(tmp_path, progress=False)
    assert capsys.readouterr().err == ""
    read_book(tmp_path)
    assert "reading" in capsys.readouterr().err
