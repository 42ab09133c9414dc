"""BookData: simulation, times, parts and saved files."""

import copy
import datetime
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pandas as pd
import pytest

from sekai._tensors.trees import leaves
from sekai.finance import BookData, OrderBook, Side, ZeroIntelligenceFlow, read_book
from sekai.finance._book.recorded import storage
from sekai.finance._book.recorded.recording import ADD, FILL, REMOVE
from sekai.utils._fingerprint import fingerprint
from tests.finance.order_flow_files import OPENING, SECOND, depth, events, lobster, mbo, spans


@pytest.fixture(scope="module")
def simulated():
    return BookData.simulate(duration=30, seed=3)


@pytest.fixture
def two_days(tmp_path):
    """Each from second 100 to second 106."""
    return read_book([lobster(tmp_path), lobster(tmp_path, date="2021-03-05")])


class Scripted:
    """Uses each public way to change a book."""

    def initialise(self, book, rng, *, mid):
        self.bid, _ = book.limit(Side.BID, mid - 1, 9)
        self.ask, _ = book.limit(Side.ASK, mid + 1, 4)

    def advance(self, book, rng, until):
        book.time = 1.0
        book.reduce(self.bid, 6)
        book.time = 2.0
        book.market(Side.ASK, 2)
        book.time = 3.0
        book.limit(Side.BID, 10_001, 5)
        book.time = 4.0
        book.cancel(self.bid)
        book.time = 5.0
        book.clear()
        return []


def test_a_simulation_shows_the_book_and_the_fills_of_the_same_flow(simulated):
    for until in (0.0, 0.7, 11.3, 30.0):
        book, flow, rng = OrderBook(), ZeroIntelligenceFlow(), np.random.default_rng(3)
        flow.initialise(book, rng, mid=10_000)
        fills = flow.advance(book, rng, until)
        np.testing.assert_array_equal(simulated.depth(until, 10), book.depth(10))
    recorded = simulated._recording.events
    time, _, side, price, size, _ = (column[recorded.kind == FILL] for column in recorded)
    expected = [(round(fill.time * SECOND), -fill.taker_side, fill.price, fill.quantity) for fill in fills]
    assert list(zip(time - simulated.start.value, side, price, size, strict=True)) == expected


def test_a_users_own_flow_is_recorded():
    data = BookData.simulate(Scripted(), 10)
    time, kind, side, price, size, entered = data._recording.events
    time, entered = (time - data.start.value) / SECOND, (entered - data.start.value) / SECOND
    assert list(zip(time, kind, side, price, size, entered, strict=True)) == [
        (0, ADD, 1, 9999, 9, 0),
        (0, ADD, -1, 10001, 4, 0),
        (1, REMOVE, 1, 9999, 3, 0),
        (2, FILL, 1, 9999, 2, 0),
        (2, REMOVE, 1, 9999, 2, 0),
        (3, FILL, -1, 10001, 4, 0),
        (3, REMOVE, -1, 10001, 4, 0),
        (3, ADD, 1, 10001, 1, 3),
        (4, REMOVE, 1, 9999, 4, 0),
        (5, REMOVE, 1, 10001, 1, 3),
    ]
    assert depth(data, 3) == [[10001, 9999], [1, 4], [0, 0], [0, 0]]
    with pytest.raises(ValueError, match="at time 3.0.*not pass duration"):
        BookData.simulate(Scripted(), 2.5)


@pytest.mark.parametrize("argument", [{"flow": 3}, {"duration": 0}, {"seed": -1}, {"levels": 0}])
def test_a_bad_argument_of_simulate_is_named(argument):
    with pytest.raises(ValueError, match=f"^{next(iter(argument))} must"):
        BookData.simulate(**argument)


def test_every_way_to_name_a_time(simulated):
    text = "2020-01-01 00:00:12.5"
    for when in (text, datetime.datetime.fromisoformat(text), np.datetime64(text), pd.Timestamp(text), 12.5):
        assert simulated._nanoseconds("start", when) == pd.Timestamp(text).value
    for when in ("noon", "1/2/2020", None, True, np.nan, 1.6e9, "9999-01-01", pd.NaT, [1], f"{text}Z"):
        with pytest.raises(ValueError, match="^start "):
            simulated._nanoseconds("start", when)
    assert not np.any(simulated.depth(-1, 3)) and depth(simulated, 99) == depth(simulated, 30)


def test_a_part_starts_from_the_standing_book_and_knows_nothing_later(two_days):
    part = two_days.between(102.5, 104)
    assert spans(part._recording.sessions) == [(102.5, 104)]
    assert events(part) == [event for event in events(two_days) if 102.5 < event[0] <= 104]
    assert depth(part, 102.5) == depth(two_days, 102)
    assert depth(part, 106) == depth(two_days, 104) != depth(two_days, 106)
    assert two_days.between()._identity() == two_days._identity()
    assert two_days.between("2021-03-05").start == pd.Timestamp("2021-03-05 00:01:40")


@pytest.mark.parametrize(
    ("boundaries", "sessions"),
    [
        ((0.5,), [[(100, 106)], [(86_500, 86_506)]]),
        (("2021-03-05",), [[(100, 106)], [(86_500, 86_506)]]),
        ((86_500,), [[(100, 106)], [(86_500, 86_506)]]),
        ((103, 0.75), [[(100, 103)], [(103, 106), (86_500, 86_503)], [(86_503, 86_506)]]),
    ],
)
def test_a_split_skips_nights_and_gives_each_event_to_one_part(two_days, boundaries, sessions):
    parts = two_days.split(*boundaries)
    assert [spans(part._recording.sessions) for part in parts] == sessions
    assert [event for part in parts for event in events(part)] == events(two_days)


def test_parts_that_would_be_empty_are_refused(two_days):
    for boundaries, error in [
        ((), "at least one boundary"),
        ((0.7, 0.3), "strictly increasing"),
        ((1.0,), "between 0 and 1"),
        (("2022-01-01",), "runs from 2021-03-04 00:01:40"),
        ((200, 300), "has nothing from"),
    ]:
        with pytest.raises(ValueError, match=error):
            two_days.split(*boundaries)
    with pytest.raises(ValueError, match="start must be before end"):
        two_days.between(104, 102)


def test_it_is_immutable_and_survives_copies(simulated):
    twin = pickle.loads(pickle.dumps(simulated))
    assert copy.deepcopy(simulated) is simulated is weakref.ref(simulated)() and len({twin, simulated}) == 2
    assert fingerprint(twin) == fingerprint(simulated) != fingerprint(simulated.between(end=29))
    for data in (simulated, twin, simulated.between(1, 2)):
        recording = data._recording
        assert not any(one.flags.writeable for one in leaves(recording))
    with pytest.raises(AttributeError, match="immutable"):
        simulated.tick_size = 2
    with pytest.raises(TypeError, match="read_book"):
        BookData("a file")


def test_the_repr_says_what_it_holds(two_days):
    assert repr(two_days) == (
        "<BookData of ABC: 2021-03-04 00:01:40 to 2021-03-05 00:01:46, 14 events, 2 sessions, 2 levels, "
        "tick 0.01, lot 1>"
    )


def test_sizes_beyond_int32_are_kept(tmp_path):
    read_book(mbo([*OPENING, (3, "A", "B", 10, 2**32 - 1, 3)])).save(tmp_path / "large")
    assert depth(BookData.load(tmp_path / "large"), 3)[1][0] == 2**32 + 4


def test_saved_files_open_alone_or_together(two_days, tmp_path):
    two_days.save(tmp_path / "both.zip")
    days = tmp_path / "days"
    days.mkdir()
    for name, day in zip("ba", two_days.split(0.5), strict=True):
        day.save(days / name)
    for data in (BookData.load(tmp_path / "both.zip"), read_book(tmp_path / "both.zip"), read_book(days)):
        assert data._identity() == two_days._identity() and repr(data) == repr(two_days)
    assert read_book(days, levels=1).levels == 1
    with pytest.raises(ValueError, match="saved with a tick_size of 0.01, not 0.05"):
        read_book(days, tick_size=0.05)
    with pytest.raises(ValueError, match="must not overlap"):
        read_book([days, tmp_path / "both.zip"])


def test_files_that_cannot_be_loaded(simulated, tmp_path, monkeypatch):
    path = tmp_path / "saved.npz"
    simulated.save(path)
    content = path.read_bytes()
    for damaged in (content[:-1], content[:100], content[:5000] + b"\xff" * 8 + content[5008:]):
        path.write_bytes(damaged)
        for load in (BookData.load, read_book):
            with pytest.raises(ValueError, match="saved.npz is cut off or damaged"):
                load(path)
    np.savez(path, prices=np.ones(3))
    with pytest.raises(ValueError, match="saved.npz was not written by BookData.save"):
        BookData.load(path)
    with monkeypatch.context() as later_release:
        later_release.setattr(storage, "FORMAT", 99)
        simulated.save(path)
    with pytest.raises(ValueError, match="has format 99.*upgrade"):
        BookData.load(path)


def test_a_failed_save_leaves_the_old_file(simulated, tmp_path, monkeypatch):
    def full_disk(file, **entries):
        file.write(b"half")
        raise OSError("no space")

    (tmp_path / "saved").write_text("old")
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="no space"):
        simulated.save(tmp_path / "saved")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.slow
def test_simulating_and_reading_do_without_numba(tmp_path):
    lobster(tmp_path)
    script = (
        "import sys; from sekai.finance import BookData, read_book; "
        "BookData.simulate(duration=1); read_book(sys.argv[1]); assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
