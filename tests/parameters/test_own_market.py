"""A user's market gets varied parameters by listing them in `varying`; and all of it compiles."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch

import sekai
from sekai import LogUniform, PerEnv, Uniform, finance
from sekai._tensors.internals import fallbacks
from sekai.dynamics import Draws, Dynamics, Outcome
from sekai.single import DynamicsEnv
from sekai.tensor import DynamicsTensorEnv
from tests.conformance.graphs import record_builds


class Balance(NamedTuple):
    elapsed: torch.Tensor
    money: torch.Tensor


@dataclass(frozen=True, eq=False)
class Savings(Dynamics):
    rate: float = 0.1
    deposit: float = 1.0
    years: int = 3

    pure = True
    varying = ("rate", "years")

    def __post_init__(self):
        if self.rate < 0:
            raise ValueError("rate must not be negative")
        self.assign(observation_space=sekai.Box(0.0, 1e9, (1,)), action_space=sekai.Box(0.0, 1.0, (1,)))

    def start(self, noise, opening):
        zero = noise.normals.new_zeros(noise.normals.shape[0])
        return Balance(zero.long(), zero + self.deposit)

    def step(self, state, action, noise):
        interest, over = self.rate * state.money, state.elapsed + 1 >= self.years
        return Balance(state.elapsed + 1, state.money + interest), Outcome(interest, over, over & ~over)

    def observe(self, state):
        return state.money[:, None]


def assigning(derive):
    """Savings whose constructor also assigns `derive(market)`."""

    @dataclass(frozen=True, eq=False)
    class Precomputed(Savings):
        def __post_init__(self):
            super().__post_init__()
            self.assign(**derive(self))

    return Precomputed


class Drifting(finance.TensorModel):
    n_assets, dt, step_draws, initial_prices, varying = 1, 1 / 252, Draws(), torch.ones(1), ("drift",)

    def __init__(self, drift):
        self.drift = drift


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_runs_on_each_envs_value(compile):
    before = dict(fallbacks)
    env = DynamicsTensorEnv(Savings(rate=Uniform(0, 1)), 5, compile=compile)
    env.reset(seed=0)
    for year in (1, 2, 3, 1):
        step = env.step(torch.zeros(5, 1))
        rate = step["info", "parameters", "rate"]
        torch.testing.assert_close(step["reward"], rate * (1 + rate) ** (year - 1))
    assert len(rate.unique()) == 5 and fallbacks == before


def test_a_single_env_of_it():
    env = DynamicsEnv(Savings(rate=LogUniform(0.1, 1)))
    rate = env.reset(seed=0).info["parameters"]["rate"]
    assert env.step([0.0]).reward == rate


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Savings(rate=Uniform(-1, 1)), "rate must not be negative"),
        (lambda: Savings(deposit=Uniform(1, 2)), "unless Savings lists it in `varying`"),
        (lambda: Savings(years=Uniform(1, 2)), "whole number"),
        (lambda: Savings(rate=Uniform([0, 0], 1)), "rate is one number for each env"),
        (
            lambda: assigning(lambda m: {"gain": 1 + m.rate})(Uniform(0, 1)),
            "another gain.*make it a property",
        ),
        (lambda: assigning(lambda m: {"gain": m.rate * (1 - m.rate)})(Uniform(0, 1)), "another gain"),
        (lambda: assigning(lambda m: {"gain": lambda x: m.rate * x})(Uniform(0, 1)), "another gain"),
        (lambda: assigning(lambda m: {"rate": m.rate / 100})(PerEnv([5, 5])), "turns 5.0 into 0.05"),
        (lambda: sekai.make("Trading-v0", model=Drifting(Uniform(0, 1))), "Drifting.drift cannot differ"),
        (lambda: sekai.make("Trading-v0", model=Drifting([finance.GBM(Uniform(0, 1))])), "or in a tuple"),
    ],
)
def test_what_cannot_differ_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def portfolio(n, high, **options):
    model = finance.MertonJumpDiffusion(
        sigma=Uniform(0.1, high), jump_intensity=Uniform(0, 50), corr=Uniform(0, high), n_assets=2
    )
    cost = PerEnv(torch.linspace(0, high / 100, n))
    return sekai.make_tensor(
        "Portfolio-v0", n, model=model, transaction_cost=cost, episode_length=2, lookback=2, **options
    )


def assert_same_steps(ours, theirs):
    ours.reset(seed=0), theirs.reset(seed=0)
    for _ in range(5):
        action = theirs.sample_action()
        torch.testing.assert_close(ours.step(action).to_dict(), theirs.step(action).to_dict())


def test_one_build_serves_any_bounds_and_any_sweep(monkeypatch):
    builds = record_builds(monkeypatch)
    assert_same_steps(portfolio(6, 0.5), portfolio(6, 0.5, compile=False))
    built = len(builds)
    assert_same_steps(portfolio(9, 0.7), portfolio(9, 0.7, compile=False))
    assert len(builds) == built > 0


@pytest.mark.slow
def test_torch_compile_takes_it_as_one_graph():
    before = dict(fallbacks)
    assert_same_steps(portfolio(6, 0.5, compile=True, differentiable=True), portfolio(6, 0.5))
    assert fallbacks == before
