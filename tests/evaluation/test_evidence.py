"""The statistics that allow for luck, and running a study again."""

import json
import pickle
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx
from scipy import stats

import sekai
from sekai import baselines, finance
from sekai.cli._main import main
from sekai.evaluation._intervals import SharpeBootstrap
from sekai.finance import metrics
from tests.evaluation.test_causality import prices


def test_the_probabilistic_ratio_follows_its_formula_for_each_column():
    returns = 0.004 - 0.003 * np.random.default_rng(1).exponential(size=(80, 2))
    ratio = returns.mean(0) / returns.std(0, ddof=1)
    variance = 1 - stats.skew(returns) * ratio + (stats.kurtosis(returns) + 2) * ratio**2 / 4
    expected = stats.norm.cdf((ratio - 0.5 / 12**0.5) * np.sqrt(79 / variance))
    assert metrics.probabilistic_sharpe_ratio(returns, 0.5, 12) == approx(expected)
    assert np.isnan(metrics.probabilistic_sharpe_ratio([0.01] * 5))


def test_the_deflated_ratio_must_beat_the_expected_best_of_the_trials():
    returns, rng = np.random.default_rng(2).normal(0.002, 0.01, 500), np.random.default_rng(3)
    trials = stats.zscore(rng.normal(size=50), ddof=1) * 0.8
    best = rng.normal(0, 0.8, (20_000, 50)).max(1).mean()
    expected = metrics.probabilistic_sharpe_ratio(returns, best)
    assert metrics.deflated_sharpe_ratio(returns, trials) == approx(
        expected, abs=0.02
    )  # the formula approximates
    assert metrics.deflated_sharpe_ratio(returns, [1.0]) == metrics.probabilistic_sharpe_ratio(returns)


def p_values(returns):
    """Of the other columns against the first."""
    bootstrap, ratios = SharpeBootstrap(returns, 252), metrics.sharpe_ratio(returns)
    return bootstrap.p_values(
        ratios[1:] - ratios[0], bootstrap.sharpe_ratios[:, 1:] - bootstrap.sharpe_ratios[:, :1]
    )


@pytest.mark.slow
@pytest.mark.parametrize("rows", [60, 500])
def test_on_noise_few_studies_find_anything(rows):
    rng = np.random.default_rng(rows)
    noise = (rng.standard_t(5, (rows, 11)) + rng.standard_t(5, (rows, 1)) for _ in range(400))
    smallest = np.array([p_values(0.01 * returns).min() for returns in noise])
    assert 0.015 < (smallest < 0.05).mean() < 0.075 and 0.12 < (smallest < 0.2).mean() < 0.26


def test_stepping_down_tests_the_rest_without_those_that_clearly_won():
    returns = np.random.default_rng(0).normal(0, 0.01, (400, 8))
    returns += [0, 0.0012] + [0.01] * 6 - returns.mean(0)
    together, alone = p_values(returns), p_values(returns[:, :2])
    assert together[1:].max() < 0.001 and 0.01 < together[0] == approx(alone[0])


def test_a_study_has_the_new_columns():
    half = torch.tensor([[1.0, 1, 1, 3]])
    policies = {"equal": baselines.equal_weight, "half": lambda _: half, "x": lambda _: torch.eye(4)[:1]}
    study = sekai.backtest(policies, prices(200), transaction_cost=0)
    table, returns = study.to_frame(), study.equity.pct_change()[1:]
    line = stats.linregress(returns["equal"], returns["x"])
    assert table["beta"].tolist() == approx([1, 0.5, line.slope])
    assert table["alpha"].tolist() == approx([0, 0, line.intercept * study.periods_per_year])
    assert np.isnan(table["p_value"]["equal"]) and table["p_value"]["half"] == 1
    deflated = metrics.deflated_sharpe_ratio(returns, table["sharpe"], study.periods_per_year)
    assert table["deflated_sharpe"].tolist() == approx(deflated)
    assert (study.rerun(trials=1000).to_frame()["deflated_sharpe"] < deflated).all()
    assert all(heading in str(study) for heading in ("deflated", "alpha", "beta"))
    assert {"drawdown", "total turnover"} <= {axes.get_ylabel() for axes in study.plot().axes}
    with pytest.raises(ValueError, match="trials must be at least 3"):
        study.rerun(trials=2)


def walk(train, **parameters):
    return sekai.walk_forward(train, prices(), train_size=40, test_size=10, seeds=2, **parameters)


def test_a_rerun_has_each_folds_policy_as_it_was_even_if_training_went_on_in_place():
    scores, calls = torch.ones(1, 4), []

    def train(data, seed):
        calls.append(seed)
        scores[0, :3] = torch.tensor(data.prices[-1]) ** (3 + seed)
        return lambda _: scores

    changes = {"transaction_cost": 0.01, "constraints": [finance.MaxWeight(0.3)]}
    first, expected = walk(train), walk(train, **changes)
    calls.clear()
    pd.testing.assert_frame_equal(first.rerun(**changes).equity, expected.equity)
    pd.testing.assert_frame_equal(
        first.rerun(**changes).rerun(transaction_cost=0.001, constraints=()).equity, first.equity
    )
    assert not calls
    with pytest.raises(ValueError, match="needs new training"):
        first.rerun(train_size=30)
    with pytest.raises(ValueError, match="loaded from a pickle"):
        pickle.loads(pickle.dumps(first)).rerun()


def test_a_policy_that_cannot_be_copied_is_rerun_only_if_each_fold_has_its_own():
    def locked():
        lock = threading.Lock()
        return lambda _: torch.ones(1, 4) + lock.locked()

    study, shared = walk(lambda *_: locked()), locked()
    pd.testing.assert_frame_equal(study.rerun().equity, study.equity)
    with pytest.raises(ValueError, match="may have learned from later rows"):
        walk(lambda *_: shared).rerun()


def test_all_accounts_of_a_study_get_the_same_random_universe():
    study = walk(lambda *_: baselines.equal_weight, universe="random", max_assets=1)
    assert (study.equity.nunique(axis=1) == 1).all()


def test_the_command_line_has_a_cap_a_stop_and_levels_of_cost(tmp_path, capsys):
    table = prices(120)
    table.rename_axis("date").to_csv(path := tmp_path / "prices.csv")
    flags = "--window 30 --max-weight 0.2 --stop-loss 0.05 --costs 0 0.01 --trials 40 --json"
    with pytest.warns(UserWarning, match="see only the closes"):
        assert main(["backtest", "--prices", str(path), *flags.split()]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["trials"] == 40 and [level["transaction_cost"] for level in printed["costs"]] == [0, 0.01]
    rules = {"constraints": [finance.MaxWeight(0.2)], "stop_loss": 0.05, "transaction_cost": 0.01}
    expected = sekai.backtest(baselines.equal_weight, table, **rules).summary.sharpe_ratio
    assert printed["costs"][1]["strategies"]["equal_weight"]["sharpe"] == approx(expected)
    assert {"p_value", "deflated_sharpe", "alpha", "beta"} <= printed["strategies"]["min_variance"].keys()
