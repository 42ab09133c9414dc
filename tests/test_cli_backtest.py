"""`sekai backtest`, against plain arithmetic and against the library."""

import json
import sys
import warnings

import numpy as np
import pandas as pd
import pytest

import sekai
from sekai.baselines._classic import classic_strategies
from sekai.cli import main
from sekai.finance import MarketData

ROWS = 70
DATES = pd.bdate_range("2021-01-04", periods=ROWS, name="date")
MOVES = np.random.default_rng(0).normal(0, [0.01, 0.02, 0.03], (ROWS, 3))
PRICES = pd.DataFrame(100 * np.exp(MOVES.cumsum(0)), DATES, ["AAA", "BBB", "CCC"])
CLASSIC = ["equal_weight", "inverse_volatility", "min_variance", "risk_parity", "top_momentum"]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(options, prices=PRICES):
        prices.to_csv("prices.csv")
        return main(f"backtest --prices prices.csv {options}".split()), *capsys.readouterr()

    return run


def results(run, options, prices=PRICES):
    status, out, err = run(f"{options} --json", prices)
    assert (status, err) == (0, "")
    return json.loads(out)


def sharpe(returns, rate=0.0):
    year = MarketData(PRICES).periods_per_year  # more than 252, as these dates have no holidays
    return (returns.mean() - rate / year) / returns.std() * year**0.5


@pytest.mark.parametrize("window", [5, 40])
def test_all_start_once_the_window_is_full(run, window):
    found = results(run, f"--window {window} --set transaction_cost=0 --risk-free 0.04")
    assert list(found["strategies"]) == CLASSIC and found["baseline"] == "equal_weight"
    assert (found["start"], found["periods"]) == (str(DATES[window].date()), ROWS - 1 - window)
    returns = PRICES.pct_change()
    inverse = 1 / returns.rolling(window).std().shift()
    by_hand = {"equal_weight": returns.mean(axis=1), "inverse_volatility": (inverse * returns).sum(axis=1)}
    by_hand["inverse_volatility"] /= inverse.sum(axis=1)
    for name, earned in by_hand.items():
        assert found["strategies"][name]["sharpe"] == pytest.approx(sharpe(earned[window + 1 :], 0.04), 1e-5)


def test_the_options_reach_the_library(run):
    options = "--rebalance-every 7 --market Market-v0 --baseline min_variance --set transaction_cost=0.01"
    found = results(run, f"--window 40 {options}")
    expected = sekai.backtest(
        classic_strategies(40),
        MarketData(PRICES, warmup=40),
        market="Market-v0",
        baseline="min_variance",
        rebalance_every=7,
        transaction_cost=0.01,
    ).to_dict()
    assert found["market"] == "Market-v0"
    for name in CLASSIC:
        assert found["strategies"][name] == pytest.approx(expected["strategies"][name], abs=1e-9)


def test_an_own_policy_keeps_the_markets_lookback(run, tmp_path):
    (tmp_path / "first_asset.py").write_text(
        "def first(observation):\n"
        "    assert observation['returns'].shape == (1, 30, 3)\n"
        "    return [[1.0, 0.0, 0.0, 0.0]]"
    )
    found = results(run, "--window 5 --set transaction_cost=0 --policy first_asset.py:first")
    del sys.modules["first_asset"]
    assert list(found["strategies"]) == ["first", *CLASSIC] and found["baseline"] == "equal_weight"
    assert found["strategies"]["first"]["sharpe"] == pytest.approx(sharpe(PRICES["AAA"].pct_change()[31:]))


def test_one_asset_gets_the_baselines_of_trading(run):
    found = results(run, "--window 10 --set transaction_cost=0", PRICES[["BBB"]])
    assert list(found["strategies"]) == ["buy_and_hold", "momentum", "flat", "always_short"]
    held = sharpe(PRICES["BBB"].pct_change()[11:])
    assert found["strategies"]["buy_and_hold"]["sharpe"] == pytest.approx(held)


def test_an_asset_may_list_late(run):
    prices = PRICES.copy()
    prices.iloc[:50, 2] = np.nan
    found = results(run, "--window 40 --set transaction_cost=0", prices)
    earned = prices.pct_change(fill_method=None).mean(axis=1)[41:]
    assert found["market"] == "Market-v0"
    assert found["strategies"]["equal_weight"]["sharpe"] == pytest.approx(sharpe(earned))


def test_the_opens_are_read_for_a_fill_at_the_next_open(run):
    overnight = np.random.default_rng(1).normal(1, 0.005, ROWS)
    bars = pd.DataFrame({"Open": PRICES["AAA"].shift().bfill() * overnight, "Close": PRICES["AAA"]})
    found = results(run, "--set fill=next_open --set transaction_cost=0", bars)
    earned = bars["Close"].pct_change()[31:]
    earned.iloc[0] = bars["Close"].iloc[31] / bars["Open"].iloc[31] - 1  # bought at that day's open
    assert found["strategies"]["buy_and_hold"]["sharpe"] == pytest.approx(sharpe(earned))


def test_reading_options_apply(run):
    day_first = PRICES.set_axis(DATES.strftime("%d/%m/%Y"))[:7]
    assert results(run, "--window 2 --read dayfirst=True", day_first)["start"] == "2021-01-06"


def test_a_short_file_halves_the_window_and_says_so(run, monkeypatch):
    def show(message, *where):  # as Python does, where pytest is not recording
        sys.stderr.write(warnings.formatwarning(message, *where[:3]))

    with warnings.catch_warnings(action="always"):
        monkeypatch.setattr(warnings, "showwarning", show)
        status, out, err = run("")
    assert status == 0 and str(DATES[34].date()) in out and all(name in out for name in CLASSIC)
    assert err == "sekai: warning: the prices have only 70 rows, so the window is 34; --window sets another\n"


def test_a_terminal_shows_progress(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    status, out, err = run("--window 60 --json")
    assert status == 0 and json.loads(out) and "/45" in err


@pytest.mark.slow
def test_a_picture_is_saved(run, tmp_path):
    assert run("--window 40 --plot study.png")[0] == 0
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "prices", "cause"),
    [
        ("--window 68", PRICES, "70 rows, but a window of 68 needs 71"),
        ("", PRICES[:4], "4 rows"),
        ("", PRICES[["AAA"]][:20], "lookback of 30"),
        ("--window 1", PRICES, "--window"),
        ("--window 9 --set lookback=8", PRICES[["AAA"]], "--set lookback"),
        ("--rebalance-every 0", PRICES, "--rebalance-every"),
        ("--rebalance-every 2 --set rebalance_every=3", PRICES, "--set rebalance_every"),
        ("--window 9 --set colour=red", PRICES, "colour"),
        ("--window 9 --set transaction_cost=-1", PRICES, "transaction_cost"),
        ("--window 9 --set episode_length=0", PRICES, "episode_length"),
        ("--window 9 --set fill=next_open", PRICES, "'open'"),
        ("--window 9 --market Portfolo-v0", PRICES, "'Portfolio-v0'"),
        ("--window 9 --market MarketMaking-v0", PRICES, "price history"),
        ("--window 9 --baseline nobody", PRICES, "min_variance"),
        ("--policy nowhere:act", PRICES, "nowhere"),
        ("--plot study.abacus", PRICES, ".png"),
        ("--prices missing.csv", PRICES, "missing.csv"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(run, options, prices, cause):
    status, out, err = run(options, prices)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err
