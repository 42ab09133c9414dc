import math
import statistics
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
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
        "conditional_value_at_risk": -statistics.mean(r for r in returns if r <= cutoff),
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
        getattr(m, name)(bad)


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
