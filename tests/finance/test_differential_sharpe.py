"""The limit and the warm-up of `DifferentialSharpe`."""

import numpy as np
import pytest
import torch

import sekai
from sekai.finance import DifferentialSharpe


@pytest.mark.parametrize("make", [sekai.make, sekai.make_vec, sekai.make_tensor])
def test_a_warmup_silences_the_first_steps_of_every_episode_and_nothing_else(make):
    def rewards(**options):
        env = make("Trading-v0", reward=DifferentialSharpe(**options), episode_length=6, lookback=1)
        env.reset(seed=0)
        paid = []
        for step in range(12):
            if make is sekai.make and step == 6:
                env.reset()
            result = env.step(2 if make is sekai.make else [2])
            paid.append(np.asarray(result["reward"] if make is sekai.make_tensor else result[1]).item())
        return np.reshape(paid, (2, 6))

    plain = rewards()
    assert plain[:, 1:].all()
    np.testing.assert_allclose(rewards(warmup=3), plain * (np.arange(6) >= 3))


def test_a_snapshot_keeps_the_place_in_the_warmup():
    env, resumed = (sekai.make_tensor("Trading-v0", 2, reward=DifferentialSharpe(warmup=3)) for _ in range(2))
    env.reset(0), env.step([2, 2]), env.step([2, 2])
    resumed.load_state_dict(env.state_dict())
    assert [bool(resumed.step([2, 2])["reward"].any()) for _ in range(2)] == [False, True]


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize(("warmup", "waits", "limit"), [(0, 1, 100), (20, 1, 0), (20, 20, 100)])
def test_going_all_in_after_a_tiny_return_is_a_fair_bet(warmup, waits, limit, sign):
    reward = DifferentialSharpe(warmup=warmup)
    env = sekai.make_tensor("Trading-v0", 1000, reward=reward, positions=(0, 0.001, 1), lookback=1)
    env.reset(0)
    for _ in range(waits):
        equity = env.step(torch.full((1000,), 1))["info", "equity"]
    after = env.step(2 * (sign * (equity - 1) > 0))
    paid, has_lost = after["reward"], after["info", "equity"] < equity
    assert (paid.min(), paid.max()) == (-limit, limit)
    assert paid[has_lost].max() < 100
    assert abs(paid.mean()) < 10  # with the formula's own sign, it is over 30


@pytest.mark.parametrize("warmup", [-1, 2.5, "3"])
def test_a_bad_warmup_is_named(warmup):
    with pytest.raises(ValueError, match="warmup"):
        DifferentialSharpe(warmup=warmup)
