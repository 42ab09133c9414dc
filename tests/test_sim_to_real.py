"""examples/sim_to_real.py at a small size, on made-up prices."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import sekai
from sekai.finance import GARCH, GBM

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "sim_to_real.py"))
SMALL = ["--iterations", "2", "--envs", "4", "--test-episodes", "8"]
SPLIT = 210  # the first held-out row of 300


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(prices, *arguments):
        if prices is not None:
            prices.to_csv(tmp_path / "closes.csv")
            arguments = ("--prices", tmp_path / "closes.csv", *arguments)
        monkeypatch.setattr(sys, "argv", ["sim_to_real.py", *SMALL, *map(str, arguments)])
        return EXAMPLE["main"]()

    return run


def closes(rows=300, drift=0.0):
    moves = np.random.default_rng(0).normal(drift, 0.01, (rows, 3))
    return pd.DataFrame(100 * np.exp(moves.cumsum(0)), pd.bdate_range("2020", periods=rows), ["A", "B", "C"])


def means(printed):
    rows = [line.split() for line in printed.splitlines()]
    return {row[0]: float(row[1]) for row in rows if row[2:3] == ["±"]}


def numbers(policy):
    return torch.nn.utils.parameters_to_vector(policy.parameters()).tolist(), policy.usual_move


@pytest.mark.slow
def test_held_out_rows_change_neither_policy_and_a_training_row_changes_both(run, capsys):
    later, earlier = closes(), closes()
    later.iloc[SPLIT:] *= np.exp(np.random.default_rng(1).normal(0, 0.1, (300 - SPLIT, 3)))
    later.iloc[SPLIT:, 0] = np.nan
    later.index = later.index[:SPLIT].append(pd.date_range("2021", periods=300 - SPLIT, freq="W"))
    earlier.iloc[SPLIT - 1] *= 1.05

    original, first = run(closes()), means(capsys.readouterr().out)
    with_later, second = run(later), means(capsys.readouterr().out)
    with_earlier = run(earlier)
    for name in ("history", "simulation"):
        assert numbers(with_later[name]) == numbers(original[name])
        assert second[name] != first[name]
        assert numbers(with_earlier[name])[0] != numbers(original[name])[0]


def test_the_report_covers_the_held_out_rows_alone(run, capsys):
    prices = closes()
    # Every held-out row gains 0.1%, so any earlier return would show in the report.
    prices.iloc[SPLIT:] = np.outer(1.001 ** np.arange(300 - SPLIT), 1.5 * prices.iloc[SPLIT - 1])
    run(prices, "--cost", 0.002)
    scores = means(capsys.readouterr().out)
    assert scores["equal_weight"] == pytest.approx(np.log(1.001**63 * 0.998), abs=1e-5)
    assert 0 < scores["history"] < scores["equal_weight"] and 0 < scores["simulation"] < 0.063


@pytest.mark.slow
@pytest.mark.parametrize(("drift", "share"), [(0.004, 1), (-0.004, 0)])
def test_both_policies_learn_to_hold_what_rises_and_shun_what_falls(run, capsys, drift, share):
    run(closes(drift=drift), "--iterations", 15)
    scores = means(capsys.readouterr().out)
    for name in ("history", "simulation"):
        assert scores[name] / scores["equal_weight"] == pytest.approx(share, abs=0.15)


def listings():
    prices = closes()
    prices.iloc[:100, 0] = prices.iloc[[150, 250], 0] = np.nan  # listed late, with two holidays
    prices.iloc[100:220, 1] = prices.iloc[:60, 1] = np.nan  # too few rows to be fitted
    prices["C"] = 1.0
    return prices


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*counts as delisted")
@pytest.mark.parametrize(
    ("prices", "trained", "tested"),
    [(listings(), 1, 3), (closes(214)[["A"]], 1, 1), (None, 10, 10)],
    ids=["listings", "one short asset", "no file"],
)
def test_it_trains_on_the_assets_that_can_be_fitted_and_tests_on_all(run, capsys, prices, trained, tested):
    run(prices)
    printed = capsys.readouterr().out
    early, late = printed.splitlines()[:2]
    assert f"n_assets={trained}," in early and f"n_assets={tested}," in late
    scores = means(printed)
    assert np.isfinite([scores["history"], scores["simulation"]]).all() and scores["simulation"] != 0


def test_the_draws_surround_the_datas_drift_and_variance_and_stay_stationary():
    early = GARCH(1e-7, [0.08, 0.0], [0.9199, 0.0], mu=0.1).history(1000, seed=0)
    market = sekai.make_tensor("Market-v0", 2000, model=EXAMPLE["around_the_fit"](early), lookback=1)
    drawn = {
        name: values.double().numpy() for name, values in market.reset(seed=0)["info", "parameters"].items()
    }
    room, fit = 1 - drawn["alpha"] - drawn["beta"], GBM.fit(early)
    assert room.min() > 0
    variance = drawn["omega"] / room / np.diff(np.log(early.prices), axis=0).var(0)
    np.testing.assert_allclose(np.median(variance, 0), 1, atol=0.15)
    errors = (drawn["mu"] - fit.mu) / (fit.sigma / np.sqrt(999 / 252))
    np.testing.assert_allclose([errors.min(0), errors.max(0)], [[-2, -2], [2, 2]], atol=0.02)


@pytest.mark.parametrize(
    ("prices", "message"),
    [
        (closes(213), "it has 213 rows, and training and testing need 214"),
        (0 * closes() + 5, "no price moves 50 times in the 210 rows for training"),
    ],
    ids=["short", "constant"],
)
def test_prices_that_cannot_be_used_get_one_line(run, capsys, prices, message):
    with pytest.raises(SystemExit) as stopped:
        run(prices)
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 1 and line.endswith(message)
