import numpy as np
import pytest

import sekai
from sekai.finance import MarketData
from sekai.finance._record_performance import RecordPerformance
from sekai.finance.metrics import PnLSummary


class Scripted(sekai.Env):
    def __init__(self, *infos):
        self.infos = infos

    def reset(self, *, seed=None, options=None):
        self.row = 0
        return sekai.ResetResult(0, self.infos[0])

    def step(self, action):
        self.row += 1
        return sekai.StepResult(0, 0.0, False, self.row == len(self.infos) - 1, self.infos[self.row])


def play(env, policy=lambda: 0, seed=0):
    results = [env.reset(seed=seed)]
    while not results[-1].done:
        results.append(env.step(policy()))
    assert not any("performance" in result.info for result in results[:-1])
    return [result.info for result in results]


def test_a_scripted_account():
    inner = Scripted({"nav": 100}, {"nav": 90, "fee": 1}, {"nav": 72, "fee": 2})
    env = RecordPerformance(inner, periods_per_year=1, equity_key="nav", cost_key="fee")
    assert (env.last_summary, env.summary()) == (None, {})
    summary = play(env)[-1]["performance"]
    assert summary.sharpe_ratio == pytest.approx(-2.1213, abs=5e-5)
    assert summary.total_cost == 3
    assert "mean_turnover" not in env.summary()
    assert "performance" not in inner.infos[-1]
    with pytest.raises(sekai.ResetRequired):
        env.step(0)


@pytest.mark.parametrize("name", ["Trading-v0", "Portfolio-v0"])
def test_ledger_markets(name):
    env = RecordPerformance(sekai.make(name, episode_length=12), deque_size=2, risk_free=0.05)
    env.action_space.seed(0)
    env.reset(seed=9)
    env.step(env.action_space.sample())
    totals = []
    for seed in range(3):
        infos = play(env, env.action_space.sample, seed)
        equity = np.array([info["equity"] for info in infos])
        excess, summary = equity[1:] / equity[:-1] - 1 - 0.05 / 252, infos[-1]["performance"]
        assert summary is env.last_summary
        assert summary.n_periods == 12
        assert summary.sharpe_ratio == pytest.approx(excess.mean() / excess.std(ddof=1) * 252**0.5)
        assert summary.total_cost == pytest.approx(sum(info["cost"] for info in infos))
        assert summary.mean_turnover == pytest.approx(sum(info["turnover"] for info in infos) / 12)
        totals.append(equity[-1] - 1)
    assert env.summary()["total_return"] == pytest.approx(np.mean(totals[1:]))
    assert {type(value) for value in env.summary().values()} == {float}


@pytest.mark.parametrize("pnl_key", [None, "wealth"])
def test_market_making(pnl_key):
    env = RecordPerformance(sekai.make("MarketMaking-v0", max_episode_steps=30), pnl_key=pnl_key)
    infos = play(env, env.unwrapped.avellaneda_stoikov_action)
    pnl, summary = np.diff([info["wealth"] for info in infos]), infos[-1]["performance"]
    assert isinstance(summary, PnLSummary)
    assert summary.total_pnl == pytest.approx(infos[-1]["wealth"])
    assert summary.sharpe_ratio == pytest.approx(pnl.mean() / pnl.std(ddof=1) / infos[0]["dt"] ** 0.5)


def test_a_short_last_step_does_not_set_the_year():
    env = RecordPerformance(sekai.make("LimitOrderBook-v0", session_length=40.01, decision_interval=4))
    infos = play(env, lambda: [1, 1, 1])
    pnl = np.diff([info["wealth"] for info in infos])
    assert infos[-1]["dt"] == pytest.approx(0.01) and pnl.sum() != 0
    assert infos[-1]["performance"].sharpe_ratio == pytest.approx(pnl.mean() / pnl.std(ddof=1) / 2)


def test_a_wipe_out():
    env = RecordPerformance(sekai.make("Trading-v0", prices=[1, 1, 3, 3], lookback=1, episode_length=2))
    summary = play(env, lambda: 0)[-1]["performance"]
    assert (summary.n_periods, summary.total_return, summary.max_drawdown) == (1, -1, 1)


def test_weekly_and_daily_rows_agree_on_volatility():
    prices = np.exp(np.random.default_rng(0).normal(0, 0.2 / 261**0.5, 1001).cumsum())
    dates = np.busday_offset("2015-01-05", np.arange(1001))
    for every in (1, 5):
        data = MarketData(prices[::every], timestamps=dates[::every])
        env = RecordPerformance(
            sekai.make("Trading-v0", prices=data, lookback=1, episode_length=len(data) - 2)
        )
        summary = play(env, lambda: 2)[-1]["performance"]
        assert summary.annualized_volatility == pytest.approx(0.2, rel=0.1)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="info\\['equity'\\].*implementation_shortfall"):
        RecordPerformance(sekai.make("OptimalExecution-v0")).reset()
    account = Scripted({"equity": 1, "wealth": 0}, {"equity": 1, "wealth": np.nan})
    for options, message in [
        ({"equity_key": "nav"}, "equity_key"),
        ({"cost_key": "fee"}, "cost_key"),
        ({"pnl_key": "wealth"}, "info\\['wealth'\\] must be a finite"),
        ({"pnl_key": 3}, "pnl_key"),
        ({"periods_per_year": 0}, "periods_per_year"),
        ({"deque_size": 0}, "deque_size"),
    ]:
        with pytest.raises(ValueError, match=message):
            play(RecordPerformance(account, **options))


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({}, 0.05),
        ({"periods_per_year": 12}, 0.05 * 12 / 252),
        ({"risk_free": 0.0}, 0),
        ({"risk_free": 0.02}, 0.02),
    ],
)
def test_ratios_are_above_the_cash_rate(options, rate):
    prices = np.exp(np.random.default_rng(0).normal(0, 0.02, 42).cumsum())
    market = sekai.make("Market-v0", data=prices, lookback=1, episode_length=40, cash_rate=0.05)
    infos = play(RecordPerformance(market, **options), lambda: np.array([0.05, 0.95]))
    equity, summary = np.array([info["equity"] for info in infos]), infos[-1]["performance"]
    periods = options.get("periods_per_year", 252)
    excess = equity[1:] / equity[:-1] - 1 - rate / periods
    annual = excess.mean() * periods**0.5
    assert summary.sharpe_ratio == pytest.approx(annual / excess.std(ddof=1))
    assert summary.sortino_ratio == pytest.approx(annual / np.mean(excess.clip(max=0) ** 2) ** 0.5)
    gain = equity[-1] ** (periods / 40) - (1 + rate / periods) ** periods
    assert summary.calmar_ratio == pytest.approx(gain / (1 - equity / np.maximum.accumulate(equity)).max())


def test_an_account_that_never_falls_can_still_trail_the_rate():
    env = RecordPerformance(Scripted(*({"equity": 1.0} for _ in range(3))), risk_free=0.02)
    assert play(env)[-1]["performance"].calmar_ratio == -np.inf


@pytest.mark.parametrize("key", ["equity", "wealth"])
def test_a_steady_account_in_float32_has_no_sharpe_ratio(key):
    env = RecordPerformance(Scripted(*({key: np.float32(1.0001**step)} for step in range(50))))
    assert play(env)[-1]["performance"].sharpe_ratio == 0
