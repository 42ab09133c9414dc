"""The formulas of the two solvable markets hold where a parameter is a tensor with a value for each env."""

import copy

import pytest
import torch

from sekai.dynamics import Noise
from sekai.dynamics._hedging import Hedging
from sekai.dynamics._signal_trading import SignalTrading
from tests.conformance.helpers import arrays, assert_same

HEDGES = {"maturity": (0.1, 0.6), "sigma": (0.0, 0.5), "strike": (90.0, 52.0), "s0": (100.0, 50.0)}
HEDGES |= {"implied_volatility": (0.3, 0.0), "cost": (0.01, 0.0), "risk_aversion": (0.0, 2.0)}
TRADERS = {"corr": (0.5, -0.2), "risk_aversion": (0.0, 0.4), "cost": (0.0, 2.0), "max_position": (0.1, 3.0)}


def one_step(market, rules):
    generator = torch.Generator().manual_seed(0)

    def noise(draws):
        return Noise(torch.empty(2, 0), torch.randn(2, draws.normals, generator=generator).double())

    state = market.start(noise(market.start_draws), None)
    action = torch.full((2, *market.action_space.shape), 0.7).double()
    state, outcome = market.step(state, action, noise(market.step_draws))
    actions = [getattr(market, f"{rule}_action")(state) for rule in rules]
    return [market.observe(state), outcome.reward, market.info(state, outcome.details), *actions]


@pytest.mark.parametrize(
    ("kind", "sizes", "values", "rules"),
    [
        (Hedging, {"lookback": 3}, HEDGES, ("delta_hedge", "whalley_wilmott")),
        (SignalTrading, {"n_assets": 3, "observe_signals": False}, TRADERS, ("myopic", "markowitz")),
    ],
    ids=["hedging", "signal trading"],
)
def test_each_row_equals_a_market_with_its_values(kind, sizes, values, rules):
    mixed = copy.copy(kind(**sizes))
    mixed.assign(**{name: torch.tensor(pair, dtype=torch.float64) for name, pair in values.items()})
    for row in range(2):
        plain = kind(**sizes, **{name: pair[row] for name, pair in values.items()})
        assert_same(arrays(one_step(mixed, rules), row), arrays(one_step(plain, rules), row), 1e-12)
