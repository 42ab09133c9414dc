"""The helpers that make up prices."""

import numpy as np
import pytest
from numpy.random import default_rng
from pytest import approx

from sekai.envs.finance import random_correlation, sample_window, simulate_gbm


def test_one_gbm_path_is_the_exact_log_normal_recursion():
    moves = (0.1 - 0.3**2 / 2) * 0.25 + 0.3 * 0.5 * default_rng(1).standard_normal(50)
    prices = simulate_gbm(default_rng(1), 50, s0=20, mu=0.1, sigma=0.3, dt=0.25)
    assert prices == approx(20 * np.exp([0, *moves.cumsum()]), rel=1e-12)


@pytest.mark.parametrize("n", [2, 20])
def test_correlated_paths_use_the_cholesky_factor(n):
    corr, sigma, s0 = random_correlation(default_rng(0), n), np.linspace(0.1, 0.4, n), np.arange(1.0, n + 1)
    prices = simulate_gbm(default_rng(1), 30, s0=s0, sigma=sigma, corr=corr, dt=1.0)
    shocks = default_rng(1).standard_normal((30, n)) @ np.linalg.cholesky(corr).T
    assert prices[0].tolist() == s0.tolist()
    assert np.diff(np.log(prices), axis=0) == approx(sigma * shocks - sigma**2 / 2, abs=1e-12)


def test_perfectly_correlated_assets_move_together():
    prices = simulate_gbm(default_rng(0), 30, corr=np.ones((2, 2)))
    assert prices[:, 0] == approx(prices[:, 1])


@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        ({"n_steps": -1}, "n_steps"),
        ({"n_steps": 10**12}, "n_steps"),
        ({"s0": 0}, "s0"),
        ({"sigma": -0.1}, "sigma"),
        ({"dt": 0}, "dt"),
        ({"mu": [0.1, 0.2], "sigma": [0.1, 0.2, 0.3]}, "number of assets"),
        ({"corr": [[1, 0.5], [0.1, 1]]}, "symmetric"),
        ({"corr": -0.9 + 1.9 * np.eye(3)}, "semi-definite"),
    ],
)
def test_bad_gbm_parameters(kwargs, words):
    with pytest.raises(ValueError, match=words):
        simulate_gbm(default_rng(0), **{"n_steps": 5} | kwargs)


@pytest.mark.parametrize("n", [1, 2, 30])
@pytest.mark.parametrize("strength", [0.0, 0.5, 1.0])
def test_random_correlations_are_valid(n, strength):
    corr = random_correlation(default_rng(n), n, strength)
    assert corr == approx(corr.T)
    assert corr.diagonal().tolist() == [1] * n
    assert np.abs(corr - np.eye(n)).max() <= strength + 1e-12
    assert np.linalg.eigvalsh(corr).min() > -1e-12


def test_sample_window_reaches_every_window_and_copies_it():
    prices, rng = np.arange(6.0), default_rng(0)
    assert {tuple(sample_window(rng, prices, 4)) for _ in range(50)} == {
        (0, 1, 2, 3),
        (1, 2, 3, 4),
        (2, 3, 4, 5),
    }
    assert not np.shares_memory(sample_window(rng, prices, 6), prices)
    for length in (0, 7):
        with pytest.raises(ValueError, match="length"):
            sample_window(rng, prices, length)


def test_a_seed_is_refused_where_a_generator_belongs():
    for helper, *rest in ((simulate_gbm, 3), (random_correlation, 3), (sample_window, [1, 2], 1)):
        with pytest.raises(ValueError, match="rng must be a generator"):
            helper(0, *rest)
