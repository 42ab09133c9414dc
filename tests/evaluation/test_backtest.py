import csv

import numpy as np
import pandas as pd
import pytest
import torch

from sekai import tensor
from sekai.evaluation._backtest import backtest
from sekai.finance import MarketData


def prices(names=("equity", "cash", "=1+1")):
    moves = np.random.default_rng(0).normal(0, 0.02, (30, len(names)))
    return pd.DataFrame(np.exp(moves.cumsum(0)), pd.bdate_range("2020", periods=30), list(names))


def even(env, observation):
    return torch.ones(1, *env.action_space.shape)


def test_it_matches_a_plain_loop():
    data = prices()
    result = backtest(lambda _: torch.tensor([[0.5, 0.25, 0.125, 0.125]]), data, lookback=4)
    target, held, equity, turnover = np.array([0.5, 0.25, 0.125]), np.zeros(3), [1.0], []
    for move in data.pct_change().to_numpy()[5:]:
        turnover.append(np.abs(target - held).sum())
        equity.append(equity[-1] * (1 - 1e-3 * turnover[-1]) * (1 + target @ move))
        held = target * (1 + move) / (1 + target @ move)
    assert list(result.frame.index) == list(data.index[4:])
    assert list(result.weights) == list(data)
    np.testing.assert_allclose(result.equity, equity, rtol=1e-12)
    np.testing.assert_allclose(result.weights, [target] * 25 + [held])
    np.testing.assert_allclose(result.frame["cost"], 1e-3 * np.array([*turnover, 0]))
    assert result.summary.total_return == pytest.approx(equity[-1] - 1)
    assert "2020-01-07 to 2020-02-11" in repr(result)


def test_slots_are_mapped_to_assets():
    data = prices("abc")
    data.iloc[15:, 0] = data.iloc[:18, 2] = np.nan
    weights = backtest(even, data, lookback=3, max_assets=2).weights
    np.testing.assert_allclose(
        weights.loc[data.index[[14, 16, 20]]], [[1 / 3, 1 / 3, 0], [0, 0.5, 0], [0, 1 / 3, 1 / 3]]
    )


def test_the_warmup_is_not_traded():
    result = backtest(even, MarketData(prices().to_numpy(), warmup=10), lookback=2, cash_rate=0.1)
    assert list(result.frame.index) == list(range(10, 30))


def test_a_wipe_out_ends_it():
    result = backtest(lambda _: torch.tensor([0]), np.array([1, 1, 1, 3, 3, 3.0]), lookback=1)
    assert result.wiped_out
    assert "wiped out" in repr(result)
    assert result.equity.tolist() == pytest.approx([1, 0.999, 0])
    assert result.weights.iloc[:2, 0].tolist() == [-1, -1]


def test_wrappers_apply_and_normalisers_are_frozen():
    seen = []

    def policy(env, observation):
        seen.append(observation[0, 0].item())
        return torch.tensor([2])

    for wrappers in ([], [tensor.NormalizeObservation]):
        backtest(policy, prices("a"), lookback=2, wrappers=wrappers)
    np.testing.assert_allclose(seen[:27], seen[27:], rtol=1e-6)

    class Rescaled(tensor.ActionWrapper):
        def action(self, action):
            return (action + 1) / 2

    result = backtest(lambda _: torch.tensor([[1.0, -1, 0, 0]]), prices(), lookback=2, wrappers=[Rescaled])
    np.testing.assert_allclose(result.weights.iloc[0], [0.5, 0, 0.25])


def test_names_are_not_formulas(tmp_path):
    names = ["=1+1", "+a", "-b", "@c", "\td", 'e",=2']
    backtest(even, prices(names), lookback=2).to_csv(tmp_path / "out.csv")
    header = next(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert header[5:] == [f"weight:{name}" for name in names]


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"episode_length": 5}, "episode_length"),
        ({"periods_per_year": 0}, "periods_per_year"),
        ({}, "30 rows"),
    ],
)
def test_bad_input_is_named(kwargs, cause):
    with pytest.raises(ValueError, match=cause):
        backtest(even, prices(), **kwargs)
