"""`pure = True` lets a user's class take the fast paths. Without it, outside state is read at every step."""

from dataclasses import dataclass

import pytest
import torch

import sekai
from sekai import finance, tensor
from sekai._tensors.internals import fallbacks
from sekai.dynamics import Draws
from tests.conformance import how_to
from tests.conformance.cases import WINDOW, every_front
from tests.conformance.helpers import assert_same, calls_of_the_market, random_actions, rollout
from tests.markets.test_own_parts import make

OUTSIDE = {"scale": 1.0}


class Fee(finance.TensorCost):
    def step(self, memory, trades, inputs):
        return memory, 0.01 * OUTSIDE["scale"] * trades.abs().sum(-1)


class Growth(finance.TensorReward):
    def step(self, memory, outcome):
        return memory, OUTSIDE["scale"] * outcome.simple_return


class Walk(finance.TensorModel):
    n_assets, dt, step_draws = 2, 0.01, Draws(normals=2)

    def __init__(self):
        self.initial_prices = torch.ones(2, dtype=torch.float64)

    def step(self, memory, log_prices, noise):
        return memory, 0.02 * OUTSIDE["scale"] * noise.normals


class Louder(finance.GBM):
    """A subclass does not inherit the promise of its base."""

    def step(self, memory, log_prices, noise):
        return None, OUTSIDE["scale"] * super().step(memory, log_prices, noise)[1]


class Scaled(tensor.RewardWrapper):
    def reward(self, reward):
        return OUTSIDE["scale"] * reward


def declared_pure(cls):
    return type(cls.__name__, (cls,), {"pure": True})


own_parts = pytest.mark.parametrize(
    ("name", "part"), [("transaction_cost", Fee), ("reward", Growth), ("model", Walk), ("model", Louder)]
)


@every_front
@own_parts
def test_a_pure_part_is_replayed_with_the_same_results(front, name, part):
    pure, plain = (make(front, **WINDOW, **{name: cls()}) for cls in (declared_pure(part), part))
    assert_same(rollout(pure), rollout(plain), 1e-11)
    assert calls_of_the_market(plain) and not calls_of_the_market(pure)


@every_front
@own_parts
def test_an_undeclared_part_sees_outside_state_change(front, name, part, monkeypatch):
    env = make(front, **WINDOW, **{name: part()})
    rollout(env)
    monkeypatch.setitem(OUTSIDE, "scale", 3.0)
    assert_same(rollout(env), rollout(make(front, **WINDOW, **{name: part()})))


def test_a_tensor_wrapper_declares_itself_too(monkeypatch):
    pure, plain = (cls(make("tensor", **WINDOW)) for cls in (declared_pure(Scaled), Scaled))
    before = rollout(plain)
    assert_same(rollout(pure), before, 1e-11)
    assert calls_of_the_market(plain) and not calls_of_the_market(pure)
    monkeypatch.setitem(OUTSIDE, "scale", 2.0)
    assert_same(rollout(plain)[1]["reward"], 2 * before[1]["reward"])


@every_front
def test_a_users_market_is_replayed_only_if_it_says_so(front):
    spread = sekai.spec(how_to.ID).entry_point
    undeclared = dataclass(frozen=True, eq=False)(type("Undeclared", (spread,), {}))
    sekai.register("test/Undeclared-v0", undeclared)
    try:
        pure, plain = make(front, how_to.ID), make(front, "test/Undeclared-v0")
    finally:
        sekai.deregister("test/Undeclared-v0")
    assert_same(rollout(pure), rollout(plain), 1e-11)
    assert calls_of_the_market(plain) and not calls_of_the_market(pure)


@every_front
def test_a_pure_part_is_still_checked(front):
    class Rebate(finance.TensorCost):
        pure = True

        def step(self, memory, trades, inputs):
            return memory, -trades.abs().sum(-1)

    env = make(front, **WINDOW, transaction_cost=Rebate())
    env.reset(seed=0)
    with pytest.raises(ValueError, match="Rebate returned a cost"):
        env.step(random_actions(env)[0])


@every_front
def test_a_broken_promise_that_can_be_seen_gets_a_warning(front):
    class Noisy(finance.TensorReward):
        pure = True

        def step(self, memory, outcome):
            return memory, torch.rand_like(outcome.equity)

    with pytest.warns(RuntimeWarning, match="random numbers"):
        first, second = rollout(make(front, **WINDOW, reward=Noisy()))[1:3]
    key = "reward" if front == "tensor" else 1
    assert torch.as_tensor(first[key] != second[key]).all() and fallbacks.total() == 1
    fallbacks.clear()


def test_pure_must_be_true_or_false():
    with pytest.raises(TypeError, match="Odd.pure"):
        type("Odd", (Fee,), {"pure": "yes"})
