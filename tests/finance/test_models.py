"""Sample moments against theory, through `simulate` and stepped in float32 on keyed noise."""

import math

import numpy as np
import pytest
import torch

from sekai._tensors.random import KeyedNoise, derive
from sekai._tensors.trees import tree_map
from sekai.finance import (
    GARCH,
    GBM,
    BlockBootstrap,
    CointegratedPair,
    Heston,
    ListingProcess,
    MeanReverting,
    MertonJumpDiffusion,
    RegimeSwitching,
    Simulation,
    default_market,
)


def simulated(model, n_steps, n_paths):
    return model.simulate(np.random.default_rng(0), n_steps, n_paths=n_paths)


def stepped(model, n_steps, n_paths):
    moved = model.to(torch.device("cpu"), torch.float32)
    keys = derive(torch.tensor(7), torch.arange(n_paths))
    memory = moved.start(KeyedNoise(model.start_draws)(keys, None, torch.float32))
    noise, climb = KeyedNoise(model.step_draws), torch.zeros(n_paths, model.n_assets)
    rows = [moved._row(memory, climb)]
    for step in range(n_steps):
        memory, moves = moved._advance(memory, climb, noise(keys, torch.tensor(step), torch.float32))
        assert moves.dtype == torch.float32
        climb = climb + moves
        rows.append(moved._row(memory, moves))
    moves, listed, state = tree_map(lambda *leaves: torch.stack(leaves, 1).numpy(), *rows)
    prices = model.initial_prices.numpy() * np.exp(moves.cumsum(1, dtype=np.float64))
    if listed is None:
        return Simulation(prices, None, state)
    return Simulation(np.where(listed > 0, prices, np.nan), listed > 0, state)


@pytest.fixture(params=[simulated, stepped])
def run(request):
    return request.param


def log_returns(paths):
    return np.diff(np.log(paths.prices), axis=1)


def assert_mean(samples, expected):
    """Within four standard errors, for samples that are independent along axis 0."""
    samples = np.asarray(samples, dtype=np.float64)
    error = samples.std(0) / math.sqrt(len(samples))
    assert (np.abs(samples.mean(0) - expected) <= 4 * error + 1e-12).all(), (samples.mean(0), expected)


def correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


@pytest.mark.parametrize(("xi", "dt"), [(0.3, 1 / 252), (0.3, 1 / 4), (1.0, 1 / 52)])
def test_heston_variance_has_the_square_root_process_moments(run, xi, dt):
    paths = run(Heston(0.1, 2.0, 0.04, xi, v0=0.09, dt=dt), 20, 20_000)
    variance, kept = paths.state["variance"][..., 0], math.exp(-2.0 * 20 * dt)
    mean = 0.04 + 0.05 * kept
    assert variance.min() >= 0
    np.testing.assert_allclose(variance[:, 0], 0.09, rtol=1e-6)
    assert_mean(variance[:, -1], mean)
    spread = xi**2 / 2.0 * (0.09 * (kept - kept**2) + 0.04 / 2 * (1 - kept) ** 2)
    assert_mean((variance[:, -1] - mean) ** 2, spread)
    assert_mean(paths.prices[:, -1], 100 * math.exp(0.1 * 20 * dt))


def test_heston_correlates_prices_with_variances_and_each_other(run):
    paths = run(Heston(rho=[-0.7, 0.4], corr=0.5), 5, 5000)
    returns, changes = log_returns(paths), np.diff(paths.state["variance"], axis=1)
    assert correlation(returns[..., 0], changes[..., 0]) == pytest.approx(-0.7, abs=0.02)
    assert correlation(returns[..., 1], changes[..., 1]) == pytest.approx(0.4, abs=0.02)
    assert correlation(returns[..., 0], returns[..., 1]) == pytest.approx(0.5, abs=0.02)
    assert_mean((returns**2).mean(1) * 252, 0.04)


def test_heston_stays_finite_at_its_edges(run):
    model = Heston(
        0.0, [0, 2, 2, 0], [0.04, 0, 0.04, 0], [5, 5, 0, 0], [-1, 1, 0, 0], v0=[0.04, 0.04, 0.04, 0]
    )
    paths = run(model, 100, 100)
    assert np.isfinite(paths.prices).all()
    assert paths.state["variance"].min() >= 0
    np.testing.assert_allclose(paths.state["variance"][..., 2], 0.04, rtol=1e-4)
    np.testing.assert_allclose(paths.prices[..., 3], 100)


def test_garch_follows_its_recursion_from_the_long_run_variance(run):
    paths = run(GARCH(2e-6, 0.1, 0.85, mu=0.5), 30, 10_000)
    variance, returns = paths.state["variance"], log_returns(paths)
    np.testing.assert_allclose(variance[:, 0], 4e-5, rtol=1e-6)
    shocks = returns - 0.5 / 252 + variance[:, :-1] / 2
    np.testing.assert_allclose(variance[:, 1:], 2e-6 + 0.1 * shocks**2 + 0.85 * variance[:, :-1], rtol=1e-4)
    assert_mean((shocks**2).mean(1), 4e-5)
    assert_mean(paths.prices[:, -1], 100 * math.exp(0.5 * 30 / 252))


def test_merton_drift_is_compensated(run):
    paths = run(MertonJumpDiffusion(0.1, 0.2, 6.0, -0.1, 0.15, dt=0.25), 4, 40_000)
    assert_mean(paths.prices[:, -1], 100 * math.exp(0.1))
    total = log_returns(paths).sum(1)
    assert_mean((total - total.mean()) ** 2, 0.2**2 + 6 * (0.1**2 + 0.15**2))


@pytest.mark.parametrize("means", [0.0, 0.01, [0.0, 2.0], 40.0, [0.5, 3000.0], 1e6])
def test_merton_counts_are_poisson(run, means):
    model = MertonJumpDiffusion(0.0, 0.0, means, 1e-6, 0.0, dt=1.0, n_assets=2)
    paths, means = run(model, 1, 40_000), np.array(means)
    counts = paths.state["jumps"][:, 1].astype(float)
    assert not paths.state["jumps"][:, 0].any()
    assert_mean(counts, means)
    assert_mean((counts - means) ** 2, means)
    assert_mean(counts == 0, np.exp(-means))
    np.testing.assert_allclose(log_returns(paths)[:, 0], 1e-6 * counts - means * math.expm1(1e-6), atol=2e-7)


def test_mean_reversion_is_exact_without_noise(run):
    prices = run(MeanReverting([3.0, 0.0], 50.0, 0.0, s0=80.0, dt=0.1), 10, 1).prices[0]
    expected = 50 * (80 / 50) ** np.exp(-np.outer(0.1 * np.arange(11), [3.0, 0.0]))
    np.testing.assert_allclose(prices, expected, rtol=1e-5)


def test_mean_reversion_has_the_exact_covariance_at_a_coarse_step(run):
    theta = np.array([1.0, 12.0])
    gaps = np.log(run(MeanReverting(theta, sigma=0.3, corr=0.8, dt=0.5), 2, 20_000).prices[:, -1] / 100)
    rates = np.add.outer(theta, theta)
    expected = 0.09 * np.array([[1, 0.8], [0.8, 1]]) * (1 - np.exp(-rates)) / rates
    assert_mean(gaps[:, :, None] * gaps[:, None], expected)


def test_a_cointegrated_pair_strays_by_its_spread(run):
    paths = run(CointegratedPair(0.1, 0.3, 4.0, 0.2, s0=(50.0, 200.0), dt=0.25), 8, 20_000)
    spread = paths.state["spread"]
    np.testing.assert_allclose(np.log(paths.prices[..., 1] / paths.prices[..., 0] / 4), spread, atol=1e-5)
    assert_mean(spread[:, -1] ** 2, 0.2**2 / 8)
    assert_mean(spread[:, -1] * spread[:, -2], 0.2**2 / 8 * math.exp(-1))
    assert_mean(paths.prices[:, -1, 0], 50 * math.exp(0.2))


def test_a_regime_moves_the_prices_from_its_row_to_the_next(run):
    transition = np.array([[0.8, 0.2, 0.0], [0.1, 0.6, 0.3], [0.5, 0.0, 0.5]])
    regimes = [GBM(mu, 0.0, s0=s0, dt=1.0) for mu, s0 in [(0.1, 10.0), (-0.2, 20.0), (0.3, 30.0)]]
    paths = run(RegimeSwitching(regimes, transition), 6, 10_000)
    regime = paths.state["regime"]
    assert regime.dtype == np.int64
    np.testing.assert_allclose(paths.prices[:, 0], 10)
    np.testing.assert_allclose(log_returns(paths)[..., 0], np.array([0.1, -0.2, 0.3])[regime[:, :-1]], 1e-6)
    assert_mean(np.eye(3)[regime[:, [0, -1]]], np.array([10, 5, 3]) / 18)
    for index, row in enumerate(transition):
        assert_mean(np.eye(3)[regime[:, 1:][regime[:, :-1] == index]], row)


@pytest.mark.parametrize(
    ("transition", "initial", "shares"),
    [
        ([[1]], None, [1]),
        ([[1, 0], [0, 1]], None, [0.5, 0.5]),
        ([[0, 1], [1, 0]], None, [0.5, 0.5]),
        ([[1 - 1e-9, 1e-9], [0, 1]], None, [0, 1]),
        ([[0.5, 0.5], [0.5, 0.5]], 1, [0, 1]),
        ([[0.5, 0.5], [0.5, 0.5]], [0.9, 0.1], [0.9, 0.1]),
    ],
)
def test_the_first_regime(run, transition, initial, shares):
    model = RegimeSwitching([GBM()] * len(shares), transition, initial=initial)
    assert_mean(np.eye(len(shares))[run(model, 1, 4000).state["regime"][:, 0]], shares)


def test_listings_come_and_go_at_their_rates(run):
    first, joining, leaving = np.array([[0.3, 0.6, 1.0], [1.0, 4.0, 2.0], [2.0, 0.5, 0.0]])
    model = ListingProcess(
        GBM(n_assets=3, dt=0.25),
        initial_listed=first,
        listing_rate=joining,
        delisting_rate=leaving,
        min_listed=0,
    )
    paths = run(model, 1, 20_000)
    before, after = paths.mask[:, 0], paths.mask[:, 1]
    np.testing.assert_array_equal(np.isnan(paths.prices), ~paths.mask)
    assert_mean(before, first)
    assert_mean(~before & after, (1 - first) * (1 - np.exp(-joining / 4)))
    assert_mean(before & ~after, first * (1 - np.exp(-leaving / 4)))


@pytest.mark.parametrize("least", [1, 2, 4, 6, 8])
@pytest.mark.parametrize("initial_listed", [0.0, 1.0])
def test_min_listed_holds_and_favours_no_column(run, least, initial_listed):
    model = ListingProcess(
        GBM(n_assets=8, dt=1.0),
        initial_listed=initial_listed,
        listing_rate=0,
        delisting_rate=3,
        min_listed=least,
    )
    mask = run(model, 6, 3000).mask
    assert mask.sum(2).min() == least
    assert (mask[:, -1].sum(1) == least).all()
    assert (mask[:, 1:] <= mask[:, :-1]).all()
    assert_mean(mask[:, -1], least / 8)


def test_the_default_market(run):
    paths = run(default_market(dt=1 / 52), 20, 4000)
    regime, returns, mask = paths.state["regime"], log_returns(paths) * math.sqrt(52), paths.mask
    assert mask.sum(2).min() >= 2
    assert_mean(regime.mean(1), 0.2)
    assert (~mask[:, 1:][mask[:, :-1]]).mean() * 52 == pytest.approx(0.3, rel=0.06)
    assert mask[:, 1:][~mask[:, :-1]].mean() * 52 == pytest.approx(1.0, rel=0.06)
    for index, (mu, sigma, corr, years) in enumerate([(0.08, 0.15, 0.2, 2.0), (-0.2, 0.4, 0.7, 0.5)]):
        now = regime[:, :-1] == index
        assert (regime[:, 1:][now] != index).mean() * 52 == pytest.approx(1 / years, rel=0.15)
        pair = returns[now][:, [0, 7]]
        pair = pair[np.isfinite(pair).all(1)] - (mu - sigma**2 / 2) / math.sqrt(52)
        assert_mean(pair, 0.0)
        assert_mean(pair[:, :, None] * pair[:, None], sigma**2 * np.array([[1, corr], [corr, 1]]))


def test_a_bootstrap_replays_circular_blocks_of_whole_rows(run):
    history = np.arange(7)[:, None] * [0.01, -0.02]
    returns = log_returns(run(BlockBootstrap(history, block_size=3), 9, 5000))
    rows = np.rint(returns[..., 0] * 100).astype(int)
    np.testing.assert_allclose(returns, history[rows], atol=1e-7)
    blocks = rows.reshape(-1, 3, 3)
    assert (np.diff(blocks) % 7 == 1).all()
    assert_mean(np.eye(7)[blocks[..., 0].ravel()], 1 / 7)
    assert_mean(blocks[:, 0, 0] == blocks[:, 1, 0], 1 / 7)
