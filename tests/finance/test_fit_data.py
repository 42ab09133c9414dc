"""`fit` takes any history, copes with gaps and awkward prices, and refuses what it cannot fit."""

import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import sekai
from sekai.finance import GARCH, GBM, MarketData, MeanReverting, RegimeSwitching
from sekai.finance._prices.models.fitting import _search
from tests.finance.fit_samples import (
    DATA,
    every_kind,
    garch_returns,
    parts,
    prices_of,
    spells,
    volatility,
    with_holes,
)

pytestmark = pytest.mark.filterwarnings("ignore:there is a gap in the prices", "error::RuntimeWarning")


# The data that is taken, and the model that is made


@every_kind
def test_a_fitted_model_goes_on_from_the_last_prices_under_the_same_names(kind):
    prices = DATA.prices.copy()
    prices[300:, 1] = np.nan
    later = kind.fit(DATA.with_fields(close=prices)).history(2, seed=0)
    assert later.assets == ("oil", "gold", "corn")
    assert_allclose(later.prices[0], DATA.prices[[-1, 299, -1], [0, 1, 2]])


@every_kind
def test_one_asset_gets_plain_numbers_and_keeps_its_name(kind):
    fitted = kind.fit(DATA.select("gold"))
    assert np.ndim(volatility(fitted)) == 0 and parts(fitted)[0].corr is None
    assert fitted.history(2, seed=0).assets == ("gold",)


@every_kind
def test_a_market_runs_on_a_fitted_model_and_matches_costs_by_name(kind):
    costs = {"corn": 0.003, "oil": 0.001, "gold": 0.002}
    env = sekai.make_tensor("Portfolio-v0", 2, model=kind.fit(DATA), lookback=2, transaction_cost=costs)
    assert env.reset(seed=0)["observation"].isfinite().all()
    assert env.unwrapped.transaction_cost.tolist() == [0.001, 0.002, 0.003]


@pytest.mark.parametrize("convert", [np.array, list, torch.tensor, pd.Series, pd.DataFrame, MarketData])
def test_anything_that_makes_a_history_is_taken(convert):
    fitted = GBM.fit(convert(DATA.prices[:, 0]))
    assert fitted.dt == 1 / 252
    assert fitted.sigma == pytest.approx(np.std(DATA.log_returns()[1:, 0], ddof=1) * math.sqrt(252))


@every_kind
def test_dt_is_the_argument_or_else_that_of_the_dates(kind):
    weekly = pd.DataFrame(DATA.prices, pd.date_range("2010-01-01", periods=400, freq="7D"))
    daily = kind.fit(DATA.prices)
    for fitted, dt in ((kind.fit(weekly), 7 / 365.25), (kind.fit(weekly, dt=0.5), 0.5)):
        assert fitted.dt == pytest.approx(dt)
        assert_allclose(volatility(fitted), volatility(daily) / math.sqrt(252 * dt))


@every_kind
@pytest.mark.parametrize("scale", [1e-5, 20])
def test_the_size_of_the_returns_changes_only_the_volatility(kind, scale):
    returns = np.diff(np.log(DATA.prices[:, 0])) if kind is MeanReverting else garch_returns(1000)
    scaled, usual = kind.fit(prices_of(scale * returns)), kind.fit(prices_of(returns))
    assert_allclose(volatility(scaled), scale * volatility(usual), rtol=1e-4)


# Gaps and awkward prices


@every_kind
def test_a_move_across_a_gap_is_not_a_return(kind):
    prices = DATA.prices.copy()
    prices[200:210] = np.nan
    # MeanReverting reads the level of a price too, so only the lone price inside the gap may change there.
    jumped = prices.copy()
    jumped[205] = 1e4
    if kind is not MeanReverting:
        jumped[210:] *= 50
    assert_allclose(volatility(kind.fit(jumped)), volatility(kind.fit(prices)), rtol=1e-3)


def test_a_correlation_uses_the_rows_that_a_pair_shares():
    prices = with_holes(DATA.prices, 0.2)
    assert_allclose(GBM.fit(prices).corr, pd.DataFrame(np.log(prices)).diff().corr())


@every_kind
def test_pairs_that_contradict_each_other_still_give_a_valid_correlation(kind):
    """The first asset moves with the second, and the second with the third, but the first against it."""
    logs, prices = np.log(DATA.prices / 100), np.full((1200, 3), np.nan)
    for start, (first, second), sign in ((0, (0, 1), 1), (400, (1, 2), 1), (800, (0, 2), -1)):
        prices[start + 1 : start + 400, first] = np.exp(logs[1:, 0])
        prices[start + 1 : start + 400, second] = np.exp(sign * logs[1:, 0] + logs[1:, 2] / 3)
    assert np.linalg.eigvalsh(pd.DataFrame(np.log(prices)).diff().corr())[0] < -0.5
    for part in parts(kind.fit(prices)):
        assert np.linalg.eigvalsh(part.corr)[0] > -1e-12
        assert np.array_equal(part.corr, part.corr.T) and (part.corr.diagonal() == 1).all()


def test_a_pair_that_never_meets_gets_the_mean_correlation():
    prices = GBM(n_assets=3, corr=0.6).history(2000, seed=0).prices.copy()
    prices[1000:, 0] = prices[:1000, 1] = np.nan
    corr = GBM.fit(prices).corr
    assert corr[0, 1] == pytest.approx((corr[0, 2] + corr[1, 2]) / 2)


@every_kind
def test_an_asset_may_be_the_copy_of_another(kind):
    prices = DATA.prices[:, 0] if kind is MeanReverting else prices_of(garch_returns(1000))
    twice = kind.fit(np.c_[prices, 2 * prices])
    assert_allclose(volatility(twice), volatility(kind.fit(prices)), rtol=1e-3)
    assert_allclose(parts(twice)[0].corr, 1, atol=1e-5)


def test_a_price_that_often_stands_still_gets_no_regime_for_that():
    deviations = np.array([3e-4, 1e-3])[spells(10_000, [[0.99, 0.01], [0.02, 0.98]])]
    prices = (prices_of(np.random.default_rng(0).normal(0, deviations)) / 5).round(2)
    assert np.mean(np.diff(prices) == 0) > 0.35
    fitted = RegimeSwitching.fit(prices, dt=1)
    assert_allclose(fitted.transition.diagonal(), [0.99, 0.98], atol=0.006)
    rounding = (0.01 / prices.mean()) ** 2 / 6
    wanted = np.sqrt(np.square([3e-4, 1e-3]) + rounding)
    assert_allclose([each.sigma for each in fitted.regimes], wanted, rtol=0.05)


def test_a_variance_that_never_settles_gives_a_garch_near_the_datas():
    returns = np.random.default_rng(0).normal(0, np.geomspace(0.001, 0.05, 2000))
    fitted = GARCH.fit(prices_of(returns), dt=1)
    assert fitted.alpha + fitted.beta > 0.999
    assert volatility(fitted) == pytest.approx(2 * returns.std())


def test_a_trend_has_no_mean_to_revert_to():
    trend = np.exp(np.linspace(0, 2, 400) ** 2) * DATA.prices[:, 1]
    frame = pd.DataFrame({"oil": DATA.prices[:, 0], "rocket": trend})
    with pytest.raises(ValueError, match="'rocket': the price trends"):
        MeanReverting.fit(frame["rocket"])
    with pytest.warns(UserWarning, match="theta is 0 for 'rocket'"):
        fitted = MeanReverting.fit(frame)
    assert_allclose(fitted.theta, [MeanReverting.fit(frame["oil"]).theta, 0])
    assert fitted.sigma[1] == pytest.approx(GBM.fit(trend).sigma, rel=0.01)


# Errors


@every_kind
@pytest.mark.parametrize(
    ("gold", "cause"),
    [
        (np.full(400, 7.0), "the price is constant"),
        (1.001 ** np.arange(400), "the price grows at a constant rate"),
        (np.r_[np.full(394, np.nan), DATA.prices[:6, 1]], "too little data.* got 5"),
        (np.where(np.arange(400) % 2, np.nan, DATA.prices[:, 1]), "too little data.* got 0"),
        (np.full(400, np.nan), "too little data.* got 0"),
    ],
)
def test_an_asset_that_cannot_be_fitted_is_named_with_the_cause(kind, gold, cause):
    with pytest.raises(ValueError, match=f"cannot fit {kind.__name__} to 'gold': {cause}"):
        kind.fit(pd.DataFrame({"oil": DATA.prices[:, 0], "gold": gold}))


@pytest.mark.parametrize("kind", [GARCH, RegimeSwitching])
def test_a_search_that_does_not_converge_is_an_error(kind, monkeypatch):
    monkeypatch.setattr(_search, "MAX_ITERATIONS", 1)
    arguments = {"n_regimes": 4} if kind is RegimeSwitching else {}
    with pytest.raises(ValueError, match="'oil': the optimiser did not converge in 1 iterations"):
        kind.fit(pd.Series(prices_of(garch_returns(1000)), name="oil"), **arguments)


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda: GBM.fit(DATA, dt=0), "dt must be above 0"),
        (lambda: GARCH.fit([1.0, -1.0] * 50), "prices must be positive"),
        (lambda: MeanReverting.fit([1.0, 2.0, 1.1, 2.1] * 10), "reverts within one row"),
        (lambda: MeanReverting.fit([1.0] * 30 + [2.0]), "constant until its last move"),
        (lambda: MeanReverting.fit(np.exp(0.9 ** np.arange(40))), "reverts at a constant rate"),
        (lambda: RegimeSwitching.fit(DATA, 0), "n_regimes must be at least 1"),
        (lambda: RegimeSwitching.fit(DATA, 2.5), "n_regimes must be a whole number"),
        (lambda: RegimeSwitching.fit(DATA, 11), "n_regimes is 11, beyond the limit of 10"),
        (
            lambda: RegimeSwitching.fit(GBM(n_assets=30).history(100, 0)),
            "at least 120 rows of returns, got 99",
        ),
        (lambda: RegimeSwitching.fit(GBM(n_assets=201).history(100, 0)), "is 201, beyond the limit of 200"),
    ],
)
def test_bad_input_is_refused(fit, message):
    with pytest.raises(ValueError, match=message):
        fit()


@pytest.mark.slow
def test_scipys_optimiser_is_not_imported_before_a_fit():
    code = "import sys, sekai.finance as f; f.GBM().history(5); assert 'scipy.optimize' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_missing_dates_are_a_gap_and_no_part_of_the_calendar():
    moves = np.random.default_rng(0).normal(0, 0.2 / np.sqrt(261), 3000)
    prices = pd.Series(np.exp(moves.cumsum()), pd.bdate_range("2010", periods=3000))
    prices.iloc[1000:2000], prices.iloc[2000:] = np.nan, prices.iloc[2000:] * 5
    with pytest.warns(UserWarning, match="dates are missing from 2013-10-31"):
        model = GBM.fit(prices.dropna())
    np.testing.assert_allclose([model.sigma, 1 / model.dt], [0.2, 261], rtol=0.03)
