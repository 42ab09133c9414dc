"""`fit` recovers known parameters, and agrees with plain references."""

import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from sekai.finance import GARCH, GBM, ListingProcess, MeanReverting, RegimeSwitching
from tests.finance.fit_samples import (
    CORR,
    DATA,
    garch_returns,
    prices_of,
    spells,
    volatility,
    with_holes,
)

pytestmark = pytest.mark.filterwarnings("ignore:there is a gap in the prices", "error::RuntimeWarning")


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
