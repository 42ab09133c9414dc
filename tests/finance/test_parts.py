"""Costs, rewards and samplers, called directly."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

from sekai import finance as f

TRADES = np.array([0.2, -0.1, 0.0])
INPUTS = {
    "equity": 1e6,
    "volatility": np.array([0.01, 0.02, 0.03]),
    "volume": np.array([5e6, 1e7, 1e7]),
    "spread": np.array([0.002, 0.004, 0.01]),
}
IMPACT = 0.2 * 0.5 * 0.01 * 0.2 + 0.1 * 0.5 * 0.02 * 0.1


@pytest.mark.parametrize(
    ("model", "cost"),
    [
        (f.NoCost(), 0.0),
        (f.ProportionalCost(0.01), 0.003),
        (f.ProportionalCost([0.01, 0.02, 0.5]), 0.004),
        (f.SpreadCost(0.001), 0.0003),
        (f.SpreadCost(), 0.0004),
        (f.SquareRootImpact(), IMPACT),
        (f.SquareRootImpact(1e6), 0.3),
        (f.FixedCost(5), 1e-5),
        (sum([f.FixedCost(5), f.SpreadCost(), f.SquareRootImpact()]), 1e-5 + 0.0004 + IMPACT),
    ],
    ids=repr,
)
def test_costs_match_their_formulas(model, cost):
    assert model(TRADES, **INPUTS) == approx(cost) and isinstance(model(TRADES, **INPUTS), float)
    assert model(np.stack([TRADES, 0 * TRADES]), **INPUTS) == approx([cost, 0])
    assert model(torch.tensor(TRADES, dtype=torch.float32), **INPUTS).item() == approx(cost)


def test_a_missing_input_takes_the_median_and_then_the_fallback():
    nothing = np.full(3, np.nan)
    assert f.SpreadCost()(TRADES, spread=[np.nan, 0.004, 0.01]) == approx(0.2 * 0.0035 + 0.1 * 0.002)
    assert f.SpreadCost(fallback_spread=0.02)(TRADES, spread=nothing) == approx(0.003)
    impact = f.SquareRootImpact(fallback_volatility=0.01)
    assert impact(TRADES, **INPUTS | {"volatility": nothing}) == approx(0.0002 + 0.00005)
    with pytest.raises(ValueError, match="fallback_spread"):
        f.SpreadCost()(TRADES, spread=nothing)
    with pytest.raises(ValueError, match="volume"):
        impact(TRADES, **INPUTS | {"volume": np.zeros(3)})
    with pytest.raises(ValueError, match="needs spread"):
        f.SpreadCost()(TRADES)


def outcomes(*equities):
    for before, after in zip((1.0, *equities), equities, strict=False):
        yield f.StepOutcome.from_growth(after / before, equity=after, turnover=0.5, cost=0.0)


@pytest.mark.parametrize(
    ("reward", "values"),
    [
        (f.LogReturn(), np.log([1.25, 0.8, 0.75, 1.2])),
        (f.SimpleReturn(), [0.25, -0.2, -0.25, 0.2]),
        (f.ProfitAndLoss(), [0.25, -0.25, -0.25, 0.15]),
        (f.MeanVariance(4), [x - 2 * x * x for x in np.log([1.25, 0.8, 0.75, 1.2])]),
        (f.DrawdownPenalty(), [0, 0.2, 0.2, 0]),
        (
            f.SimpleReturn() / 2 - np.float64(2) * f.DrawdownPenalty() + f.TurnoverPenalty(),
            [0.625, 0, -0.025, 0.6],
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_rewards_match_their_formulas_in_every_episode(reward, values):
    for _ in range(2):
        reward.reset()
        assert [reward(outcome) for outcome in outcomes(1.25, 1.0, 0.75, 0.9)] == approx(values)


def test_the_differential_sharpe_ratio_follows_its_recursion_and_is_guarded():
    reward, a, b = f.DifferentialSharpe(0.1), 0.0, 0.0
    for step, r in enumerate(np.random.default_rng(0).uniform(0.01, 0.02, 20) * ([1, -1] * 10)):
        wanted = (b * (r - a) - a * (r * r - b) / 2) / (b - a * a) ** 1.5 if step else 0.0
        assert reward(f.StepOutcome(math.log1p(r), r, 1.0, 0.0, 0.0)) == approx(wanted)
        a, b = a + 0.1 * (r - a), b + 0.1 * (r * r - b)
    guarded = f.DifferentialSharpe()
    assert [guarded(outcome) for outcome in outcomes(1.0001, 1.0001 * 0.98)] == [0, -100]


def test_a_masked_reset_clears_only_those_rows():
    reward = f.DrawdownPenalty()
    reward(f.StepOutcome(0.0, 0.0, np.array([2.0, 2.0]), 0.0, 0.0))
    reward.reset(np.array([True, False]))
    assert reward(f.StepOutcome(0.0, 0.0, np.ones(2), 0.0, 0.0)) == approx([0, 0.5])


def test_a_wipe_out_has_a_finite_outcome():
    outcome = f.StepOutcome.from_growth(-0.5, equity=0.0, turnover=0.0, cost=0.0, previous_equity=0.7)
    assert (outcome.log_return, outcome.pnl) == approx((-27.631021, -0.7))


def test_a_sequence_wraps_and_its_spawn_starts_afresh():
    sampler = f.SequentialStart(3)
    assert [sampler.sample(None, 12, 4) for _ in range(5)] == [3, 7, 11, 0, 4]
    assert (sampler.spawn().sample(None, 12, 4), sampler.sample(None, 12, 4)) == (3, 8)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: f.ProportionalCost(-1), "rate"),
        (lambda: f.SpreadCost(np.nan), "half_spread"),
        (lambda: f.FixedCost(1, threshold=-1), "threshold"),
        (lambda: f.CompositeCost([0.1]), "models"),
        (lambda: f.DifferentialSharpe(0), "eta"),
        (lambda: math.nan * f.LogReturn(), "weight"),
        (lambda: f.SequentialStart(stride=0), "stride"),
        (lambda: f.FixedStart(0.5), "start"),
    ],
)
def test_bad_parameters_are_named(build, name):
    with pytest.raises(ValueError, match=name):
        build()


@pytest.mark.parametrize(("part", "name"), [(f.GBM(), "sigma"), (f.ZeroIntelligenceFlow(), "limit_rate")])
def test_a_built_in_parts_arguments_are_read_only(part, name):
    with pytest.raises(AttributeError, match=name):
        setattr(part, name, 1.0)


def test_an_input_that_is_left_out_takes_the_fallback():
    assert f.SpreadCost(fallback_spread=0.02)([0.5, -1.0]) == approx(0.015)
    impact = f.SquareRootImpact(fallback_volatility=0.1)
    assert impact([1.0], equity=4.0, volume=[100.0]) == approx(0.5 * 0.1 * 0.2)
    with pytest.raises(ValueError, match="needs volume"):
        impact([1.0], equity=4.0)
