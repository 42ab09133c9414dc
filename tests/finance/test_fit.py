"""`fit` recovers known parameters, agrees with plain references, and refuses what it cannot fit."""

import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, stats

import sekai
from sekai.finance import GARCH, GBM, ListingProcess, MarketData, MeanReverting, RegimeSwitching
from sekai.finance._prices.fitting import _search

pytestmark = pytest.mark.filterwarnings("ignore:there is a gap in the prices", "error::RuntimeWarning")

KINDS = [GBM, GARCH, MeanReverting, RegimeSwitching]
every_kind = pytest.mark.parametrize("kind", KINDS)
CORR = np.array([[1, 0.6, -0.3], [0.6, 1, 0.1], [-0.3, 0.1, 1]])
# Prices that every kind can be fitted to.
DATA = MeanReverting(theta=20, sigma={"oil": 0.3, "gold": 0.1, "corn": 0.2}, corr=CORR).history(400, seed=0)


def prices_of(returns):
    return 100 * np.exp(np.cumsum(np.concatenate([np.zeros_like(returns[:1]), returns]), axis=0))


def with_holes(prices, share, seed=0):
    return np.where(np.random.default_rng(seed).random(prices.shape) < share, np.nan, prices)


def parts(model):
    return model.regimes if isinstance(model, RegimeSwitching) else (model,)


def volatility(model):
    """Annual, of each asset, in the calmest regime if there are several."""
    if isinstance(model, GARCH):
        return np.sqrt(model.omega / (1 - model.alpha - model.beta) / model.dt)
    return parts(model)[0].sigma


def garch_returns(n_rows, omega=4e-6, alpha=0.1, beta=0.86):
    returns, variance = np.random.default_rng(0).standard_normal(n_rows), omega / (1 - alpha - beta)
    for row in range(n_rows):
        returns[row] *= math.sqrt(variance)
        variance = omega + alpha * returns[row] ** 2 + beta * variance
    return returns


def spells(n_rows, transition):
    """(n_rows,) the regimes of a Markov chain."""
    regimes, totals = np.zeros(n_rows, int), np.cumsum(transition, axis=1)
    for row, uniform in enumerate(np.random.default_rng(1).random(n_rows - 1)):
        regimes[row + 1] = np.searchsorted(totals[regimes[row]], uniform)
    return regimes


# Known parameters from the models' own paths


def test_gbm_recovers_its_parameters():
    true = GBM([0.1, -0.05, 0.2], [0.2, 0.1, 0.6], corr=CORR, dt=1 / 52)
    fitted = GBM.fit(true.history(100_000, seed=0))
    assert (np.abs(fitted.mu - true.mu) < 3 * true.sigma / math.sqrt(100_000 / 52)).all()
    assert_allclose(fitted.sigma, true.sigma, rtol=0.01)
    assert_allclose(fitted.corr, CORR, atol=0.01)
    assert fitted.s0[1] == pytest.approx(1e-30, rel=1e-9, abs=0)  # the path ends below this limit of s0


@pytest.mark.slow
def test_garch_recovers_its_parameters():
    true = GARCH([4e-6, 2e-5, 1e-3], [0.08, 0.2, 0.1], [0.9, 0.6, 0.8], mu=[0.1, -0.1, 1.3], corr=CORR)
    fitted = GARCH.fit(true.history(60_000, seed=0))
    assert_allclose(fitted.omega, true.omega, rtol=0.15)
    assert_allclose(fitted.alpha, true.alpha, atol=0.012)
    assert_allclose(fitted.beta, true.beta, atol=0.025)
    assert (np.abs(fitted.mu - true.mu) < 3 * volatility(true) / math.sqrt(60_000 / 252)).all()
    assert_allclose(fitted.corr, CORR, atol=0.012)


@pytest.mark.slow
def test_mean_reverting_recovers_its_parameters_from_coarse_steps():
    """At these speeds the shocks of a whole step have a correlation of 0.85, and not 0.9."""
    true = MeanReverting([1.0, 18.0], [50.0, 120.0], [0.2, 0.5], corr=0.9, dt=1 / 12)
    fitted = MeanReverting.fit(true.history(50_000, seed=0))
    assert_allclose(fitted.theta, true.theta, rtol=0.07)
    assert_allclose(fitted.mean, true.mean, rtol=0.025)
    assert_allclose(fitted.sigma, true.sigma, rtol=0.04)
    assert fitted.corr[0, 1] == pytest.approx(0.9, abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize("delisting_rate", [0, 1])
def test_regimes_are_recovered_with_the_calmest_first(delisting_rate):
    stressed, calm = GBM(-0.3, [0.4, 0.5, 0.3], corr=0.7), GBM(0.15, [0.1, 0.2, 0.15], corr=CORR)
    true = RegimeSwitching([stressed, calm], [[0.95, 0.05], [0.02, 0.98]])
    listed = ListingProcess(true, initial_listed=1, listing_rate=2, delisting_rate=delisting_rate)
    fitted = RegimeSwitching.fit(listed.history(30_000, seed=0), n_regimes=2)
    assert_allclose(fitted.transition, [[0.98, 0.02], [0.05, 0.95]], atol=0.008)
    for ours, theirs, years in zip(fitted.regimes, (calm, stressed), (55, 22), strict=True):
        assert type(ours) is GBM
        assert_allclose(ours.sigma, theirs.sigma, rtol=0.03)
        assert (np.abs(ours.mu - theirs.mu) < 3 * theirs.sigma / math.sqrt(years)).all()
    assert_allclose(fitted.regimes[0].corr, CORR, atol=0.03)
    assert_allclose(fitted.regimes[1].corr[np.triu_indices(3, 1)], 0.7, atol=0.03)


def test_three_regimes_are_recovered():
    transition = np.array([[0.98, 0.02, 0], [0.02, 0.96, 0.02], [0.04, 0.01, 0.95]])
    deviations = np.array([0.004, 0.012, 0.04])
    returns = deviations[spells(15_000, transition)] * np.random.default_rng(0).standard_normal(15_000)
    fitted = RegimeSwitching.fit(prices_of(returns), 3)
    assert_allclose([each.sigma / math.sqrt(252) for each in fitted.regimes], deviations, rtol=0.04)
    assert_allclose(fitted.transition, transition, atol=0.015)


def test_regimes_that_differ_only_in_drift_are_found():
    means = np.array([0.005, -0.005])[spells(8000, [[0.98, 0.02], [0.02, 0.98]])]
    fitted = RegimeSwitching.fit(prices_of(np.random.default_rng(0).normal(means, 0.01)))
    assert_allclose(sorted(each.mu / 252 for each in fitted.regimes), [-0.005, 0.005], atol=7e-4)


def test_regimes_that_differ_only_in_correlation_are_found():
    rho = np.array([0.9, 0.0])[spells(8000, [[0.98, 0.02], [0.02, 0.98]])]
    first, own = np.random.default_rng(0).normal(0, 0.01, (2, 8000))
    fitted = RegimeSwitching.fit(prices_of(np.c_[first, rho * first + np.sqrt(1 - rho**2) * own]))
    assert_allclose(sorted(each.corr[0, 1] for each in fitted.regimes), [0, 0.9], atol=0.05)


# Plain references


def test_gbm_has_the_samples_moments():
    returns, fitted = pd.DataFrame(DATA.log_returns()), GBM.fit(DATA)
    assert_allclose(fitted.sigma, returns.std() * math.sqrt(252))
    assert_allclose(fitted.mu, 252 * (returns.mean() + returns.var() / 2))
    assert_allclose(fitted.corr, returns.corr())


def test_mean_reverting_is_the_regression_of_a_log_price_on_the_one_before():
    logs = np.log(DATA.prices[:, 0])
    line, fitted = stats.linregress(logs[:-1], logs[1:]), MeanReverting.fit(DATA.select("oil"))
    variance = np.var(logs[1:] - line.slope * logs[:-1], ddof=2)
    assert fitted.theta == pytest.approx(-252 * math.log(line.slope))
    assert fitted.mean == pytest.approx(math.exp(line.intercept / (1 - line.slope)))
    assert fitted.sigma**2 == pytest.approx(variance * 2 * fitted.theta / (1 - line.slope**2))


@pytest.mark.parametrize("share_missing", [0, 0.1])
def test_garch_is_at_the_peak_of_a_plain_likelihood(share_missing):
    prices = with_holes(prices_of(garch_returns(1000)), share_missing)
    returns = 100 * np.diff(np.log(prices))
    early = returns[np.isfinite(returns)][:75] - np.nanmean(returns)
    first_variance = np.average(early**2, weights=0.94 ** np.arange(75))

    def loss(point):
        mean, omega, alpha, beta = point.tolist()
        total, square, variance = 0.0, first_variance, first_variance
        for value in returns.tolist():
            variance = omega + alpha * square + beta * variance
            square = variance if math.isnan(value) else (value - mean) ** 2
            total += 0 if math.isnan(value) else math.log(variance) + square / variance
        return total

    best = optimize.minimize(
        loss, [0.01, 0.04, 0.1, 0.86], method="Nelder-Mead", bounds=[(-1, 1), *[(0, 1)] * 3]
    )
    fitted = GARCH.fit(prices)
    assert_allclose([fitted.omega * 1e4, fitted.alpha, fitted.beta], best.x[1:], rtol=0.005)


def test_regimes_are_at_the_peak_of_a_plain_likelihood_with_gaps():
    """A step of Baum-Welch, row by row, leaves the fit where it is, but for the fit's weak priors."""
    regimes = spells(1500, [[0.97, 0.03], [0.05, 0.95]])
    noise = np.random.default_rng(0).multivariate_normal(np.zeros(3), CORR, 1500)
    prices = with_holes(prices_of(np.array([0.01, 0.02])[regimes, None] * noise), 0.1)
    returns, fitted = np.diff(np.log(prices), axis=0), RegimeSwitching.fit(prices, dt=1)
    means = [each.mu - each.sigma**2 / 2 for each in fitted.regimes]
    covariances = [each.corr * np.outer(each.sigma, each.sigma) for each in fitted.regimes]

    densities, products = np.ones((1500, 2)), np.zeros((1500, 2, 3, 3))
    for row, regime in np.ndindex(1500, 2):
        seen, covariance = np.isfinite(returns[row]), covariances[regime]
        residual, block = (returns[row] - means[regime])[seen], covariance[np.ix_(seen, seen)]
        inverse = np.linalg.inv(block)
        densities[row, regime] = np.exp(-residual @ inverse @ residual / 2) / np.sqrt(np.linalg.det(block))
        slopes = covariance[:, seen] @ inverse
        filled = slopes @ residual
        products[row, regime] = np.outer(filled, filled) + covariance - slopes @ covariance[seen]
    forward, backward = densities.copy(), np.ones((1500, 2))
    for row in range(1, 1500):
        forward[row] *= forward[row - 1] @ fitted.transition / forward[row - 1].sum()
        backward[-row - 1] = fitted.transition @ (densities[-row] * backward[-row]) / backward[-row].sum()
    pairs = forward[:-1, :, None] * fitted.transition * (densities * backward)[1:, None]
    switches = (pairs / pairs.sum(axis=(1, 2), keepdims=True)).sum(axis=0)
    weights = forward * backward / (forward * backward).sum(axis=1, keepdims=True)

    assert_allclose(fitted.transition, switches / switches.sum(axis=1, keepdims=True), atol=5e-4)
    for regime, covariance in enumerate(covariances):
        assert_allclose(covariance, np.average(products[:, regime], 0, weights[:, regime]), rtol=0.005)


def test_one_regime_is_a_gbm():
    fitted, plain = RegimeSwitching.fit(DATA, 1), GBM.fit(DATA)
    assert fitted.transition.tolist() == [[1]]
    assert_allclose(fitted.regimes[0].sigma, plain.sigma, rtol=0.002)
    assert_allclose(fitted.regimes[0].corr, plain.corr, atol=1e-5)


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
