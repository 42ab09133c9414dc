"""Users' subclasses that lean on more than the engine's fast paths need."""

import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import sekai
from sekai.dynamics._execution import OptimalExecution
from sekai.envs.finance import OptimalExecutionVecEnv
from sekai.tensor import DynamicsTensorEnv
from sekai.vector import DynamicsVecEnv
from tests.conformance.helpers import assert_same, rollout
from tests.conformance.test_accelerator import as_on_accelerator

SOME_SELL_ALL = np.array([[1.0], [0.1], [0.1]])


class Doubled(OptimalExecutionVecEnv):
    def _step(self, actions):
        rewards, *rest = super()._step(actions)
        return 2 * rewards, *rest


class Watched(OptimalExecutionVecEnv):
    def _check_options(self, options):
        if options[0] == {"refuse": True}:
            raise ValueError("refused")

    def _reset_envs(self, indices, options):
        super()._reset_envs(indices, options)
        self.restarted = indices.tolist()

    def _reset_infos(self, indices):
        return super()._reset_infos(indices) | {"row": indices}

    def _observe(self):
        return -super()._observe()


@pytest.mark.parametrize("settings", [{}, {"autoreset": False}, {"max_episode_steps": 2}], ids=str)
def test_an_overridden_step_hook_changes_only_what_it_says(settings):
    actions = [SOME_SELL_ALL] * 7
    own, plain = (
        rollout(cls(3, n_steps=4, **settings), actions) for cls in (Doubled, OptimalExecutionVecEnv)
    )
    assert_same(own[0], plain[0], 1e-12)
    for doubled, step in zip(own[1:], plain[1:], strict=True):
        assert_same(doubled, step._replace(rewards=2 * step.rewards), 1e-12)


def test_every_other_hook_is_called():
    env = Watched(3)
    with pytest.raises(ValueError, match="refused"):
        env.reset(options={"refuse": True})
    observations, infos = env.reset(seed=0)
    assert observations[:, 0].tolist() == [-1, -1, -1] and infos[2]["row"] == 2
    env.step(SOME_SELL_ALL)
    assert env.restarted == [0] and env.elapsed_steps.tolist() == [0, 1, 1]


def test_a_row_that_the_user_freezes_stops():
    env = OptimalExecutionVecEnv(3, autoreset=False)
    env.reset(seed=0)
    env.frozen = np.array([False, True, False])
    assert (
        (env.step(np.full((3, 1), 0.1)).rewards == 0).tolist() == env.frozen.tolist() == [False, True, False]
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class UnevenInfo(OptimalExecution):
    def info(self, state, details):
        return {"left": state.remaining} | (
            {"first": state.drift} if details is None else {"sold": details.sold}
        )


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("place", [lambda env: env, as_on_accelerator])
def test_a_step_and_a_start_may_have_different_info_keys(autoreset, place):
    env = place(DynamicsTensorEnv(UnevenInfo(), 3, autoreset=autoreset))
    last = rollout(env, [torch.tensor(SOME_SELL_ALL)] * 2)[-1]
    assert last["info", "sold"].tolist() == pytest.approx([float(autoreset), 0.09, 0.09])
    assert set(env.reset(mask=[True, False, False])["info"].keys()) == {"left", "first"}
    infos = rollout(DynamicsVecEnv(UnevenInfo(), 3, autoreset=autoreset), [SOME_SELL_ALL] * 2)[-1].infos
    assert infos[1].keys() == {"left", "sold"}
    assert not autoreset or infos[0]["reset_info"].keys() == {"left", "first"}


def test_a_parameter_named_pure_is_no_promise():
    @dataclass(frozen=True, eq=False, kw_only=True)
    class Alloy(OptimalExecution):
        pure: float = 0.9

    assert_same(
        rollout(DynamicsTensorEnv(Alloy(), 3)), rollout(DynamicsTensorEnv(OptimalExecution(), 3)), 1e-6
    )


def test_an_action_wrapper_that_is_put_in_between_applies_from_the_next_reset():
    market = sekai.make("OptimalExecution-v0")
    env = sekai.RecordEpisodeStatistics(market)
    env.env = sekai.RescaleAction(market, -1, 1)
    env.reset(seed=0)
    assert env.step(np.zeros(1)).observation[0] == 0.5


@pytest.mark.parametrize("limit", [sys.maxsize, 10**30])
def test_a_time_limit_may_be_as_long_as_any_number(limit):
    env = sekai.make("Trading-v0", max_episode_steps=limit)
    env.reset(seed=0)
    assert not env.step(0).done and env.max_episode_steps == limit
