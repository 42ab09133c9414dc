import math
import statistics
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from sekai.finance import metrics as m

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
RETURNS = np.random.default_rng(0).normal(0.001, 0.02, (50, 3)).round(3)


def plain_summary(returns, periods, risk_free):
    equity = peak = 1
    drawdown = 0
    for r in returns:
        equity *= 1 + r
        peak = max(peak, equity)
        drawdown = max(drawdown, 1 - equity / peak)
    n, mean, std = len(returns), statistics.mean(returns), statistics.stdev(returns)
    annual = equity ** (periods / n) - 1
    cutoff = statistics.quantiles(map(Fraction, returns), n=10, method="inclusive")[0]  # exact at a tie
    return {
        "n_periods": n,
        "total_return": equity - 1,
        "annualized_return": annual,
        "annualized_volatility": std * periods**0.5,
        "sharpe_ratio": (mean - risk_free / periods) / std * periods**0.5,
        "sortino_ratio": mean / (sum(r * r for r in returns if r < 0) / n) ** 0.5 * periods**0.5,
        "max_drawdown": drawdown,
        "calmar_ratio": annual / drawdown,
        "value_at_risk": -float(cutoff),
        "conditional_value_at_risk": -statistics.mean(sorted(returns)[: (len(returns) - 1) // 10 + 1]),
        "hit_rate": sum(r > 0 for r in returns) / sum(r != 0 for r in returns),
        "mean_turnover": statistics.mean(map(abs, returns)),
        "total_cost": sum(r * r for r in returns),
    }


def test_every_metric_against_a_loop():
    def summarize(r):
        return m.performance_summary(r, 52, risk_free=0.03, level=0.9, turnover=np.abs(r), costs=np.square(r))

    together = summarize(pd.DataFrame(RETURNS))
    for column, returns in enumerate(RETURNS.T.tolist()):
        expected, alone = plain_summary(returns, 52, 0.03), summarize(returns)
        assert alone.as_dict() == pytest.approx(expected)
        assert list(alone.as_dict()) == list(expected)
        assert {type(value) for value in alone[1:]} == {float}
        assert_allclose([values[column] for values in together[1:]], alone[1:])


def test_two_losses():
    returns = m.returns_from_equity([100, 90, 72])
    assert m.sharpe_ratio(returns, periods_per_year=1) == pytest.approx(-2.1213, abs=5e-5)
    assert m.sharpe_ratio(returns) == pytest.approx(-(4.5**0.5) * 252**0.5)
    assert m.sortino_ratio(returns, 1, target=-0.1) == pytest.approx(-(0.5**0.5))
    assert_allclose(m.equity_curve(returns, 100), [100, 90, 72])
    assert_allclose(m.drawdown_series(returns), [0, 0.1, 0.28])


def test_wipe_out():
    returns = m.returns_from_equity([1, 2, 0, 0])
    assert_array_equal(returns, [1, -1, 0])
    assert_array_equal(m.drawdown_series(returns), [0, 0, 1, 1])
    summary = m.performance_summary(returns)
    assert (summary.total_return, summary.annualized_return, summary.calmar_ratio) == (-1, -1, -1)
    assert summary.hit_rate == 0.5


@pytest.mark.parametrize(
    "returns", [[0.01], [0.0] * 3, np.full(5000, 0.1), m.returns_from_equity(1.0001 ** np.arange(500))]
)
def test_no_risk(returns):
    summary = m.performance_summary(returns, risk_free=0.02)
    assert (summary.sharpe_ratio, summary.annualized_volatility, summary.max_drawdown) == (0, 0, 0)
    assert summary.sortino_ratio == summary.calmar_ratio == math.inf
    assert math.isnan(summary.mean_turnover)


def test_extremes():
    assert m.sharpe_ratio([-1e-10, -2e-10], 1) == pytest.approx(-(4.5**0.5))
    assert m.annualized_return([0.01], 3e7) == math.inf
    assert m.max_drawdown([9.0] * 400 + [-0.5]) == pytest.approx(0.5)


def test_pnl_summary():
    assert m.pnl_summary([-2, 0, 5, -3, 5], 4) == pytest.approx((5, 5, 1, 14.5**0.5, 2 / 14.5**0.5, 3, 0.5))
    assert_array_equal(m.pnl_summary([[-2, 1], [-1, 1]]).max_drawdown, [3, 0])
    steady = np.diff(1e9 + 0.1 * np.arange(50))
    assert m.pnl_summary(steady, scale=1e9).sharpe_ratio == 0 < m.pnl_summary(steady).sharpe_ratio


@pytest.mark.parametrize("name", [name for name in m.__all__ if name.islower()])
@pytest.mark.parametrize("bad", [[1, np.nan], [[1, 1], [1, np.inf]], [], 0.1, ["a", "b"]])
def test_bad_series_is_refused(name, bad):
    with pytest.raises(ValueError, match="(returns|equity|pnl) must"):
        getattr(m, name)(bad, *([[0.1, 0.2]] if name == "deflated_sharpe_ratio" else []))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: m.total_return([0, -1.5]), "at least -1.*row 1"),
        (lambda: m.sharpe_ratio([0.1], 0), "periods_per_year"),
        (lambda: m.value_at_risk([0.1], 95), "level"),
        (lambda: m.equity_curve([0.1], 0), "initial"),
        (lambda: m.returns_from_equity([1, -1]), "negative"),
        (lambda: m.returns_from_equity([0, 0]), "start above 0"),
        (lambda: m.returns_from_equity([1, 0, 1]), "stay at 0"),
        (lambda: m.performance_summary([0.1], costs=[1, 2]), "costs must have the shape"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


CASH = (1 + 0.03 / 252) ** np.arange(400)
NARROW = CASH.astype(np.float32)


@pytest.mark.parametrize(
    "returns",
    [
        m.returns_from_equity(NARROW),
        m.returns_from_equity(NARROW.tolist()),
        m.returns_from_equity(torch.tensor(1e8 * NARROW)),
        NARROW[1:] / NARROW[:-1] - 1,
        torch.tensor(np.diff(NARROW) / NARROW[:-1]),
        pd.Series(NARROW).pct_change().dropna(),
    ],
)
def test_the_rounding_of_float32_cash_is_no_risk(returns):
    summary = m.performance_summary(returns)
    assert (m.sharpe_ratio(returns), summary.sharpe_ratio, summary.annualized_volatility) == (0, 0, 0)
    assert summary.total_return == pytest.approx(CASH[-1] - 1, rel=1e-4)
    assert m.sortino_ratio(returns, target=0.03 / 252) == math.inf
    assert m.sortino_ratio(returns, target=0.04 / 252) == pytest.approx(-(252**0.5))


def test_small_risk_in_float32_is_still_risk():
    usual = m.sharpe_ratio(RETURNS[:, 0])
    assert m.sharpe_ratio((1e-8 * RETURNS[:, 0]).astype(np.float32)) == pytest.approx(usual, rel=1e-5)
    risky = 1e-4 * RETURNS[:, 0] + 1e-4  # always a gain
    table = pd.DataFrame({"cash": NARROW[:51], "risky": m.equity_curve(risky).astype(np.float32)})
    assert m.sharpe_ratio(m.returns_from_equity(table)) == pytest.approx([0, m.sharpe_ratio(risky)], rel=0.02)


def test_rounding_is_no_loss():
    returns = [0.01, (0.3 - 0.1 - 0.2), 0.01]
    assert returns[1] < 0 and (m.calmar_ratio(returns), m.hit_rate(returns)) == (math.inf, 1)
    profits = np.diff((1000 + 0.1 * np.arange(50)).astype(np.float32))
    assert m.pnl_summary(profits, scale=1005).sharpe_ratio == 0


def test_turnover_and_costs_are_matched_by_name():
    returns = pd.DataFrame(RETURNS, columns=list("abc"))
    summary = m.performance_summary(returns, costs=returns.abs()[list("cab")])
    assert_allclose(summary.total_cost, np.abs(RETURNS).sum(0))
    with pytest.raises(ValueError, match="turnover has no column for 'c'"):
        m.performance_summary(returns, turnover=returns.rename(columns={"c": "d"}))
    with pytest.raises(ValueError, match="turnover has no column for 'a'"):
        m.performance_summary(returns, turnover=returns.add_prefix("turnover "))
