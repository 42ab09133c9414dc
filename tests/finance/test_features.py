import datetime
import statistics
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from sekai.errors import LookAheadError
from sekai.finance import features as f

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
NAN = np.nan

FEATURES = {
    "lag": partial(f.lag, periods=2),
    "forward_fill": partial(f.forward_fill, limit=2),
    "simple_returns": f.simple_returns,
    "log_returns": f.log_returns,
    "momentum": partial(f.momentum, window=3),
    "rolling_mean": partial(f.rolling_mean, window=5, min_periods=2),
    "rolling_std": partial(f.rolling_std, window=5, min_periods=1),
    "rolling_zscore": partial(f.rolling_zscore, window=5, min_periods=2),
    "realized_volatility": partial(f.realized_volatility, window=3),
    "ewm_mean": partial(f.ewm_mean, halflife=2.5),
    "ewm_std": partial(f.ewm_std, halflife=2.5),
    "cross_sectional_rank": f.cross_sectional_rank,
    "cross_sectional_zscore": f.cross_sectional_zscore,
    "asof_join": lambda x: f.asof_join(np.arange(len(x)), np.arange(len(x)), x, lag=1),
}


def panel(seed, rows=40, columns=4, gaps=0.2):
    rng = np.random.default_rng(seed)
    prices = 100 * np.exp(rng.normal(0, 0.02, (rows, columns)).cumsum(axis=0))
    return np.where(rng.random(prices.shape) < gaps, NAN, prices)


def test_every_feature_is_listed():
    assert {*FEATURES, "check_causal"} == set(f.__all__)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 999), st.integers(1, 39), st.integers(1, 20), st.sampled_from([0, 0.2, 0.9]))
def test_later_rows_change_nothing(seed, kept, columns, gaps):
    x = panel(seed, columns=columns, gaps=gaps)
    other = np.vstack([x[:kept], 1e9 * panel(seed + 1, columns=columns)[kept:]])
    for name, feature in FEATURES.items():
        past = feature(x)[:kept]
        assert_array_equal(feature(other)[:kept], past, err_msg=name)
        assert_array_equal(feature(x[:kept]), past, err_msg=name)


@pytest.mark.parametrize("feature", FEATURES.values(), ids=FEATURES)
def test_every_kind_of_input(feature):
    x = panel(0)
    for table in (x.tolist(), pd.DataFrame(x), np.asfortranarray(x)):
        assert_array_equal(feature(table), feature(x), strict=True)
    for series in (x[:, 0], list(x[:, 0]), pd.Series(x[:, 0])):
        assert_array_equal(feature(series), feature(x[:, :1])[:, 0], strict=True)
    assert feature(x).flags.writeable
    assert np.isnan(feature(np.full((3, 2), NAN))).all()
    assert feature([]).shape == (0,)
    assert f.check_causal(feature, x, n_checks=1) is None
    with pytest.raises(ValueError, match="finite or NaN.*row 1"):
        feature([1, np.inf])


def test_shifts():
    prices = [1, 2, NAN, NAN, 8, 4]
    assert_array_equal(f.lag(prices, 2), [NAN, NAN, 1, 2, NAN, NAN])
    assert_array_equal(f.lag(prices, 0), prices)
    assert np.isnan(f.lag(prices, 7)).all()
    assert_array_equal(f.simple_returns(prices), [NAN, 1, NAN, NAN, NAN, -0.5])
    assert_allclose(f.log_returns(prices), np.log([NAN, 2, NAN, NAN, NAN, 0.5]))
    assert_allclose(f.momentum(prices, 4), np.log([NAN, NAN, NAN, NAN, 8, 2]))
    assert_array_equal(f.forward_fill([NAN, *prices]), [NAN, 1, 2, 2, 2, 8, 4])
    assert_array_equal(f.forward_fill(prices, limit=1), [1, 2, 2, NAN, 8, 4])
    assert_array_equal(f.forward_fill(prices, limit=0), prices)


@pytest.mark.parametrize("min_periods", [None, 2])
def test_rolling_against_a_loop(min_periods):
    x = panel(1)[:, 0]
    mean, std, population = np.full((3, len(x)), NAN)
    for t in range(len(x)):
        seen = [value for value in x[max(t - 3, 0) : t + 1] if not np.isnan(value)]
        if len(seen) >= (min_periods or 4):
            mean[t], std[t] = statistics.mean(seen), statistics.stdev(seen)
            population[t] = statistics.pstdev(seen)
    assert_allclose(f.rolling_mean(x, 4, min_periods=min_periods), mean)
    assert_allclose(f.rolling_std(x, 4, min_periods=min_periods), std)
    assert_allclose(f.rolling_std(x, 4, min_periods=min_periods, ddof=0), population)
    assert_allclose(f.rolling_zscore(x, 4, min_periods=min_periods), (x - mean) / std)
    if min_periods is None:
        assert_allclose(f.realized_volatility(x, 4, periods_per_year=9), 3 * std)


def test_constant_values_have_no_zscore():
    x = [1e6, -3.3, 0.1, 0.1, 0.1, 0.1]
    assert f.rolling_std(x, 3)[4:].tolist() == [0, 0]
    assert np.isnan(f.rolling_zscore(x, 3)[4:]).all()
    assert np.isnan(f.cross_sectional_zscore([[0.1, 0.1, 0.1]])).all()


@pytest.mark.parametrize("halflife", [1, 2.5])
def test_ewm_against_a_loop(halflife):
    x = np.append(NAN, panel(2)[:, 0])
    a, m, v = 1 - 0.5 ** (1 / halflife), 0, 0
    mean, std = np.full((2, len(x)), NAN)
    for seen, t in enumerate(np.flatnonzero(~np.isnan(x))):
        m, v = (m + a * (x[t] - m), (1 - a) * (v + a * (x[t] - m) ** 2)) if seen else (x[t], 0)
        mean[t], std[t] = m, v**0.5 if seen else NAN
    assert_allclose(f.ewm_mean(x, halflife), mean)
    assert_allclose(f.ewm_std(x, halflife), std)
    assert_array_equal(f.ewm_mean([1, NAN, 1, 1], halflife, min_periods=3), [NAN, NAN, NAN, 1])


def test_cross_sections():
    x = [[3, 1, NAN, 2], [5, 5, 1, 9], [NAN, 7, NAN, NAN]]
    assert_array_equal(f.cross_sectional_rank(x), [[1, 0, NAN, 0.5], [0.5, 0.5, 0, 1], [NAN, 0.5, NAN, NAN]])
    a, b = 1.5**0.5, 2**0.5
    assert_allclose(f.cross_sectional_zscore(x), [[a, -a, NAN, 0], [0, 0, -b, b], [NAN] * 4])


def test_asof_join():
    days = np.arange("2020-01-01", "2020-01-07", dtype="M8[D]")
    events = ["2020-01-04T09:00", "2020-01-02", "2020-01-02"]
    assert_array_equal(f.asof_join(days, events, [3, 1, 2]), [NAN, 2, 2, 2, 3, 3])
    for lag in ("1D", np.timedelta64(1, "D"), datetime.timedelta(hours=16)):
        assert_array_equal(f.asof_join(pd.Index(days), events, [3, 1, 2], lag=lag), [NAN, NAN, 2, 2, 2, 3])
    assert_array_equal(f.asof_join([2, 0], [1], [[5, 6]], lag=0.5), [[5, 6], [NAN, NAN]])
    assert_array_equal(f.asof_join([2**60, 2**60 + 1], [2**60], [1], lag=1), [NAN, 1])
    assert np.isnan(f.asof_join(days, [], [])).all()


LEAKS = {
    "next row": lambda x: x.shift(-1),
    "a trace of the next row": lambda x: x + 1e-9 * x.shift(-1).fillna(0),
    "next direction": lambda x: x.shift(-1) > x,
    "next rank": lambda x: x.rank(axis=1).shift(-1),
    "full-sample mean": lambda x: x - x.mean(),
    "full-sample minimum": lambda x: x / x.min(),
    "centred window": lambda x: x.rolling(3, center=True, min_periods=1).mean(),
    "filled warm-up": lambda x: x.ffill().rolling(3).mean().fillna(x.shift(-2)),
    "backward fill": lambda x: x.bfill(),
    "next listing": lambda x: x.shift(-1).isna(),
}


@pytest.mark.parametrize("leak", LEAKS.values(), ids=LEAKS)
def test_look_ahead_is_caught(leak):
    x = pd.DataFrame(panel(3, rows=300, gaps=0) * [1, 10, 100, 1000])
    x.iloc[150, 1] = NAN
    for seed in range(5):
        with pytest.raises(LookAheadError, match="looks ahead: row"):
            f.check_causal(leak, x, rng=np.random.default_rng(seed))


def test_check_causal_tolerates_what_it_is_told_to():
    x = panel(4, gaps=0)
    original = x.copy()
    assert f.check_causal(LEAKS["a trace of the next row"], pd.Series(x[:, 0]), atol=1e-6) is None
    assert f.check_causal(lambda x: np.log(x, out=x), x) is None
    assert_array_equal(x, original)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: f.lag([1, 2], -1), "periods"),
        (lambda: f.momentum([1, 2], 0), "window"),
        (lambda: f.log_returns([1, 0]), "positive.*row 1"),
        (lambda: f.rolling_mean([1, 2], 1.5), "window"),
        (lambda: f.rolling_std([1, 2], 2, min_periods=3), "min_periods"),
        (lambda: f.ewm_mean([1, 2], 0), "halflife"),
        (lambda: f.forward_fill([1, 2], limit=-1), "limit"),
        (lambda: f.asof_join([1], [1], [1], lag=-1), "lag"),
        (lambda: f.asof_join([1], [1], [1, 2]), "2 rows for 1"),
        (lambda: f.asof_join([1], ["2020-01-01"], [1]), "both be dates"),
        (lambda: f.asof_join(["2020-01-01"], ["2020-01-01"], [1], lag=2), "duration"),
        (lambda: f.asof_join(["2020-01-01"], ["2020-01-01"], [1], lag="-1D"), "duration"),
        (lambda: f.check_causal(np.diff, [1, 2, 3]), "one row for each"),
        (lambda: f.check_causal(np.abs, [1]), "at least 2 rows"),
        (lambda: f.check_causal(np.abs, [1, 2], n_checks=0), "n_checks"),
        (lambda: f.check_causal(np.random.default_rng(0).normal, [1, 2]), "deterministic"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
