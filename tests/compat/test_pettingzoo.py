import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from pettingzoo.test import api_test, parallel_api_test, parallel_seed_test
from pettingzoo.utils.conversions import parallel_to_aec

import sekai
from sekai.compat import to_pettingzoo
from sekai.envs.finance import LimitOrderBookMarket

# PettingZoo advises against Dict observations, MultiDiscrete actions, infinite bounds and the like.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo.test.api_test")


class Turns(sekai.MultiAgentEnv):
    """Agent i acts every i + 1 ticks, and the last leaves early. Its dicts leave out all that they can."""

    possible_agents = ["p_0", "p_1", "p_2"]
    ends = {"p_0": 8, "p_1": 8, "p_2": 5}
    observation_spaces = dict.fromkeys(possible_agents, sekai.Box(0, 9, (2,)))
    action_spaces = dict.fromkeys(possible_agents, sekai.MultiDiscrete([2, 3]))
    closed = False

    def reset(self, *, seed=None, options=None):
        self._set_rng(seed)
        self.options, self.time, self.agents = options, 0, list(self.possible_agents)
        self.buffer = np.array([0, self.rng.random()])
        self.turn = list(self.agents)
        return sekai.MAResetResult(dict.fromkeys(self.turn, self.buffer), {})

    def step(self, actions):
        if sorted(actions) != self.turn:
            raise ValueError(f"expected actions for {self.turn}")
        self.time += 1
        self.buffer[:] = self.time, self.rng.random()
        ended = {agent: np.True_ for agent in self.agents if self.ends[agent] == self.time}
        self.agents = [agent for agent in self.agents if agent not in ended]
        self.turn = [agent for agent in self.agents if self.time % (int(agent[-1]) + 1) == 0]
        rewards = {agent: np.float32(action[1]) for agent, action in actions.items()}
        return sekai.MAStepResult(dict.fromkeys([*self.turn, *ended], self.buffer), rewards, ended, {}, {})

    def action_mask(self, agent):
        return np.array([[1, 0, 0], [0, self.time % 2, 1]], dtype=bool)

    def close(self):
        self.closed = True


class ObservableTurns(Turns):
    def observe(self, agent):
        return self.buffer


def market():
    return LimitOrderBookMarket(
        3, decision_intervals=[1, 2, 5], jitter=0.1, session_length=12, max_inventory=1, warmup=2
    )


def everyone(env):
    return {agent: np.array([0, 2]) for agent in env.agents}


@pytest.mark.parametrize("build", [Turns, ObservableTurns, market])
def test_the_dense_form_passes_pettingzoos_tests(build):
    parallel_api_test(to_pettingzoo(build(), dense=True))
    parallel_seed_test(lambda: to_pettingzoo(build(), dense=True))
    api_test(parallel_to_aec(to_pettingzoo(build(), dense=True)), num_cycles=30)


def test_the_sparse_form_observes_and_hears_only_those_that_act():
    env = to_pettingzoo(Turns())
    env.reset(seed=0)
    observations, rewards, terminated, truncated, infos = env.step(everyone(env))
    assert list(observations) == ["p_0"]
    assert list(rewards) == list(terminated) == list(truncated) == env.agents == env.possible_agents
    assert [info["acting"] for info in infos.values()] == [True, False, False]
    with pytest.raises(ValueError, match="expected actions"):
        env.step(everyone(env))
    assert list(env.step({"p_0": [0, 2]})[0]) == ["p_0", "p_1"]


@pytest.mark.parametrize(("build", "clock"), [(Turns, [0, 0, 3, 3, 5]), (ObservableTurns, [1, 2, 3, 4, 5])])
def test_an_idle_agent_sees_the_present_if_the_env_can_show_it(build, clock):
    env = to_pettingzoo(build(), dense=True)
    observations, _ = env.reset(seed=0)
    observations["p_2"][:] = 7
    steps = [env.step(everyone(env)) for _ in range(5)]
    assert [step[0]["p_2"][0] for step in steps] == clock
    assert [step[1]["p_2"] for step in steps] == [2, 0, 0, 2, 0]
    assert steps[-1][2]["p_2"] is True
    assert env.agents == ["p_0", "p_1"]
    assert all(list(part) == env.agents for part in env.step(everyone(env)))


def test_the_dense_form_still_refuses_missing_and_unknown_agents():
    env = to_pettingzoo(Turns(), dense=True)
    env.reset()
    for actions in ({"p_0": [0, 2]}, {**everyone(env), "stranger": [0, 2]}):
        with pytest.raises(ValueError, match="expected actions"):
            env.step(actions)


def test_spaces_are_plain_and_masks_suit_them():
    env = to_pettingzoo(Turns())
    observations, infos = env.reset(seed=0)
    assert type(env.observation_space("p_0")) is gymnasium.spaces.Box
    assert type(env.action_space("p_0")) is gymnasium.spaces.MultiDiscrete
    assert env.action_space("p_0") is not env.action_space("p_1")
    assert observations["p_0"] in env.observation_space("p_0")
    assert env.action_space("p_0").sample(infos["p_0"]["action_mask"]).tolist() == [0, 2]


@pytest.mark.parametrize("dense", [False, True])
def test_the_order_book_plays_out_as_it_does_unbridged(dense):
    env, plain = to_pettingzoo(market(), dense=dense), market()
    observations, infos = env.reset(seed=4)
    plain.reset(seed=4)
    masked = 0
    for seed, space in enumerate(env.action_spaces.values()):
        space.seed(seed)
    while env.agents:
        actions = {
            agent: env.action_space(agent).sample(infos[agent]["action_mask"]) for agent in observations
        }
        assert [agent for agent in env.agents if infos[agent]["acting"]] == plain.acting
        for agent in env.agents:
            assert data_equivalence(infos[agent]["action_mask"], plain.action_mask(agent))
            masked += not infos[agent]["action_mask"][2].all()
        expected = plain.step({agent: actions[agent] for agent in plain.acting})
        observations, *outcome, infos = env.step(actions)
        assert tuple(outcome) == expected[1:4]
        assert list(observations) == (env.possible_agents if dense else list(expected.observations))
        assert data_equivalence({a: observations[a] for a in expected.observations}, expected.observations)
        for agent, seen in observations.items():
            assert seen["agent"][1] == pytest.approx(1 - infos[agent]["timestamp"] / 12, abs=1e-6)
            assert seen["agent"][0] == infos[agent]["inventory"]
    assert masked
    assert all(outcome[1].values())


def test_options_and_closing_reach_the_env():
    env = to_pettingzoo(Turns())
    env.reset(options={"options": 1, "depth": 2})
    env.close()
    assert (env.sekai_env.options, env.sekai_env.closed) == ({"depth": 2}, True)


def test_a_live_agent_that_was_never_observed_is_named():
    class Unseen(Turns):
        def reset(self, **kwargs):
            return super().reset(**kwargs)._replace(observations={"p_0": self.buffer})

    with pytest.raises(ValueError, match=r"'p_1'.*observe\(agent\)"):
        to_pettingzoo(Unseen(), dense=True).reset()


def test_bad_arguments_and_a_missing_package_are_named(monkeypatch):
    with pytest.raises(TypeError, match="to_gymnasium"):
        to_pettingzoo(sekai.make("MarketMaking-v0"))
    with pytest.raises(ValueError, match="dense"):
        to_pettingzoo(Turns(), dense="yes")
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    with pytest.raises(ImportError, match=r"sekai\[pettingzoo\]"):
        to_pettingzoo(Turns())
