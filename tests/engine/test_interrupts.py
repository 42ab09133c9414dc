"""A Ctrl-C anywhere in an episode's last step leaves the old state or the new one, and gradients on."""

import copy
import itertools
import sys
from pathlib import Path

import pytest
import torch

import sekai
from sekai import tensor
from tests.conformance.cases import history
from tests.conformance.helpers import arrays, assert_same, differ, random_actions, rollout

PACKAGE = str(Path(sekai.__file__).parent)
MARKET = {"prices": history(2), "lookback": 2, "episode_length": 2, "sampler": "sequential"}


class Doubled(tensor.RewardWrapper):
    """It is not declared pure, so the step runs in torch, with gradients turned off."""

    def reward(self, reward):
        return 2 * reward


ENVS = {
    "tensor": lambda: tensor.NormalizeReward(
        tensor.NormalizeObservation(sekai.make_tensor("Portfolio-v0", 3, **MARKET))
    ),
    "impure": lambda: Doubled(sekai.make_tensor("Portfolio-v0", 3, **MARKET)),
    "vec": lambda: sekai.VecNormalizeObservation(sekai.make_vec("Portfolio-v0", 3, **MARKET)),
    "single": lambda: sekai.NormalizeObservation(sekai.make("Portfolio-v0", **MARKET)),
}


def interrupted(step, at):
    """Whether `step()` reached its line number `at` within sekai, where it then got a KeyboardInterrupt."""
    lines = itertools.count()

    def watch(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE) or "_tensors" in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines) == at:
            raise KeyboardInterrupt
        return watch

    before = sys.gettrace()
    sys.settrace(watch)
    try:
        step()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("name", ENVS)
def test_an_interrupted_last_step_happens_wholly_or_not_at_all(name):
    env = ENVS[name]()
    actions = random_actions(env, 3)
    rollout(env, actions)
    runner = env._route.runner if hasattr(env, "_route") else env._runner
    old = copy.deepcopy(runner.state)
    env.step(actions[0])
    new, outcomes = copy.deepcopy(runner.state), set()
    assert differ(as_numbers(old), as_numbers(new))

    def is_interrupted(at):
        runner.commit(copy.deepcopy(old))
        env.step(actions[0])  # so that each try starts alike, whatever the last one left behind
        runner.commit(copy.deepcopy(old))
        if not interrupted(lambda: env.step(actions[0]), at):
            return False
        assert torch.is_grad_enabled()
        is_new = differ(as_numbers(runner.state), as_numbers(old))
        assert_same(as_numbers(runner.state), as_numbers(new if is_new else old))
        outcomes.add(is_new)
        return True

    at = next(at for at in itertools.count() if not is_interrupted(at))
    # A step that needs new memory takes more lines, so that count may have passed over the last ones.
    outcomes.clear()
    while False not in outcomes:
        at -= 1
        is_interrupted(at)
    assert outcomes == {False, True}


def as_numbers(state):
    return {name: leaf for name, leaf in arrays(state).items() if leaf.dtype != object}
