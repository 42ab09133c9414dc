import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from sekai.finance import MarketData

ROWS = np.arange(100.0)
DATES = np.busday_offset("2020-01-06", np.arange(100))
DATA = MarketData(ROWS + 1, timestamps=DATES, fields={"row": ROWS}, exogenous={"row": ROWS})
LONG = pd.DataFrame(
    {
        "date": ["2020-01-03", "2020-01-02", "2020-01-06", "2020-01-02", "2020-01-06"],
        "symbol": ["B", "B", "B", "A", "A"],
        "close": [21, 20, 22, 10, 12],
        "volume": [5, 4, 6, 1, 3],
    }
)


def span(part):
    """The first row, the first row after the warm-up, and the end."""
    rows = part.exogenous_series("row").astype(int)
    assert_array_equal(part.timestamps, DATES[rows[0] : rows[-1] + 1])
    assert_array_equal(part.field("row") + 1, part.prices)
    return rows[0], rows[part.warmup], rows[-1] + 1


@pytest.mark.parametrize("boundary", [29, np.int32(29), 0.29, "2020-02-14", DATES[29]])
def test_every_kind_of_boundary(boundary):
    assert [span(part) for part in DATA.split(boundary)] == [(0, 0, 29), (29, 29, 100)]


def test_embargo_and_history():
    parts = DATA.split(10, "2020-03-14", embargo=3, history=20)
    assert [span(part) for part in parts] == [(0, 0, 10), (0, 13, 50), (33, 53, 100)]


def test_warmup_never_becomes_a_decision_row():
    later = DATA.split(60, history=20)[1]
    assert [span(part) for part in later.split(0.5)] == [(40, 60, 80), (80, 80, 100)]
    folds = [(span(train), span(test)) for train, test in later.walk_forward(20, 10)]
    assert folds == [((40, 60, 80), (80, 80, 90)), ((50, 70, 90), (90, 90, 100))]
    with pytest.raises(ValueError, match="part 0 too short"):
        later.split(10)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(0, 40, 40, 40), (20, 60, 60, 60), (40, 80, 80, 80)]),
        ({"embargo": 1, "history": 5}, [(0, 40, 36, 41), (20, 60, 56, 61)]),
        ({"step": 35, "expanding": True}, [(0, 40, 40, 40), (0, 75, 75, 75)]),
    ],
)
def test_walk_forward(options, expected):
    folds = [(span(train), span(test)) for train, test in DATA.walk_forward(40, 20, **options)]
    assert folds == [((a, a, b), (first, start, start + 20)) for a, b, first, start in expected]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DATA.split(), "at least one boundary"),
        (lambda: DATA.split(50, 0.5), "strictly increasing"),
        (lambda: DATA.split(1.0), "fraction between 0 and 1"),
        (lambda: DATA.split(np.nan), "fraction between 0 and 1"),
        (lambda: DATA.split(True), "boundary"),
        (lambda: DATA.split(-5), "boundary"),
        (lambda: DATA.split("2030-01-01", history=9), "part 1 too short"),
        (lambda: DATA.split(90, embargo=10), "part 1 too short"),
        (lambda: DATA.split(50, history=-1), "history"),
        (lambda: DATA.walk_forward(90, 11), "one fold takes 101 rows"),
        (lambda: DATA.walk_forward(40, 20, step=0), "step"),
        (lambda: DATA.walk_forward(0.5, 20), "train_size"),
        (lambda: MarketData.from_long(LONG.iloc[[0, 1, 0]]), "duplicate rows for 'B' at 2020-01-03"),
        (lambda: MarketData.from_long(LONG, fields=["spread"]), "no column 'spread'"),
        (lambda: MarketData.from_long(LONG.replace("A", None)), "'symbol'.*missing value.*row 3"),
        (lambda: MarketData.from_long(LONG.replace("2020-01-03", "03/01/2020")), "ISO"),
        (lambda: MarketData.from_long(LONG.assign(close="halted")), "column 'close' has 'halted'"),
        (lambda: MarketData.from_long(LONG[:0]), "no rows"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "frame",
    [
        LONG,
        LONG.assign(date=pd.to_datetime(LONG["date"])).set_index(["date", "symbol"]),
        LONG.astype({"date": "category", "symbol": "category", "close": "Int64"}),
    ],
)
def test_from_long(frame):
    with pytest.warns(UserWarning, match="gap in the prices of 'A'"):
        data = MarketData.from_long(frame, fields=["volume"])
    assert (data.assets, list(map(str, data.timestamps))) == (("A", "B"), sorted(set(LONG["date"])))
    assert_array_equal(data.prices, [[10, 20], [np.nan, 21], [12, 22]])
    assert_array_equal(data.field("volume"), [[1, 4], [np.nan, 5], [3, 6]])


def test_from_long_with_other_names():
    frame = pd.DataFrame({"t": [2, 1, 1], "id": [10, 10, 9], "last": [3.0, 2.0, 1.0]})
    data = MarketData.from_long(frame, time="t", asset="id", price="last")
    assert (data.assets, data.timestamps.tolist()) == (("9", "10"), [1, 2])
    assert_array_equal(data.field("close"), [[1, 2], [np.nan, 3]])
