"""After `evaluate`, a tensor env goes on as a twin does that was never evaluated, or asks for a reset."""

import itertools
import threading
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import sekai
from sekai import baselines, finance, tensor
from sekai.dynamics import Opener
from sekai.errors import ResetRequired
from tests.conformance.helpers import assert_same_future
from tests.conformance.how_to import Spread

evaluate = partial(sekai.evaluate, progress=False)
trading = partial(sekai.make_tensor, "Trading-v0", 2, episode_length=3, lookback=2)


class Counts:
    """Only its `state_dict` can put the iterator back, and the lock rules out a copy."""

    def __init__(self):
        self.lock = threading.Lock()
        self.load_state_dict({"last": 0})

    def count(self):
        self.last = next(self.counter)
        return 1e-4 * self.last

    def state_dict(self):
        return {"last": self.last}

    def load_state_dict(self, state):
        self.last, self.counter = state["last"], itertools.count(state["last"] + 1)


class Cost(Counts, finance.CostModel):
    def __call__(self, trades):
        return self.count()


class Model(Counts, finance.MarketModel):
    n_assets, dt = 1, 1 / 252

    def simulate(self, rng, n_steps):
        return finance.GBM(mu=1e3 * self.count()).simulate(rng, n_steps)


class Drifting(Counts, Opener):
    def open(self, restart):
        return torch.full(restart.rows.shape, 1e3 * self.count())


@dataclass(frozen=True, eq=False, kw_only=True)
class Opened(Spread):
    def opener(self, num_envs, device):
        return Drifting()

    def start(self, noise, opening):
        return super().start(noise, opening)._replace(spread=opening)


ENVS = {
    "cost": lambda: trading(transaction_cost=Cost()),
    "model": lambda: trading(model=Model()),
    "opener": lambda: tensor.DynamicsTensorEnv(Opened(n_steps=3), 2),
    "wrappers": lambda: tensor.NormalizeReward(tensor.NormalizeObservation(trading())),
}


@pytest.mark.parametrize("build", ENVS.values(), ids=ENVS)
def test_the_env_goes_on_as_its_twin_and_all_policies_meet_the_same_memory(build):
    env, twin = build(), build()
    for one in (env, twin):
        one.reset(seed=1), one.step(one.sample_action())
    returns = evaluate(env, {"a": baselines.random, "b": baselines.random}, 3).returns
    assert returns["a"].tolist() == returns["b"].tolist()
    assert_same_future(env, twin)


def test_so_it_does_before_its_first_reset_and_after_an_error():
    env, twin, calls = ENVS["cost"](), ENVS["cost"](), itertools.count(-4)
    with pytest.raises(ZeroDivisionError):
        evaluate(env, lambda _: [2, 2] if 1 / next(calls) else None, 9)
    env.reset(seed=1), twin.reset(seed=1)
    assert_same_future(env, twin)


class Unsaved(finance.CostModel):
    calls = 0

    def __call__(self, trades):
        self.calls += 1
        return 0.0


@pytest.mark.parametrize(
    "build",
    [
        lambda: trading(transaction_cost=Unsaved()),
        lambda: tensor.from_numpy(partial(sekai.make, "Trading-v0"), 2),
    ],
    ids=["cost", "lifted"],
)
def test_an_env_with_memory_that_cannot_be_put_back_needs_a_reset(build):
    env = build()
    env.reset(seed=1)
    evaluate(env, baselines.flat, 2)
    with pytest.raises(ResetRequired):
        env.step([1, 1])
    env.reset(seed=1)
    assert env.step([1, 1])["reward"].tolist() == [0, 0]
