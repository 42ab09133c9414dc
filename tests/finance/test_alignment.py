"""Fields and series whose times are not those of the bars."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sekai
from sekai.finance import MarketData, read_prices
from sekai.finance._account._rate_tables import funding_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BARS = pd.date_range("2023-06-01", periods=5, freq="12h", name="date")
PRICES = pd.DataFrame({"X": 50.0}, BARS)
# Every four hours, up to a second early or late.
STAMPS = (
    pd.date_range(BARS[0], BARS[-1], freq="4h") + pd.to_timedelta([3, 0, 9, -40, 0, 5, 1000] * 2, "ms")[:13]
)
PAYMENTS = pd.DataFrame({"X": np.arange(1, 14) * 1e-4}, STAMPS.rename("date"))
SUMS = np.array([1, 2 + 3 + 4, 5 + 6 + 7, 8 + 9 + 10, 11 + 12 + 13]) * 1e-4


def long(table, name):
    return table.melt(var_name="symbol", value_name=name, ignore_index=False).reset_index()


MERGED = long(PRICES, "close").merge(long(PAYMENTS, "funding"), how="outer")
WAYS_IN = {
    "constructor": lambda: MarketData(PRICES.to_numpy(), timestamps=BARS, fields={"funding": PAYMENTS["X"]}),
    "from_pandas": lambda: MarketData.from_pandas(PRICES, fields={"funding": PAYMENTS}),
    "with_fields": lambda: MarketData(PRICES).with_fields(funding={"X": PAYMENTS["X"]}),
    "from_long": lambda: MarketData.from_long(MERGED, fields=["funding"]),
    "one file": lambda: read_prices(io.StringIO(MERGED.to_csv(index=False)), fields="funding"),
    "two tables": lambda: read_prices([long(PAYMENTS, "funding"), long(PRICES, "close")], fields="funding"),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_payments_add_up_into_the_bar_that_ends_their_period(way):
    data = WAYS_IN[way]()
    assert_array_equal(data.timestamps, BARS)
    assert_array_equal(data.prices, PRICES)
    assert_allclose(data.field("funding")[:, 0], SUMS)


def test_a_folder_may_keep_the_payments_in_files_of_their_own(tmp_path):
    (tmp_path / "funding").mkdir()
    PRICES.set_axis(["close"], axis=1).assign(volume=7).to_csv(tmp_path / "X.csv")
    (-PAYMENTS).set_axis(["funding_rate"], axis=1).to_csv(tmp_path / "funding" / "X.csv")
    data = read_prices(tmp_path, fields="funding_rate")
    assert data.assets == ("X",) and (data.field("volume") == 7).all()
    assert_allclose(data.field("funding_rate")[:, 0], -SUMS)


def test_a_weekends_dividend_comes_on_monday_and_those_outside_the_history_do_not():
    days = pd.bdate_range("2023-06-01", periods=4)
    paid = pd.Series(
        [9, 0.5, 0.25, 9], pd.to_datetime(["2023-05-01", "2023-06-03", "2023-06-04", "2023-07-01"])
    )
    data = MarketData(pd.Series(50.0, days), fields={"Dividends": paid})
    assert_array_equal(data.field("Dividends")[:, 0], [np.nan, np.nan, 0.75, np.nan])


def test_a_payment_under_another_name_is_paid_in_full():
    with pytest.warns(UserWarning, match="field 'carry' has several values.*2023-06-01T12.*leaves out 8"):
        data = MarketData(PRICES, fields={"carry": PAYMENTS})
    assert_allclose(data.field("carry")[:, 0], np.array([1, 4, 7, 10, 13]) * 1e-4)
    part = pickle.loads(pickle.dumps(data.select("X")[1:]))
    options = {"lookback": 1, "transaction_cost": 0, "funding": "carry", "progress": False}
    assert sekai.backtest(lambda _: {"X": 1.0}, part, **options).equity.iloc[-1] == pytest.approx(
        np.prod(1 - SUMS[3:])
    )
    assert not funding_table("carry", data.with_fields(carry=np.zeros(5))).any()


def test_other_rows_go_to_the_next_bar_and_never_to_an_earlier_one():
    times = [BARS[0], BARS[1] + pd.Timedelta("1001ms"), BARS[3] + pd.Timedelta("999ms")]
    values = pd.Series([1.0, 2, 3], times)
    data = MarketData(PRICES, fields={"score": values}, exogenous={"rate": values})
    for found in (data.field("score")[:, 0], data.exogenous_series("rate")):
        assert_array_equal(found, [1, np.nan, 2, 3, np.nan])
    steps = MarketData(np.ones(3), timestamps=[0, 10, 20], fields={"score": pd.Series([1.0, 2], [0, 11])})
    assert_array_equal(steps.field("score")[:, 0], [1, np.nan, 2])


def test_bars_that_are_less_than_a_second_apart_keep_their_own_rows():
    bars = pd.date_range("2023", periods=4, freq="100ms")
    late = pd.Series([1.0, 2, 3, 4], bars + pd.Timedelta("2ms"))
    assert MarketData(pd.Series(5.0, bars), fields={"score": late}).field("score")[:, 0].tolist() == [
        1,
        2,
        3,
        4,
    ]


def test_a_table_on_another_clock_is_refused():
    with pytest.raises(ValueError, match="'score' shares no timestamp.*asof_join"):
        MarketData(PRICES, fields={"score": PRICES.shift(freq="5h")})
    with pytest.raises(ValueError, match="'funding' shares no timestamp"):
        MarketData(PRICES, fields={"funding": PAYMENTS.shift(freq="400D")})


def test_what_falls_due_in_a_gap_is_paid_when_the_price_returns():
    prices = [np.nan, 5, np.nan, np.nan, 5, np.nan]
    data = MarketData(prices, fields={"funding": [0.5, 0.01, 0.02, 0.04, np.nan, 0.5]})
    assert_allclose(funding_table("funding", data)[:, 0], [0, 0.01, 0, 0, 0.06, 0])


@pytest.mark.parametrize("way", ["from_long", "read_prices"])
def test_assets_that_stamp_a_bar_a_moment_apart_share_it(way):
    hours = pd.date_range("2024-01-01", periods=6, freq="h")
    late = hours + pd.to_timedelta([3, 0, 12, -2, 40, 5], "ms")
    frame = pd.DataFrame({"date": hours.append(late), "symbol": ["a"] * 6 + ["b"] * 6, "close": range(1, 13)})
    if way == "from_long":
        data = sekai.finance.MarketData.from_long(frame, time="date", asset="symbol", price="close")
    else:
        data = sekai.finance.read_prices(frame)
    np.testing.assert_array_equal(data.prices, np.arange(1, 13).reshape(2, 6).T)


def test_ticks_within_a_second_stay_rows_of_their_own():
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta([0, 200, 60_000, 60_300], "ms")
    assert len(sekai.finance.read_prices(pd.DataFrame({"date": times, "close": [1.0, 2, 3, 4]}))) == 4


@pytest.mark.parametrize(
    ("step", "rows", "missing", "a_year"), [("D", 60, 9, 365.25), ("MS", 40, 2, 12), ("h", 1000, 100, 8766)]
)
def test_a_short_hole_does_not_shorten_the_year_of_a_market_that_never_closes(step, rows, missing, a_year):
    times = pd.date_range("2020-01-01", periods=rows, freq=step).delete(slice(20, 20 + missing))
    data = sekai.finance.MarketData(np.ones(len(times)), timestamps=times)
    assert data.periods_per_year == pytest.approx(a_year, rel=2e-3)
