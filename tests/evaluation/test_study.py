"""Several strategies on one history: `backtest` with a dict, `walk_forward`, and their table."""

import itertools
import json
import math
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

import sekai
from sekai import baselines, finance
from sekai._tensors.internals import fallbacks
from sekai.evaluation import Backtest, Study, backtest, walk_forward
from sekai.evaluation._intervals import SharpeBootstrap


def prices(rows=120, seed=0):
    moves = np.random.default_rng(seed).normal(0.001, 0.01, (rows, 2))
    return pd.DataFrame(np.exp(moves.cumsum(0)), pd.bdate_range("2020", periods=rows), ["a", "b"])


def holding(*weights):
    return lambda observation: torch.tensor([[*weights, 1 - sum(weights)]], dtype=torch.float64)


def walk(train, data=None, **options):
    options = {"train_size": 50, "test_size": 20, "lookback": 3, "progress": False, **options}
    return walk_forward(train, prices() if data is None else data, **options)


def the_winner(data, seed):
    """All in the asset that rose most in training."""
    return holding(*np.eye(2)[np.argmax(data.prices[-1] / data.prices[0])] * (1 - seed / 10))


def sharpe(returns, periods):
    return returns.mean() / returns.std() * math.sqrt(periods)


class TestSeveralPolicies:
    def test_each_column_is_that_policys_own_backtest(self):
        policies = {"a": holding(1, 0), "mix": holding(0.3, 0.5), "equal": baselines.equal_weight}
        before, result = dict(fallbacks), backtest(policies, prices(), baseline="equal", risk_free=0.02)
        assert isinstance(result, Study) and list(result.equity) == list(policies) and fallbacks == before
        for name, policy in policies.items():
            alone = backtest(policy, prices())
            assert isinstance(alone, Backtest)
            pd.testing.assert_series_equal(result.equity[name], alone.equity, check_names=False)
        periods = result.periods_per_year
        ratios = sharpe(result.equity.pct_change()[1:] - 0.02 / periods, periods)
        table = result.to_frame()
        np.testing.assert_allclose(table["sharpe"], ratios)
        np.testing.assert_allclose(table["difference"], ratios - ratios["equal"], atol=1e-12)
        assert (table["sharpe_low"] < table["sharpe"]).all() and (
            table["sharpe"] < table["sharpe_high"]
        ).all()

    def test_the_difference_is_paired(self):
        row = backtest({"x": holding(0.5, 0.5), "y": holding(0.5, 0.49)}, prices())["y"]
        assert 0 < row["difference_high"] - row["difference"] < (row["sharpe_high"] - row["sharpe"]) / 20

    def test_each_strategy_can_trade_at_its_own_pace(self):
        policies = {"daily": baselines.equal_weight, "weekly": baselines.equal_weight}
        result = backtest(policies, prices(), rebalance_every={"weekly": 5})
        traded = {name: np.flatnonzero(one.frame["turnover"]) for name, one in result.backtests.items()}
        assert traded["daily"].tolist() == [*range(89)] and traded["weekly"].tolist() == [*range(0, 89, 5)]
        with pytest.raises(ValueError, match="a key of rebalance_every must be one of 'daily', 'weekly'"):
            backtest(policies, prices(), rebalance_every={"monthly": 21})

    def test_baselines_are_spared_wrappers_that_take_other_actions(self):
        policies = {"rescaled": lambda _: torch.tensor([[1.0, 1.0, -1.0]]), "equal": baselines.equal_weight}
        result = backtest(policies, prices(), wrappers=[lambda env: sekai.tensor.RescaleAction(env, -1, 1)])
        np.testing.assert_allclose(result.equity["rescaled"], result.equity["equal"])

    def test_a_wiped_out_account_stays_at_zero_and_has_no_interval(self):
        data = prices().iloc[:, 0] * np.where(np.arange(120) < 80, 1, 3)
        result = backtest({"long": baselines.buy_and_hold, "short": baselines.always_short}, data)
        assert result.equity["short"].iloc[49] > 0 and (result.equity["short"].iloc[50:] == 0).all()
        assert math.isnan(result["short"]["sharpe_low"]) and math.isfinite(result["long"]["sharpe_low"])
        assert "short was wiped out at 2020-04-22" in repr(result)
        assert json.loads(json.dumps(result.to_dict()))["strategies"]["short"]["sharpe_low"] is None

    def test_cash_has_a_sharpe_ratio_of_zero_and_no_doubt_about_it(self):
        row = backtest([baselines.equal_weight, baselines.all_cash], prices(), cash_rate=0.05)["all_cash"]
        assert row[["sharpe", "sharpe_low", "sharpe_high"]].tolist() == [0, 0, 0]

    def test_a_rate_that_changes_is_taken_off_row_by_row(self):
        data = finance.MarketData(prices(), exogenous={"bills": np.where(np.arange(120) < 70, 0, 0.5)})
        result = backtest([baselines.equal_weight, baselines.all_cash], data, cash_rate="bills")
        assert result["all_cash"][["sharpe", "sharpe_low", "sharpe_high"]].tolist() == [0, 0, 0]
        returns = result.equity.pct_change()[1:]
        excess = returns["equal_weight"] - returns["all_cash"]
        assert result["equal_weight"]["sharpe"] == approx(sharpe(excess, result.periods_per_year))

    def test_an_account_that_a_wrapper_cuts_short_is_not_compared(self):
        with pytest.raises(ValueError, match="ended after 10 of 89 rows"):
            backtest([holding(1, 0)], prices(), wrappers=[lambda env: sekai.tensor.TimeLimit(env, 10)])

    def test_too_few_rows_give_no_bound(self):
        assert backtest([holding(1, 0)], prices(40)).to_frame()["sharpe_high"].item() == math.inf


def test_a_backtests_memory_does_not_grow_while_it_runs():
    network, in_use, rows = torch.nn.Linear(3, 3).double(), np.zeros(870), iter(range(870))

    def policy(observation):
        in_use[next(rows)] = tracemalloc.get_traced_memory()[0]
        return network(observation["weights"]).softmax(1)

    tracemalloc.start()
    try:
        backtest(policy, prices(901))
    finally:
        tracemalloc.stop()
    assert in_use[-100:].min() - in_use[100:200].min() < 670 * 24  # less than one Python float a row


class TestWalkForward:
    @pytest.mark.parametrize("expanding", [False, True])
    def test_the_folds_and_the_account_against_a_plain_loop(self, expanding):
        data, seen = prices(), []

        def train(part, seed):
            seen.append(part)
            return the_winner(part, seed)

        result = walk(train, expanding=expanding, transaction_cost=0.01)
        stops = [50, 70, 90, 110]  # the last fold is short
        assert [(len(part), part.timestamps[-1]) for part in seen] == [
            (stop if expanding else 50, data.index[stop - 1]) for stop in stops
        ]
        assert result.retrained.tolist() == [data.index[stop - 1] for stop in stops]

        equity, held, table = [1.0], None, data.to_numpy()
        for row in range(49, 119):
            stop = max(stop for stop in stops if stop - 1 <= row)
            asset = np.argmax(table[stop - 1] / table[0 if expanding else stop - 50])
            turnover = 1 if held is None else 2 * (asset != held)
            equity.append(equity[-1] * (1 - 0.01 * turnover) * table[row + 1, asset] / table[row, asset])
            held = asset
        np.testing.assert_allclose(result.equity["policy"], equity)
        assert list(result.equity.index) == list(data.index[49:])
        assert result.baseline == "equal_weight" and list(result.equity) == ["policy", "equal_weight"]

    def test_training_parts_keep_their_warm_up_and_nothing_later(self):
        data, seen = finance.MarketData(prices(), warmup=10), []
        result = walk(lambda part, seed: seen.append(part) or holding(1, 0), data, test_size=40)
        assert [(len(part), part.warmup) for part in seen] == [(60, 10), (60, 10)]
        assert result.equity.index[0] == seen[0].timestamps[-1]
        assert not np.shares_memory(seen[0].prices, data.prices)

    def test_each_seed_has_an_account_and_the_table_their_spread(self):
        result = walk({"winner": the_winner}, seeds=[1, 5, 9], baselines={"a": holding(1, 0)}, cash_rate=0.0)
        columns = [f"winner (seed {seed})" for seed in (1, 5, 9)]
        assert list(result.equity) == [*columns, "a"]
        ratios, row = (
            sharpe(result.equity[columns].pct_change()[1:], result.periods_per_year),
            result["winner"],
        )
        assert row[["sharpe", "seed_std", "seed_min", "seed_max", "seeds"]].tolist() == approx(
            [ratios.mean(), ratios.std(), ratios.min(), ratios.max(), 3]
        )
        assert ratios.std() > 0 and "over seeds" in repr(result) and "in 4 folds" in repr(result)
        assert len(result.plot().axes[0].lines) == 4 + 1  # and the marks of the folds

    def test_each_policy_sees_rows_through_its_own_statistics_and_no_later_row_matters(self):
        def run(data):
            observed, expected = [], []

            def train(part, seed):
                env = sekai.make_tensor(
                    "Portfolio-v0", 4, data=part, lookback=3, episode_length=10, compile=False
                )
                env = sekai.tensor.NormalizeObservation(env)
                env.reset(seed=seed)
                env.step(env.sample_action())
                moments, returns = env.obs_rms["returns"], torch.tensor(part.log_returns()[-3:])
                expected.append(((returns - moments.mean) / (moments.var + 1e-8).sqrt(), len(observed)))

                def policy(observation):
                    observed.append(observation["returns"][0])
                    return torch.cat([observed[-1][-1], torch.zeros(1)]).softmax(0)[None]

                return policy, env.statistics()

            result = walk(train, data, wrappers=[sekai.tensor.NormalizeObservation])
            for first, place in expected:
                torch.testing.assert_close(observed[place], first)
            return result.equity["policy"]

        changed = prices()
        changed.iloc[85:] *= np.linspace(1.5, 3, 35)[:, None]
        ours, theirs = run(prices()), run(changed)
        assert ours.iloc[:36].equals(theirs.iloc[:36]) and ours.iloc[36] != theirs.iloc[36]

    def test_a_frame_stack_holds_normalised_frames_from_the_first_row_on(self):
        env = sekai.tensor.NormalizeObservation(sekai.make_tensor("Portfolio-v0", 9, n_assets=2, lookback=3))
        env.reset(seed=0)
        seen = []

        def policy(observation):
            seen.append(observation["returns"][0])
            return torch.ones(1, 3)

        wrappers = [sekai.tensor.NormalizeObservation, lambda env: sekai.tensor.FrameStackObservation(env, 2)]
        walk(lambda data, seed: (policy, env.statistics()), wrappers=wrappers)
        moments, returns = env.obs_rms["returns"], torch.tensor(finance.MarketData(prices()).log_returns())
        for decision, rows in ((0, (49, 49)), (20, (68, 69))):  # the first, and the one at a seam
            raw = torch.stack([returns[row - 2 : row + 1] for row in rows])
            torch.testing.assert_close(seen[decision], (raw - moments.mean) / (moments.var + 1e-8).sqrt())

    def test_a_normaliser_without_statistics_is_pointed_out(self):
        with pytest.warns(UserWarning, match="return .policy, env.statistics"):
            walk(the_winner, wrappers=[sekai.tensor.NormalizeObservation])

    def test_training_may_use_gradients(self):
        def train(part, seed):
            weight = torch.ones(1, requires_grad=True)
            (weight * 2).sum().backward()
            return holding(weight.grad.item() / 4, 0)

        assert walk(train).backtests["policy"].weights["a"].iloc[:-1].tolist() == approx([0.5] * 70)

    def test_progress_names_the_fold_on_a_terminal_only(self, capsys, monkeypatch):
        walk(the_winner, progress=True)
        assert capsys.readouterr().err == ""
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        walk(the_winner, progress=True)
        assert "policy, seed 0, fold 4 of 4" in capsys.readouterr().err

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"train_size": 120}, "leaves no row to test on"),
            ({"train_size": 20, "lookback": 30}, "first decision falls on row 19.*none before row 30"),
            ({"test_size": 0}, "test_size must be at least 1"),
            ({"seeds": [1, 1]}, "distinct seeds"),
            ({"seeds": range(10**10)}, "beyond the limit of 10,000"),
            ({"seeds": 0}, "seeds must be at least 1"),
            ({"baseline": "best"}, "baseline must be one of 'policy', 'equal_weight'"),
            ({"baselines": {"policy": holding(1, 0)}}, "names both"),
            ({"baselines": [baselines.twap]}, "twap is a baseline for"),
            ({"seeds": itertools.count()}, "beyond the limit of 10,000"),
            ({"episode_length": 0}, "episode_length must be"),
        ],
    )
    def test_bad_input_is_refused_before_any_training(self, options, message):
        with pytest.raises(ValueError, match=message):
            walk(lambda data, seed: pytest.fail("it trained"), **options)

    def test_what_train_returns_is_checked(self):
        with pytest.raises(ValueError, match="as train returned it.*got None"):
            walk(lambda data, seed: None)
        with pytest.raises(ValueError, match="wrappers hold no NormalizeObservation"):
            walk(lambda data, seed: (holding(1, 0), {}))


def returns_with_memory(rng, rows, paths):
    """(rows, paths, 2): AR(1) of 0.2 on GARCH shocks, correlated by 0.8. Each has a deviation of 1%."""
    variance, last, steps = np.ones((paths, 1)), np.zeros((paths, 2)), []
    for _ in range(rows + 100):
        shock = np.sqrt(variance) * rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], paths)
        variance, last = 0.05 + 0.1 * shock[:, :1] ** 2 + 0.85 * variance, 0.2 * last + shock
        steps.append(last)
    return np.array(steps[100:]) * math.sqrt(1 - 0.2**2) * 0.01


@pytest.mark.slow
@pytest.mark.parametrize("rows", [250, 1000])
def test_the_intervals_cover_the_true_ratio_and_difference(rows):
    paths, means = 400, np.array([0.0008, 0.0003])
    truth, covered = means / 0.01 * math.sqrt(252), []
    for returns in (returns_with_memory(np.random.default_rng(0), rows, paths) + means).swapaxes(0, 1):
        bootstrap, errors = SharpeBootstrap(returns, 252), returns.mean(0) / returns.std(0) * 252**0.5 - truth
        first, second = bootstrap.sharpe_ratios.T
        margins = [bootstrap.margin(resampled, 0.95) for resampled in (first, first - second)]
        covered.append([abs(errors[0]) < margins[0], abs(errors[0] - errors[1]) < margins[1]])
    # Three standard errors of 400 paths. Resampling single rows would cover 89%.
    assert np.mean(covered, 0) == approx([0.95, 0.95], abs=0.033)


def test_the_interval_of_independent_returns_is_the_textbooks():
    returns = np.random.default_rng(0).normal(0.0005, 0.01, (4000, 1))
    bootstrap = SharpeBootstrap(returns, 252)
    textbook = 1.96 * math.sqrt((1 + 0.05**2 / 2) / 4000 * 252)  # Lo (2002)
    assert bootstrap.margin(bootstrap.sharpe_ratios[:, 0], 0.95) == approx(textbook, rel=0.12)
