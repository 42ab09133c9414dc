"""`ParameterObservation`, where it joins a market's step and where it runs on its own."""

import numpy as np
import pytest
import torch

import sekai
from sekai import PerEnv, Uniform, finance

DRAWN = {"sigma": Uniform(1, 3), "fill_decay": Uniform(5, 6), "n_steps": 2}


def in_info(info):
    return [info["parameters"]["sigma"], info["parameters"]["fill_decay"]]


@pytest.mark.parametrize("joins", [True, False])
def test_a_single_env(joins):
    inner = sekai.make("MarketMaking-v0", **DRAWN)
    env = sekai.ParameterObservation(inner if joins else sekai.Wrapper(inner))
    for seed in (0, 1):
        for observation, *_, info in (env.reset(seed=seed), env.step([1.0, 1.0])):
            assert observation in env.observation_space
            np.testing.assert_allclose(observation[2:], in_info(info), rtol=1e-6)


@pytest.mark.parametrize("mode", ["native", "sync"])
def test_a_final_observation_shows_the_episode_that_ended(mode):
    env = sekai.VecParameterObservation(
        sekai.make_vec("MarketMaking-v0", 3, vectorization_mode=mode, **DRAWN)
    )
    first = env.reset(seed=0).observations[:, 2:]
    env.step(np.ones((3, 2)))
    step = env.step(np.ones((3, 2)))
    np.testing.assert_array_equal([info["final_observation"][2:] for info in step.infos], first)
    np.testing.assert_allclose(step.observations[:, 2:], [in_info(i["reset_info"]) for i in step.infos], 1e-6)
    assert (step.observations[:, 2:] != first).all()


def test_a_resting_sub_env_goes_on_showing_its_values():
    inner = sekai.make_vec("MarketMaking-v0", 2, vectorization_mode="sync", autoreset=False, **DRAWN)
    env = sekai.VecParameterObservation(inner)
    first = env.reset(seed=0).observations[:, 2:]
    for _ in range(4):
        np.testing.assert_array_equal(env.step(np.ones((2, 2))).observations[:, 2:], first)


def test_a_dict_gets_one_vector_in_the_order_of_names_even_without_info():
    model = finance.GBM(mu=PerEnv([1, 2]), sigma=PerEnv([[0.25, 0.5], [0.75, 1]]), s0=Uniform(1, 2))
    inner = sekai.make_tensor("Portfolio-v0", 2, model=model, info=False)
    env = sekai.tensor.ParameterObservation(inner, ["sigma", "mu"])
    assert env.observation_space["parameters"].shape == (3,)
    for step in (env.reset(seed=0), env.step(env.sample_action())):
        assert step["observation", "parameters"].tolist() == [[0.25, 0.5, 1], [0.75, 1, 2]]


def test_each_trader_sees_its_books_values():
    inner = sekai.make_tensor("LimitOrderBook-v0", 2, n_agents=3, warmup=PerEnv([1, 2]))
    shown = sekai.tensor.ParameterObservation(inner).reset(seed=0)["observation", "parameters"]
    assert shown.tolist() == [[[1]] * 3, [[2]] * 3]


def test_the_exact_book():
    env = sekai.ParameterObservation(sekai.make("LimitOrderBook-v0", warmup=PerEnv([2])))
    assert env.reset(seed=0).observation["parameters"].tolist() == [2]


def test_a_range_can_change_under_it_but_not_become_one_number():
    env = sekai.tensor.ParameterObservation(sekai.make_tensor("MarketMaking-v0", 2, **DRAWN))
    env.reset(seed=0)
    with pytest.raises(ValueError, match="ParameterObservation shows sigma"):
        env.set_attr("sigma", 2.0)
    env.set_attr("sigma", Uniform(9, 9))
    assert env.step(torch.ones(2, 2))["observation"][:, 2].tolist() == [9, 9]


def test_it_says_when_there_is_nothing_to_show():
    with pytest.raises(ValueError, match="needs a parameter that is a Uniform"):
        sekai.ParameterObservation(sekai.make("MarketMaking-v0"))
    with pytest.raises(ValueError, match="'s0' does not differ between envs; these do: .'sigma'"):
        sekai.ParameterObservation(sekai.make("MarketMaking-v0", **DRAWN), ["s0"])
