"""The intervals cover the true mean as often as they claim."""

import numpy as np
import pytest
import torch
from pytest import approx

import sekai
from sekai.envs.finance import simulate_gbm
from sekai.evaluation._intervals import overlapping_windows, student_quantile


def long(observation):
    return torch.full(observation.shape[:1], 2)


def covers(env, truth, **settings):
    row = sekai.evaluate(env, long, progress=False, **settings)["long"]
    return row["ci_low"] <= truth <= row["ci_high"]


@pytest.mark.parametrize(("freedom", "t"), [(1, 12.706), (2, 4.303), (10, 2.228), (1e6, 1.960)])
def test_students_quantile_matches_the_tables(freedom, t):
    assert student_quantile(0.95, freedom) == approx(t, abs=2e-3)


def test_the_evidence_of_windows_equals_its_matrix_form():
    starts = np.random.default_rng(0).integers(90, size=60)
    shared = (1 - np.abs(starts[:, None] - starts) / 25).clip(min=0)
    centred = (np.eye(60) - 1 / 60) @ shared
    assert overlapping_windows(starts, 25) == approx(
        (3600 / shared.sum(), centred.trace() ** 2 / (centred @ centred).trace())
    )
    assert overlapping_windows(np.arange(0, 250, 25), 25) == approx((10, 9))


def test_coverage_on_a_simulated_market():
    env = sekai.make_tensor("Trading-v0", 20, episode_length=4, lookback=1, transaction_cost=0, info=False)
    hits = [covers(env, 0.03 * 4 / 252, episodes=20, seed=seed) for seed in range(200)]
    assert 0.90 <= np.mean(hits) <= 0.99


@pytest.mark.slow
def test_coverage_on_overlapping_windows_of_fresh_ten_year_histories():
    """Monthly rows keep it quick; the overlap is that of one-year episodes."""
    hits = []
    for seed in range(200):
        prices = simulate_gbm(np.random.default_rng(seed), 120, mu=0.05, dt=1 / 12)
        env = sekai.make_tensor(
            "Trading-v0", 300, prices=prices, episode_length=12, lookback=1, transaction_cost=0, info=False
        )
        hits.append(covers(env, 0.03, episodes=300, seed=seed))
    assert 0.88 <= np.mean(hits) <= 0.99


def test_one_window_says_nothing_about_the_mean():
    env = sekai.make_tensor(
        "Trading-v0", 4, prices=np.arange(1.0, 9), episode_length=3, lookback=1, sampler=0
    )
    result = sekai.evaluate(env, long, episodes=4, progress=False)
    assert result.independent_episodes == 1 and result["long"]["ci_high"] == np.inf and "inf" in str(result)
