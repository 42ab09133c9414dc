import copy
import io
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest

import sekai
from sekai.finance import MarketData, read_prices
from sekai.finance._data._timestamps import periods_over_span

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WEEKDAYS = 365.25 * 5 / 7


def sessions(days, opens="9h", bars=16, every="30min"):
    starts = pd.DatetimeIndex(days) + pd.Timedelta(opens)
    return pd.DatetimeIndex(np.concatenate([pd.date_range(at, periods=bars, freq=every) for at in starts]))


def periods(times):
    return MarketData(np.ones(len(times)), timestamps=times).periods_per_year


@pytest.mark.parametrize("first", ["2021-05-03", "2021-05-06", "2021-05-07"])
@pytest.mark.parametrize("days", [2, 3, 5, 8, 22, 70, 261])
@pytest.mark.parametrize(
    ("opens", "bars", "every"),
    [("9h", 16, "30min"), ("-1h", 6, "h"), ("-6h", 23, "h"), ("10h", 2, "6h")],
    ids=["by day", "over midnight", "an hour's pause", "two bars"],
)
def test_any_number_of_sessions_gives_one_year(first, days, opens, bars, every):
    if bars == 23 and days == 2:
        days = 4  # one short pause alone may be an outage
    times = sessions(pd.bdate_range(first, periods=days), opens, bars, every)
    assert periods(times) == pytest.approx(bars * WEEKDAYS)


def test_partial_days_a_lunch_break_and_a_holiday_change_nothing():
    times = sessions(pd.bdate_range("2021-05-03", periods=7))
    assert periods(times[11:-9]) == pytest.approx(16 * WEEKDAYS)
    assert periods(times[times.hour != 12]) == pytest.approx(14 * WEEKDAYS)
    for holiday in (5, 7, 10):
        assert periods(times[times.day != holiday]) == pytest.approx(16 * WEEKDAYS)


def test_a_long_history_counts_its_own_holidays():
    days = pd.bdate_range("2021-01-04", periods=521).delete(np.arange(13, 521, 26))
    assert periods(sessions(days)) == pytest.approx(16 * periods(days), rel=0.001)


def test_other_trading_weeks():
    days = pd.date_range("2021-05-02", periods=20)
    assert periods(sessions(days)) == pytest.approx(16 * 365.25)
    assert periods(sessions(days[days.day_of_week != 6])) == pytest.approx(16 * 365.25 * 6 / 7)
    assert periods(sessions(days[~days.day_of_week.isin([4, 5])])) == pytest.approx(16 * WEEKDAYS)
    currencies = sessions(pd.bdate_range("2021-05-03", periods=8), "-2h", 24, "h")
    assert periods(currencies) == pytest.approx(24 * WEEKDAYS)


@pytest.mark.parametrize("days", [1, 3, 30, 200])
def test_an_outage_does_not_close_a_market_that_never_closes(days):
    times = pd.date_range("2021-05-04", periods=days * 288, freq="5min").delete(np.arange(100, 112))
    assert periods(times) == pytest.approx(288 * 365.25, rel=0.05)


@pytest.mark.parametrize(
    "times",
    [
        sessions(["2021-05-03"]),
        pd.date_range("2021-05-03", periods=50, freq="7h"),
        sessions(pd.bdate_range("2021-05-03", periods=8), "16h", 1),
    ],
)
def test_daily_bars_and_bars_without_gaps_go_by_their_span(times):
    right = (len(times) - 1) / ((times[-1] - times[0]) / pd.Timedelta(days=365.25))
    assert periods(times) == periods_over_span(times.to_numpy()) == right


@pytest.mark.parametrize(
    ("times", "hole", "expected"),
    [
        (pd.bdate_range("2001", periods=2000), slice(300, 1500), WEEKDAYS),
        (pd.date_range("2001", periods=200), slice(20, 45), 365.25),
        (pd.date_range("2001", periods=200, freq="W"), slice(50, 150), 365.25 / 7),
        (np.datetime64("2001-01") + np.arange(120), slice(24, 72), 12),
        (pd.date_range("2001", periods=2400, freq="h"), slice(100, 2207), 24 * 365.25),
        (sessions(pd.bdate_range("2001", periods=400)), slice(1605, 4444), 16 * WEEKDAYS),
        (sessions(pd.bdate_range("2001", periods=400)), slice(160, 6240), 16 * WEEKDAYS),
        (sessions(pd.date_range("2001", periods=400)), slice(160, 6240), 16 * 365.25),
    ],
)
def test_a_hole_in_the_dates_does_not_shorten_the_year(times, hole, expected):
    assert periods(np.delete(np.asarray(times), hole)) == pytest.approx(expected, rel=0.005)


def test_a_snapshot_whose_dt_counted_a_hole_goes_on_with_the_right_one():
    days = pd.bdate_range("2001", periods=600).delete(slice(20, 580))

    def market(**parameters):
        return sekai.make_tensor("Market-v0", 1, data=pd.Series(5.0, days), **SHORT, **parameters)

    env, earlier, other = market(), market(dt=(days[-1] - days[0]).days / 365.25 / 39), market(dt=0.5)
    for one in (earlier, other):
        one.reset(seed=0)
    env.load_state_dict(earlier.state_dict() | {"format": 2})
    assert env.step(env.sample_action())["info", "dt"].item() == pytest.approx(1 / WEEKDAYS, rel=0.07)
    with pytest.raises(ValueError, match="dt"):
        env.load_state_dict(other.state_dict() | {"format": 2})


def test_the_longest_holidays_are_no_holes():
    days = pd.bdate_range("2021-01-04", periods=261).delete(np.arange(20, 28))
    assert periods(days) == periods_over_span(days.to_numpy())


def test_a_market_takes_its_step_from_the_bars():
    times = sessions(pd.bdate_range("2021-05-03", periods=3))
    env = sekai.make("Trading-v0", prices=pd.Series(5.0, times), lookback=2, episode_length=5)
    assert env.unwrapped.dt == pytest.approx(1 / (16 * WEEKDAYS))


DAYS = pd.date_range("2021-05-05", periods=20, name="date")
MIXED = pd.DataFrame({"TOKEN": 3.5, "BANK": np.where(DAYS.day_of_week < 5, 40.0, np.nan)}, DAYS)
SHORT = {"lookback": 1, "episode_length": 3}


@pytest.mark.parametrize(
    "way_in",
    [
        lambda: MarketData(MIXED),
        lambda: MarketData(MIXED.to_numpy(), timestamps=DAYS.to_numpy(), assets=list(MIXED)),
        lambda: MarketData(MIXED.reset_index(drop=True)),
        lambda: MarketData(MIXED.fillna(1)).with_fields(close=MIXED),
        lambda: MarketData.from_pandas(MIXED),
        lambda: MarketData.from_long(MIXED.melt(None, None, "symbol", "close", ignore_index=False).dropna()),
        lambda: sekai.make("Market-v0", data=MIXED, **SHORT),
        lambda: sekai.make_vec("Market-v0", 2, data=MIXED, **SHORT),
        lambda: sekai.make_tensor("Market-v0", 2, data=MarketData(MIXED), **SHORT),
        lambda: sekai.make("Market-v0", data=read_prices(io.StringIO(MIXED.to_csv())), **SHORT),
    ],
)
def test_weekends_get_one_warning_at_the_users_line(way_in):
    with pytest.warns(UserWarning, match=r"gap in the prices of 'BANK' \(6 missing.*forward_fill") as caught:
        way_in()
    assert [warning.filename for warning in caught if "gap" in str(warning.message)] == [__file__]


def test_parts_and_copies_do_not_warn_again():
    with pytest.warns(UserWarning, match="gap"):
        data = MarketData(MIXED)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        parts = [data[1:], data.select("BANK"), *data.split(0.5), *next(data.walk_forward(8, 8))]
        parts += [data.with_fields(size=MIXED), data.with_exogenous(rate=np.ones(20))]
        parts += [copy.copy(data), pickle.loads(pickle.dumps(data))]
    assert not caught and not any(part.mask.all() for part in parts)
    with pytest.warns(UserWarning, match="gap"):
        MarketData(MIXED)


def test_a_holiday_is_told_from_a_time_off_the_exchange():
    def without(rows):
        prices = pd.Series(7.0, pd.bdate_range("2021-01-04", periods=60), name="FUND")
        prices.iloc[rows] = np.nan
        return prices

    for rows in (slice(10, 11), slice(10, 16)):
        with pytest.warns(UserWarning, match="'FUND'.*first at 2021-01-18"):
            MarketData(without(rows))
    for rows in (slice(0, 2), slice(58, 60), slice(10, 40)):
        assert not MarketData(without(rows)).mask.all()
