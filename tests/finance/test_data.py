import copy
import datetime
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from sekai.finance._data._market_data import MarketData, as_market_data, start_row

pytestmark = pytest.mark.filterwarnings("ignore:there is a gap")  # PRICES has one

PRICES = np.array([[10.0, 20.0], [11.0, np.nan], [12.0, 22.0], [9.0, 24.0]])
DAYS = ["2020-01-02", "2020-01-03", "2020-01-06", "2020-01-07"]
DATES = np.array(DAYS, dtype="datetime64[D]")
FRAME = pd.DataFrame(PRICES, index=pd.to_datetime(DAYS), columns=["A", "B"])


@pytest.fixture
def data():
    return MarketData(
        PRICES,
        timestamps=DATES,
        assets=["A", "B"],
        fields={"volume": PRICES * 100},
        exogenous={"rate": [1, 2, 3, 4], "curve": np.ones((4, 3))},
        warmup=2,
    )


def test_defaults():
    data = MarketData([1, 2, 4])
    assert data.prices.shape == (len(data), data.n_assets) == (data.n_steps, 1) == (3, 1)
    assert data.assets == ("asset_0",)
    assert data.timestamps.tolist() == [0, 1, 2]
    assert (data.is_datetime, data.periods_per_year, data.warmup) == (False, None, 0)
    assert_array_equal(data.field("close"), data.prices)


@pytest.mark.parametrize(
    "clone", [lambda x: x, copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_nothing_can_be_changed(data, clone):
    other = clone(data)
    for array in (
        other.prices,
        other.mask,
        other.timestamps,
        *other.fields.values(),
        *other.exogenous.values(),
    ):
        assert not array.flags.writeable
    with pytest.raises(AttributeError):
        other.warmup = 0
    with pytest.raises(TypeError):
        other.fields["volume"] = PRICES
    assert (other.assets, other.warmup, other.timestamps.dtype) == (("A", "B"), 2, DATES.dtype)
    assert_array_equal(other.field("volume"), PRICES * 100)


def test_inputs_are_copied():
    prices, dates = PRICES.copy(), DATES.copy()
    data = MarketData(prices, timestamps=dates)
    prices[0], dates[0] = 1, "1999-01-01"
    assert_array_equal(data.prices, PRICES)
    assert_array_equal(data.timestamps, DATES)


@pytest.mark.parametrize(
    "prices",
    [
        PRICES,
        PRICES.tolist(),
        [[10, 20], [11, None], [12, 22], [9, 24]],
        np.ma.masked_equal(np.nan_to_num(PRICES, nan=5), 5),
        torch.tensor(PRICES, dtype=torch.bfloat16, requires_grad=True),
        FRAME,
        FRAME.astype("Int64"),
        MarketData(PRICES),
    ],
)
def test_every_kind_of_table_is_read(prices):
    assert_array_equal(as_market_data(prices).prices, PRICES, strict=True)


@pytest.mark.parametrize(
    "index", [DAYS, FRAME.index, DATES.tolist(), list(FRAME.index), pd.PeriodIndex(DAYS, freq="D")]
)
def test_midnights_become_days(index):
    for data in (as_market_data(FRAME.set_axis(index)), MarketData(PRICES, timestamps=index)):
        assert [str(stamp) for stamp in data.timestamps] == DAYS


def test_finer_timestamps_are_kept():
    assert MarketData(PRICES, timestamps=DATES.astype("M8[s]")).timestamps.dtype == "M8[s]"
    hourly = pd.date_range("2020-01-01", periods=4, freq="h", unit="ns")
    data = as_market_data(FRAME.set_axis(hourly))
    assert_array_equal(data.timestamps, hourly)
    assert data.periods_per_year == pytest.approx(24 * 365.25)
    assert len(data.between("1000-01-01", "9999-12-31")) == 4


def test_periods_per_year():
    weekdays = np.busday_offset("2014-01-06", np.arange(2501))
    assert MarketData(np.ones(2501), timestamps=weekdays).periods_per_year == pytest.approx(260.89, abs=0.005)
    months = np.arange("2016-01", "2020-02", dtype="M8[M]")
    assert MarketData(np.ones(49), timestamps=months).periods_per_year == pytest.approx(12)


def test_pandas_inputs_are_matched_by_label():
    volume = (FRAME * 2)[["B", "A"]].iloc[1:]
    data = MarketData.from_pandas(FRAME, fields={"volume": volume}, exogenous=volume.set_axis(DAYS[1:]))
    assert data.assets == ("A", "B")
    assert_array_equal(data.field("volume"), np.vstack([[np.nan, np.nan], PRICES[1:] * 2]))
    assert_array_equal(data.exogenous_series("A"), [np.nan, 22, 24, 18])
    assert_array_equal(data.with_fields(plain=pd.DataFrame(PRICES)).field("plain"), PRICES)
    assert as_market_data(FRAME["B"]).assets == ("B",)


def test_price_field():
    data = MarketData(fields={"adjusted": PRICES}, price_field="adjusted")
    assert_array_equal(data.field("close"), PRICES)
    assert_array_equal(data.with_fields(adjusted=PRICES * 2).field("close"), PRICES * 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prices": None}, "give prices"),
        ({"prices": [1.0]}, "at least 2 rows"),
        ({"prices": []}, "at least 2 rows"),
        ({"prices": "closes.csv"}, "prices must be an array"),
        ({"prices": np.ones((2, 2, 2))}, r"\(2, 2, 2\)"),
        ({"prices": [[1, 2], [3]]}, "equal length"),
        ({"prices": [1j, 2j]}, "must hold numbers"),
        ({"prices": FRAME.replace(22.0, 0.0)}, r"column 'B' has 0.0 in row 2 \(2020-01-06\)"),
        ({"prices": [1, np.inf]}, "'asset_0' has inf in row 1"),
        ({"prices": pd.read_csv(io.StringIO("date,A\n2020-01-02,1\n2020-01-03,2"))}, "column 'date'"),
        ({"prices": FRAME.reset_index(names="day")}, "column 'day'"),
        ({"prices": pd.DataFrame({"A": ["1", "halted"]})}, "column 'A' has 'halted' in row 1"),
        ({"prices": FRAME.set_axis([*DAYS[:3], "01/07/2020"])}, "ISO.*01/07/2020.*row 3"),
        ({"prices": FRAME.tz_localize("UTC")}, "timezone-naive"),
        ({"prices": FRAME[::-1]}, "strictly increasing, but row 1"),
        ({"timestamps": [0, 1, 1, 2]}, "strictly increasing, but row 2"),
        ({"timestamps": [*DAYS[:3], None]}, "missing value.*row 3"),
        ({"timestamps": DAYS[:3]}, "3 entries for 4 rows"),
        ({"assets": ["A", "A"]}, "'A' is repeated"),
        ({"assets": ["A"]}, "1 names for 2 columns"),
        ({"fields": {"volume": np.ones(4)}}, "'volume' must have the prices' shape"),
        ({"fields": {"volume": PRICES * np.inf}}, "'volume' must be finite"),
        ({"fields": {"close": PRICES * 2}}, "differ"),
        ({"fields": ["volume"]}, "fields must be a dict"),
        ({"prices": FRAME, "fields": {"volume": FRAME[["A"]]}}, "no column for 'B'"),
        ({"prices": FRAME, "fields": {"volume": FRAME.shift(99, freq="D")}}, "shares no timestamp"),
        ({"exogenous": {"rate": [1, 2]}}, "'rate' must have 4 rows"),
        ({"warmup": 4}, "warmup"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        MarketData(**{"prices": PRICES} | arguments)


def test_derived_values(data):
    assert data.mask[:, 1].tolist() == [True, False, True, True]
    assert_allclose(data.log_returns()[1:], np.log(PRICES[1:] / PRICES[:-1]))
    assert np.isnan(data.log_returns()[0]).all()
    assert (data.exogenous_width("rate"), data.exogenous_width("curve")) == (1, 3)
    for look_up in (data.field, data.exogenous_series, data.select):
        with pytest.raises(ValueError, match="no .* 'nope'"):
            look_up("nope")


def test_slices_and_selections_carry_everything(data):
    part = data[1:].select(["B", "A"])
    assert (part.assets, part.warmup, data[2:].warmup) == (("B", "A"), 1, 0)
    assert_array_equal(part.timestamps, DATES[1:])
    assert_array_equal(part.field("volume"), PRICES[1:, ::-1] * 100)
    assert part.exogenous_series("rate").tolist() == [2, 3, 4]
    with pytest.raises(ValueError, match="at least 2 rows"):
        data[3:]
    with pytest.raises(TypeError, match="run of rows"):
        data[0]


def test_additions_leave_the_original_alone(data):
    more = data.with_fields(spread=PRICES).with_exogenous(vix=np.ones(4))
    assert (list(more.fields), list(more.exogenous)) == (
        ["close", "volume", "spread"],
        ["rate", "curve", "vix"],
    )
    assert (list(data.fields), list(data.exogenous)) == (["close", "volume"], ["rate", "curve"])


@pytest.mark.parametrize(
    "kind", [str, np.datetime64, pd.Timestamp, datetime.date.fromisoformat, datetime.datetime.fromisoformat]
)
def test_every_kind_of_date_is_found(data, kind):
    friday, saturday = kind("2020-01-03"), kind("2020-01-04")
    assert (data.index_of(friday), data.index_of(friday, side="right"), data.index_of(saturday)) == (1, 2, 2)
    assert (start_row(data, friday), start_row(data, saturday)) == (1, 2)
    assert_array_equal(data.between(friday, kind("2020-01-07")).timestamps, DATES[1:3])


def test_numbers_are_timestamps_to_search_but_rows_to_start_at():
    data = MarketData(PRICES, timestamps=[2, 4, 6, 8])
    assert (data.index_of(2), data.index_of(4.5), start_row(data, np.int64(2))) == (0, 2, 2)
    with pytest.raises(ValueError, match="start.*no dates"):
        start_row(data, "2020-01-03")


def test_a_float_start_is_a_timestamp_among_floats():
    data = MarketData(PRICES, timestamps=[0.5, 2.0, 2.5, 7.0])
    assert [start_row(data, when) for when in (2.0, np.float32(2.25), 7.0, 2)] == [1, 2, 3, 2]
    for when in (7.5, np.nan):
        with pytest.raises(ValueError, match="start"):
            start_row(data, when)


@pytest.mark.parametrize(
    "when", [True, 1.5, -1, 4, None, "soon", "01/03/2020", "2020-01-07T12", "2020-01-03T00:00Z", pd.NaT, [1]]
)
def test_bad_start_is_named(data, when):
    with pytest.raises(ValueError, match="start"):
        start_row(data, when)


@pytest.mark.parametrize("names", [["A", "B"], [7203, 6758], [1, 0]])
def test_a_field_is_matched_to_the_assets_by_name(names):
    first, second = names
    data = MarketData(FRAME.fillna(1).set_axis(pd.Index(np.array(names)), axis=1))
    columns = {"other": [0.0] * 4, second: [2.0] * 4, first: [1.0] * 4}
    numbers = {name: column[0] for name, column in columns.items()}
    for given in (columns, pd.DataFrame(columns, FRAME.index), numbers, pd.Series(numbers)):
        assert data.with_fields(size=given).field("size").tolist() == [[1, 2]] * 4
        with pytest.raises(ValueError, match=f"'size' has no column for '{first}'"):
            data.with_fields(size={name: given[name] for name in ("other", second)})


def test_ids_match_whether_they_are_floats_or_integers():
    data = MarketData(np.ones((4, 2)), assets=[11, 12])
    assert data.with_fields(size=pd.Series({12.0: 2, 11.0: 1})).field("size")[0].tolist() == [1, 2]
    with pytest.raises(ValueError, match="more than one column for '11'"):
        data.with_fields(size=pd.DataFrame(np.ones((4, 3)), columns=[11, 12, "11"]))


def test_without_names_on_either_side_a_field_goes_by_position():
    unnamed, named = MarketData(np.ones((4, 2))), MarketData(FRAME.fillna(1))
    table = pd.DataFrame({"Z": [1.0] * 4, "A": [2.0] * 4})
    assert unnamed.with_fields(size=table).field("size")[0].tolist() == [1, 2]
    assert named.with_fields(size=pd.Series([1, 2])).field("size")[0].tolist() == [1, 2]
    swapped = table.set_axis(["asset_1", "asset_0"], axis=1)
    assert unnamed.with_fields(size=swapped).field("size")[0].tolist() == [2, 1]


def test_assets_names_the_columns_in_order():
    for names in (["Y", "X"], ["A", "X"], ["A", "B"]):
        data = MarketData(FRAME.fillna(1), assets=names)
        assert data.assets == tuple(names) and data.prices[0].tolist() == [10, 20]
    for names in (["B", "A"], ["B", "X"]):
        with pytest.raises(ValueError, match="to another column; reorder with"):
            MarketData(FRAME.fillna(1), assets=names)
