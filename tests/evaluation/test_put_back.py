"""After `evaluate`, a tensor env goes on as a twin does that was never evaluated."""

import itertools
import random
import threading
from collections import deque
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch

import sekai
from sekai import baselines, finance, tensor
from sekai.dynamics import Opener
from tests.conformance.helpers import assert_same_future
from tests.conformance.how_to import Spread

evaluate = partial(sekai.evaluate, progress=False)
trading = partial(sekai.make_tensor, "Trading-v0", 2, episode_length=3, lookback=2)


class Slotted:
    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0


class Memory:
    """Changes in every way that Python offers, and has no `state_dict`."""

    def __init__(self):
        self.calls, self.slotted = 0, Slotted()
        self.array, self.tensor = np.zeros(2), torch.zeros(2)
        self.log, self.recent, self.known = [], deque(maxlen=50), ({}, set())
        self.generators = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        self.torch_generator = torch.Generator().manual_seed(0)

    def __call__(self):
        self.calls, self.slotted.calls = self.calls + 1, self.slotted.calls + 1
        self.array += 1
        self.tensor += 1
        self.log.append(0), self.recent.append(0), self.known[1].add(self.calls)
        self.known[0][self.calls] = self.later = getattr(self, "later", 0) + 1
        total = self.calls + self.slotted.calls + self.later + self.array[0] + self.tensor[0].item()
        total += sum(map(len, (self.log, self.recent, *self.known))) + sum(
            g.random() for g in self.generators
        )
        return 1e-5 * (total + torch.rand(1, generator=self.torch_generator).item())


class Cost(finance.CostModel):
    def __init__(self):
        self.memory, self.lock = Memory(), threading.Lock()  # the lock rules out a copy

    def __call__(self, trades):
        return self.memory()


class Reward(finance.RewardFunction):
    def __init__(self):
        self.memory = Memory()

    def __call__(self, outcome):
        return outcome.log_return + self.memory()


class Hidden(finance.CostModel):
    """Only its `state_dict` can put the iterator back."""

    def __init__(self):
        self.load_state_dict({"last": 0})

    def __call__(self, trades):
        self.last = next(self.counter)
        return 1e-4 * self.last

    def state_dict(self):
        return {"last": self.last}

    def load_state_dict(self, state):
        self.last, self.counter = state["last"], itertools.count(state["last"] + 1)


class Model(finance.MarketModel):
    n_assets, dt = 1, 1 / 252

    def __init__(self):
        self.memory = Memory()

    def simulate(self, rng, n_steps):
        return finance.GBM(mu=1e3 * self.memory()).simulate(rng, n_steps)


class Drifting(Opener):
    def __init__(self):
        self.memory = Memory()

    def open(self, restart):
        return torch.full(restart.rows.shape, 1e3 * self.memory())


@dataclass(frozen=True, eq=False, kw_only=True)
class Opened(Spread):
    def opener(self, num_envs, device):
        return Drifting()

    def start(self, noise, opening):
        return super().start(noise, opening)._replace(spread=opening)


class Bonus(tensor.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.memory = Memory()

    def reward(self, reward):
        return reward + self.memory()


def wrapped_single():
    env = sekai.make("Trading-v0", episode_length=3, lookback=2, reward=Reward())
    return sekai.NormalizeReward(sekai.RecordEpisodeStatistics(sekai.FrameStackObservation(env, 2)))


ENVS = {
    "cost": lambda: trading(transaction_cost=Cost()),
    "reward": lambda: trading(reward=Reward() + finance.DrawdownPenalty()),
    "state_dict": lambda: trading(transaction_cost=Hidden()),
    "lifted state_dict": lambda: tensor.from_numpy(
        lambda: sekai.make("Trading-v0", episode_length=3, transaction_cost=Hidden()), 2
    ),
    "model": lambda: trading(model=Model()),
    "opener": lambda: tensor.DynamicsTensorEnv(Opened(n_steps=3), 2),
    "wrapper": lambda: tensor.NormalizeReward(Bonus(tensor.NormalizeObservation(trading()))),
    "lifted": lambda: tensor.from_numpy(wrapped_single, 2),
    "exact book": lambda: tensor.from_numpy(
        partial(sekai.make, "LimitOrderBook-v0", warmup=1.0, session_length=3.0), 2
    ),
}


@pytest.mark.parametrize("build", ENVS.values(), ids=ENVS)
def test_the_env_goes_on_as_its_twin_and_all_policies_meet_the_same_memory(build):
    env, twin = build(), build()
    for one in (env, twin):
        one.reset(seed=1), one.step(one.sample_action())
    returns = evaluate(env, {"a": baselines.random, "b": baselines.random}, 3).returns
    assert returns["a"].tolist() == returns["b"].tolist()
    assert_same_future(env, twin)


@pytest.mark.parametrize("name", ["cost", "lifted"])
def test_so_it_does_before_its_first_reset_and_after_an_error(name):
    env, twin, calls = ENVS[name](), ENVS[name](), itertools.count(-4)
    with pytest.raises(ZeroDivisionError):
        evaluate(env, lambda _: [2, 2] if 1 / next(calls) else None, 9)
    env.reset(seed=1), twin.reset(seed=1)
    assert_same_future(env, twin)


def test_references_to_a_part_stay_good():
    cost = Cost()
    env, log, seen = trading(transaction_cost=cost), cost.memory.log, []
    evaluate(env, lambda _: seen.append(len(log)) or [2, 2], 2)
    assert seen == [0, 1, 2] and log == []
    env.reset(), env.step([2, 2])
    assert log == [0]


def test_a_gradient_through_a_wrappers_module_survives():
    class Scaled(tensor.RewardWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.weight = torch.nn.Parameter(torch.ones(1))

        def reward(self, reward):
            return reward * self.weight

    env = Scaled(trading())
    loss = env.weight.square().sum()
    evaluate(env, baselines.flat, 2)
    loss.backward()
    assert env.weight.grad.item() == 2
