import dataclasses
import itertools
from typing import NamedTuple

import pytest
import torch

import sekai
from sekai import check_env
from sekai._tensors.random import Draws
from sekai.dynamics import Dynamics, Outcome
from sekai.tensor import DynamicsTensorEnv

MARKETS = [spec.id for spec in sekai.all_specs()]
N = 3


class State(NamedTuple):
    x: torch.Tensor
    elapsed: torch.Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Walk(Dynamics):
    observation_space = sekai.Dict(x=sekai.Box(0, 1, (2,)))
    action_space = sekai.MultiDiscrete([2, 3], start=[0, -1])
    start_draws = step_draws = Draws(uniforms=2)
    masks_actions = True

    def start(self, noise, opening):
        return State(noise.uniforms, torch.zeros(len(noise.uniforms), dtype=torch.int64))

    def step(self, state, action, noise):
        x, elapsed = noise.uniforms, state.elapsed + 1
        return State(x, elapsed), Outcome(x[:, 0] * action[:, 1], x[:, 1] < 0.2, elapsed >= 4)

    def observe(self, state):
        return {"x": state.x}

    def mask(self, state):
        return torch.tensor([1, 1, 0, 1, 1], dtype=torch.bool).repeat(len(state.x), 1)

    def info(self, state, details):
        return {"t": state.elapsed}


def planted(**members):
    return type("Faulty", (DynamicsTensorEnv,), members)(Walk(), N)


def stepping(change):
    return planted(step=lambda self, action: change(DynamicsTensorEnv.step(self, action).clone()))


def entry(key, change):
    return stepping(lambda td: td.set(key, change(td[key])))


def observing(change):
    return DynamicsTensorEnv(type("Faulty", (Walk,), {"observe": lambda _, state: change(state.x)})(), N)


def reusing_a_buffer():
    buffer = torch.zeros(N)
    return entry("reward", buffer.copy_)


def deaf_to_seeds():
    seeds = itertools.count()
    return planted(reset=lambda self, seed: DynamicsTensorEnv.reset(self, next(seeds)))


def masking(*flags, dtype=torch.bool):
    return planted(action_mask=lambda self: torch.tensor([flags] * N, dtype=dtype))


FAULTS = {
    "ERROR: step() must return a TensorDict": lambda: stepping(lambda td: td.to_dict()),
    "ERROR: step() must return batch size [3]": lambda: stepping(lambda td: td[:2]),
    "ERROR: step() raised ZeroDivisionError": lambda: stepping(lambda td: 1 / 0),
    "ERROR: the result of step() lacks ['done']": lambda: stepping(lambda td: td.exclude("done")),
    "ERROR: reward must have shape [3]": lambda: entry("reward", lambda x: x[:, None]),
    "ERROR: reward must have dtype torch.float32": lambda: entry("reward", torch.Tensor.double),
    "ERROR: info['t'] must be on device cpu": lambda: stepping(
        lambda td: td.clear_device_().set(("info", "t"), torch.zeros(N, device="meta"))
    ),
    "ERROR: truncated must have dtype torch.bool": lambda: entry("truncated", torch.Tensor.float),
    "ERROR: done must equal terminated | truncated": lambda: stepping(
        lambda td: td.set("done", td["terminated"])
    ),
    "ERROR: final_observation differs": lambda: entry(("final_observation", "x"), lambda x: x / 2),
    "ERROR: a returned reward was changed": reusing_a_buffer,
    "ERROR: the observation from reset() must have the keys": lambda: observing(lambda x: {"y": x}),
    "ERROR: the observation from reset()['x'] must have shape": lambda: observing(lambda x: {"x": x[:, :1]}),
    "ERROR: action_mask() must have dtype": lambda: masking(1, 1, 1, 1, 1, dtype=torch.int8),
    "ERROR: action_mask() must have shape [3, 5]": lambda: masking(1, 1),
    "ERROR: action_mask() allows no action": lambda: masking(0, 0, 1, 1, 1),
    "ERROR: sample_action() takes an action that": lambda: planted(
        sample_action=lambda self: torch.tensor([[0, -1]] * N)
    ),
    "WARNING: the observation from reset()['x'] is not in": lambda: observing(lambda x: {"x": x + 1}),
    "WARNING: reward holds NaN": lambda: entry("reward", lambda x: x * torch.nan),
    "WARNING: reset() gives different observations": deaf_to_seeds,
}


@pytest.mark.parametrize("finding", FAULTS)
def test_a_planted_fault_is_reported(finding):
    assert check_env(FAULTS[finding](), n_steps=8)[0].startswith(finding)


def test_determinism_is_checked_on_request():
    env = entry("reward", torch.rand_like)
    assert check_env(env, n_steps=3) == []
    (line,) = check_env(env, n_steps=3, check_determinism=True)
    assert line.startswith("ERROR: the env is not deterministic")


@pytest.mark.parametrize("options", [{}, {"autoreset": False}, {"info": False, "dtype": torch.float64}])
def test_a_sound_env_passes(options):
    assert check_env(DynamicsTensorEnv(Walk(), N, **options), n_steps=10, check_determinism=True) == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("id", MARKETS)
def test_markets_pass(id, device):
    assert check_env(sekai.make_tensor(id, N, device=device), n_steps=4, check_determinism=True) == []


def test_a_market_of_several_agents_passes():
    env = sekai.make_tensor("LimitOrderBook-v0", N, n_agents=2, session_length=3, compile=False)
    assert check_env(env, n_steps=4, check_determinism=True) == []
