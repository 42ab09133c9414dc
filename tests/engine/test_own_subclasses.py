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


@pytest.mark.parametrize("hook", ["_reset_envs", "_reset_infos", "_step", "_observe"])
def test_a_hook_that_a_market_would_not_call_is_refused(hook):
    mixin = type("Mixin", (), {hook: lambda self: None})
    with pytest.raises(TypeError, match=f"Own overrides {hook}.*VecWrapper"):
        type("Own", (mixin, OptimalExecutionVecEnv), {})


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
