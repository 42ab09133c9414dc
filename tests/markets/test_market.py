"""Market-v0 on histories with gaps, against figures worked by hand and against the plain reference."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import sekai
from sekai import finance
from sekai.envs.finance import MarketEnv
from sekai.finance import MarketData
from tests.conformance.cases import every_front
from tests.conformance.helpers import arrays, assert_same, differ
from tests.reference import market as reference
from tests.reference.ledger import Step

ROWS, ASSETS, START, BLACKOUT = 20, 6, 4, 11
WINDOW = {"lookback": 3, "episode_length": 12}
OBSERVED = {"features": ["signal", "spread"], "exogenous": ["curve", "rate"]}
FINANCED = {"cash_rate": 0.3, "margin_rate": 0.9, "borrow_rate": 0.5}
UNLEVERED = {"max_leverage": 0.4, "margin_rate": None}
RATES = np.linspace(0.001, 0.02, ASSETS)

ACCOUNTS = {
    "own slots": {},
    "spare slots": {"max_assets": ASSETS + 2, "delisting_return": -0.3, "cash_rate": 0.2, "max_leverage": 2},
    "one slot": {
        "max_assets": 1,
        "delisting_return": -1.0,
        "max_leverage": 0.5,
        "dt": 1 / 12,
        "cash_rate": 0.3,
    },
    "levered": {
        "max_assets": 3,
        "max_leverage": 2.5,
        "delisting_return": -10 * RATES,
        "cash_rate": 0.3,
        "margin_rate": 0.9,
        **OBSERVED,
    },
    "short": {
        "max_assets": 4,
        "allow_short": True,
        "max_leverage": 1.5,
        "delisting_return": -0.2,
        **FINANCED,
    },
    "next open": {"fill": "next_open", "delisting_return": -0.3, "cash_rate": "bills", "max_leverage": 1.5},
    "drifting": {"rebalance_every": 3, "funding": "funding", "borrow_rate": "loans", "allow_short": True},
    "rates from the data": {
        "fill": "next_open",
        "rebalance_every": 2,
        "max_assets": 4,
        "allow_short": True,
        "max_leverage": 3,
        "delisting_return": -0.2,
        "cash_rate": "bills",
        "margin_rate": "loans",
        "borrow_rate": "fee",
        "funding": "funding",
    },
}
COSTS = {
    "none": (finance.NoCost(), []),
    "per asset": (finance.ProportionalCost(RATES), [reference.proportional_cost(RATES)]),
    "half spread": (finance.SpreadCost(0.002), [reference.proportional_cost(0.002)]),
    "quoted spread": (finance.SpreadCost(fallback_spread=0.03), [reference.quoted_spread_cost(0.03)]),
    "impact": (finance.SquareRootImpact(0.7, fallback_volatility=0.2), [reference.impact_cost(0.7, 0.2)]),
    "capped impact": (
        finance.SquareRootImpact(90, fallback_volatility=0.2),
        [reference.impact_cost(90, 0.2)],
    ),
    "fixed": (finance.FixedCost(900, threshold=0.1), [reference.fixed_cost(900, 0.1)]),
    "sum": (
        finance.SpreadCost(fallback_spread=0.03)
        + finance.SquareRootImpact(fallback_volatility=0.1)
        + finance.FixedCost(50),
        [reference.quoted_spread_cost(0.03), reference.impact_cost(0.5, 0.1), reference.fixed_cost(50)],
    ),
}
REWARDS = {
    "simple": (finance.SimpleReturn(), reference.simple_return),
    "pnl": (finance.ProfitAndLoss(), reference.profit_and_loss),
    "mean variance": (finance.MeanVariance(3.0), partial(reference.mean_variance, risk_aversion=3.0)),
    "turnover": (finance.TurnoverPenalty(), reference.turnover_penalty),
    "drawdown": (finance.DrawdownPenalty(), reference.drawdown_penalty),
    "sharpe": (finance.DifferentialSharpe(0.05), partial(reference.differential_sharpe, eta=0.05)),
    "sum": (
        finance.LogReturn() - 0.5 * finance.DrawdownPenalty(),
        lambda outcomes: reference.log_return(outcomes) - 0.5 * reference.drawdown_penalty(outcomes),
    ),
}
every_cost = pytest.mark.parametrize("cost", COSTS)


def panel(seed, volatility=0.05):
    """Tables with gaps everywhere: a row with nothing listed, one with no spread, and a late first volume."""
    rng = np.random.default_rng(seed)

    def gaps(table, share):
        return np.where(rng.random(table.shape) < share, np.nan, table)

    shape = (ROWS, ASSETS)
    complete = 50 * np.exp(rng.normal(0, volatility, shape).cumsum(0))
    tables = {
        "prices": np.column_stack([gaps(complete[:, :-1], 0.2), complete[:, -1]]),
        "volume": gaps(rng.uniform(1e4, 1e6, shape) * (rng.random(shape) > 0.2), 0.2),
        "spread": gaps(rng.uniform(1e-4, 1e-2, shape), 0.3),
        "signal": gaps(rng.normal(size=shape), 0.2),
        "rate": gaps(rng.normal(size=ROWS), 0.2),
        "curve": gaps(rng.normal(size=(ROWS, 2)), 0.2),
    }
    tables |= {
        "open": gaps(complete * np.exp(rng.normal(0, volatility, shape)), 0.1),
        "fee": gaps(rng.uniform(0, 0.9, shape), 0.3),
        "funding": gaps(rng.normal(0, 0.01, shape), 0.3),
        "bills": gaps(rng.uniform(-0.1, 0.5, ROWS), 0.3),
        "loans": gaps(rng.uniform(0.5, 0.9, ROWS), 0.3),
    }
    tables["fee"][:9, 2], tables["fee"][0, -1], tables["bills"][0], tables["loans"][0] = np.nan, 0.2, 0.1, 0.6
    tables["prices"][BLACKOUT] = tables["spread"][7] = tables["volume"][:9, 1] = np.nan
    tables["volume"][0, -1] = 1e5
    return tables


def market_data(tables):
    names = ("volume", "spread", "signal", "open", "high", "low", "fee", "funding")
    fields = {name: tables[name] for name in names if name in tables}
    series = {name: tables[name] for name in ("rate", "curve", "bills", "loans")}
    return MarketData(tables["prices"], fields=fields, exogenous=series)


def some_actions(seed, account, envs=2):
    """`(steps, envs, size)`. Some are beyond the bounds, and one step's are all zero."""
    short = account.get("allow_short", False)
    shape = (WINDOW["episode_length"], envs, account.get("max_assets", ASSETS) + (not short))
    actions = np.random.default_rng(seed).uniform(-1.3 if short else -0.3, 1.3, shape).astype(np.float32)
    actions[5] = 0
    return actions


def run(front, data, actions, start, dtype=torch.float64, **kwargs):
    """The episode of the last of a batch of envs, as the reference reports it: a `Step` of arrays each."""
    actions = np.asarray(actions, dtype=np.float32)
    if front == "single":
        env, actions = sekai.make("Market-v0", data=data, **kwargs), actions[:, -1]
    elif front == "vec":
        env = sekai.make_vec("Market-v0", actions.shape[1], data=data, autoreset=False, **kwargs)
    else:
        env = sekai.make_tensor(
            "Market-v0", actions.shape[1], data=data, autoreset=False, dtype=dtype, **kwargs
        )
        actions = torch.from_numpy(actions)

    def read(result):
        if front == "tensor":
            parts = [result.get(key, torch.zeros(len(actions[0]), dtype=torch.bool)) for key in Step._fields]
            parts[-1] = {**parts[-1], "owners": env.slot_assets, "action_mask": env.action_mask()}
            return Step(*(last(part) for part in parts))
        observation, *outcome, info = result
        if front == "single":
            names, mask = env.slot_assets, env.action_mask()
        else:
            observation, outcome, info = last(observation), [part[-1] for part in outcome], info[-1]
            names, mask = env.get_attr("slot_assets")[-1], env.call("action_mask")[-1]
        owners = [-1 if name is None else data.assets.index(name) for name in names]
        info = {**info, "owners": np.array(owners), "action_mask": mask}
        return Step(observation, *(outcome or (0.0, False, False)), info)

    steps = [read(env.reset(seed=0, options={"start": start}))]
    for action in actions:
        steps.append(read(env.step(action)))
        if steps[-1].terminated:
            break
    return steps


def last(tree):
    if hasattr(tree, "items"):
        return {key: last(part) for key, part in tree.items()}
    return np.array(tree[-1].tolist(), dtype=str(tree.dtype).removeprefix("torch."))


def as_arrays(tree):
    return {key: as_arrays(part) for key, part in tree.items()} if isinstance(tree, dict) else np.array(tree)


def compare(front, tables, actions, account, ours=None, theirs=None, tolerance=1e-10):
    """Check a front against the reference, and return the episode."""
    lists = {name: table.tolist() for name, table in tables.items()}
    expected = reference.market_episode(
        lists["prices"],
        actions[:, -1],
        start=START,
        fields=lists,
        series={name: lists[name] for name in ("rate", "curve", "bills", "loans")},
        **WINDOW,
        **account,
        **theirs or {},
    )
    steps = run(front, market_data(tables), actions, START, **WINDOW, **account, **ours or {})
    assert_same(steps, [Step(*map(as_arrays, step)) for step in expected], tolerance)
    return steps


@every_front
@pytest.mark.parametrize("account", ACCOUNTS)
def test_slots_and_financing_follow_the_reference(front, account):
    compare(front, panel(0), some_actions(0, ACCOUNTS[account]), ACCOUNTS[account])


@pytest.mark.parametrize("account", ACCOUNTS)
def test_halts_follow_the_reference(account):
    account, (model, plain) = ACCOUNTS[account] | {"gaps": "halt"}, COSTS["sum"]
    for seed in range(3):
        tables = panel(seed)
        tables["prices"][BLACKOUT + 2 :, 0] = np.nan  # a delisting among the halts
        compare(
            "tensor",
            tables,
            some_actions(seed, account),
            account,
            {"transaction_cost": model},
            {"costs": plain},
        )


@every_front
def test_a_halted_position_is_frozen_and_masked_and_earns_the_jump(front):
    data = MarketData(np.column_stack([[100, 100, 100, np.nan, np.nan, 50], [10.0] * 6]))
    actions = [[[1, 1, 0]]] * 2 + [[[0, 1, 0]]] * 2
    steps = run(front, data, actions, 1, lookback=1, episode_length=4, transaction_cost=0, gaps="halt")
    assert [step.info["action_mask"][0] for step in steps] == [1, 1, 0, 0, 1]
    assert steps[3].info["weights"] == approx([0.5, 0.5, 0]) and steps[3].info["turnover"] == 0
    assert steps[-1].info["equity"] == approx(0.75)


def test_gradients_pass_through_halts():
    kwargs = WINDOW | ACCOUNTS["next open"] | {"gaps": "halt"}
    env = sekai.make_tensor("Market-v0", 2, data=market_data(panel(7)), differentiable=True, **kwargs)
    env.reset(seed=0, options={"start": START})
    actions = torch.from_numpy(some_actions(7, kwargs)).requires_grad_()
    sum(env.step(action)["reward"].sum() for action in actions).backward()
    assert actions.grad.isfinite().all() and actions.grad.any()


@pytest.mark.parametrize(("gaps", "cause"), [("halt", "needs a price history"), ("skip", "gaps must be")])
def test_gaps_is_checked(gaps, cause):
    with pytest.raises(ValueError, match=cause):
        sekai.make("Market-v0", gaps=gaps)


@every_front
@every_cost
def test_costs_follow_the_reference(front, cost):
    model, plain = COSTS[cost]
    account = ACCOUNTS["short"] | UNLEVERED | {"capital": 3e6}
    steps = compare(
        front, panel(1), some_actions(1, account), account, {"transaction_cost": model}, {"costs": plain}
    )
    assert steps[-1].truncated


@every_front
@pytest.mark.parametrize("reward", REWARDS)
def test_rewards_follow_the_reference(front, reward):
    function, plain = REWARDS[reward]
    account = ACCOUNTS["levered"]
    compare(front, panel(2), some_actions(2, account), account, {"reward": function}, {"reward": plain})


@every_front
@pytest.mark.parametrize("cause", ["prices", "costs"])
def test_a_wipe_out_follows_the_reference(front, cause):
    account = {"max_assets": 4, "allow_short": True, "max_leverage": 4.0, **FINANCED}
    volatility, rate = (0.9, 0.0) if cause == "prices" else (0.05, 0.4)
    costs = {"transaction_cost": rate}, {"costs": [reference.proportional_cost(rate)]}
    steps = compare(front, panel(3, volatility), some_actions(3, account), account, *costs)
    assert steps[-1].terminated and steps[-1].info["equity"] == 0


def test_float32_follows_the_reference():
    account, (model, plain) = ACCOUNTS["levered"], COSTS["sum"]
    ours = {"transaction_cost": model, "dtype": torch.float32}
    compare("tensor", panel(4), some_actions(4, account), account, ours, {"costs": plain}, tolerance=2e-5)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.integers(0, 2**32),
    st.sampled_from(["single", "vec", "tensor"]),
    st.sampled_from(list(ACCOUNTS)),
    st.sampled_from(list(COSTS)),
)
def test_the_books_balance_on_random_panels(seed, front, account, cost):
    account, (model, plain) = ACCOUNTS[account], COSTS[cost]
    actions = some_actions(seed, account, envs=1)
    steps = compare(front, panel(seed), actions, account, {"transaction_cost": model}, {"costs": plain})
    assert all(np.isfinite(leaf).all() for leaf in arrays(steps).values())
    assert [step.info["weights"].sum() for step in steps] == approx([1] * len(steps))
    solvent = [step for step in steps if not step.terminated]
    log_equity = np.log([step.info["equity"] for step in solvent])
    assert np.cumsum([step.reward for step in solvent]) == approx(log_equity, abs=1e-10)


@every_front
@every_cost
def test_nothing_depends_on_later_rows(front, cost):
    account = ACCOUNTS["levered"] | UNLEVERED | {"transaction_cost": COSTS[cost][0]}
    tables, future, seen = panel(5), panel(6), 4  # the revision starts where asset 1 has its first volume
    revised = {
        k: np.concatenate([tables[k][: START + seen + 1], future[k][START + seen + 1 :]]) for k in tables
    }
    actions = some_actions(5, account)[: seen + 1]
    before, after = (
        run(front, market_data(t), actions, START, compile=False, **WINDOW, **account)
        for t in (tables, revised)
    )
    assert_same(after[:-1], before[:-1])
    assert after[-1].info["cost"] == before[-1].info["cost"]  # it was paid before the new row was known
    assert differ(after[-1].observation, before[-1].observation)


@every_cost
@pytest.mark.parametrize("account", ["levered", "short"])
def test_gradients_are_finite_and_spare_the_empty_slots(cost, account):
    kwargs = WINDOW | ACCOUNTS[account] | UNLEVERED | {"transaction_cost": COSTS[cost][0]}
    env = sekai.make_tensor("Market-v0", 2, data=market_data(panel(7)), differentiable=True, **kwargs)
    env.reset(seed=0, options={"start": START})
    actions = torch.from_numpy(some_actions(7, kwargs)).requires_grad_()
    masks, total = [], 0
    for action in actions:
        masks.append(env.action_mask())
        total = total + env.step(action)["reward"].sum()
    total.backward()
    assert actions.grad.isfinite().all() and actions.grad.any()
    assert not actions.grad[~torch.stack(masks)].any()


@every_front
def test_a_short_pays_to_borrow_and_a_long_refunds_nothing(front):
    kwargs = {"allow_short": True, "borrow_rate": 0.252, "dt": 1 / 252, "transaction_cost": 0.0}
    actions = [[[-1]]] * 3 + [[[1]]] * 2
    steps = run(front, MarketData(np.full(7, 100.0)), actions, 1, lookback=1, episode_length=5, **kwargs)
    assert [step.info["equity"] for step in steps[3:]] == approx([0.997003] * 3, abs=5e-7)


@every_front
@pytest.mark.parametrize(("delisting_return", "equity"), [(0.0, 1.0), (-0.3, 0.85), ([0.5, -0.3], 0.85)])
def test_a_delisted_position_becomes_cash(front, delisting_return, equity):
    data = MarketData([[10, 100], [10, 100], [10, np.nan]])
    kwargs = {"lookback": 1, "episode_length": 1, "transaction_cost": 0.0}
    step = run(front, data, [[[0, 1, 1]]], 1, delisting_return=delisting_return, **kwargs)[-1]
    assert step.info["equity"] == approx(equity)
    assert step.info["weights"].tolist() == [0, 0, 1] and step.info["action_mask"].tolist() == [1, 0, 1]


@every_front
def test_data_that_cannot_be_traded_or_priced_is_refused(front):
    actions, tables = some_actions(0, {}), panel(0)
    with pytest.raises(ValueError, match="listed"):
        run(front, MarketData(np.full((ROWS, ASSETS), np.nan)), actions, START, **WINDOW)
    with pytest.raises(ValueError, match="volume"):
        data = market_data(tables | {"volume": np.zeros((ROWS, ASSETS))})
        run(front, data, actions, START, transaction_cost=COSTS["impact"][0], **WINDOW)
    with pytest.raises(ValueError, match="spread"):
        run(
            front,
            MarketData(tables["prices"]),
            actions,
            START,
            transaction_cost=finance.SpreadCost(),
            **WINDOW,
        )
    with pytest.raises(ValueError, match="spread"):
        run(front, market_data(tables), actions, START, transaction_cost=finance.SpreadCost(), **WINDOW)


@every_front
@pytest.mark.parametrize("assets", [3, 400])
def test_a_total_loss_ends_the_episode_however_the_weights_round(front, assets):
    prices = np.ones((4, assets))
    prices[2:] = np.nan
    kwargs = {"data": MarketData(prices), "lookback": 1, "episode_length": 2, "delisting_return": -1}
    scores = np.random.default_rng(0).random((200, assets + 1), np.float32)
    scores[:, -1] = 0
    if front == "single":
        env = sekai.make("Market-v0", **kwargs)
        ended = [env.reset() and env.step(row).terminated for row in scores[:40]]
    else:
        env = (sekai.make_vec if front == "vec" else sekai.make_tensor)("Market-v0", 200, **kwargs)
        env.reset(seed=0)
        ended = arrays(env.step(scores))["terminated"]
    assert all(ended)


def test_a_subclass_has_its_own_signature_and_can_narrow_the_mask():
    class Restricted(MarketEnv):
        """Bans one slot."""

        def __init__(self, banned):
            super().__init__([[1, np.nan, 1]] * 3, lookback=1, episode_length=1)
            self.banned = banned

        def action_mask(self):
            mask = super().action_mask()
            mask[self.banned] = 0
            return mask

    env = Restricted(2)
    env.reset(seed=0)
    assert sekai.get_action_mask(env).tolist() == [1, 0, 0, 1]
    assert (str(inspect.signature(Restricted)), Restricted.__doc__) == ("(banned)", "Bans one slot.")
    assert inspect.signature(MarketEnv).parameters["lookback"].default == 20


def test_dt_cannot_part_from_the_default_model_that_was_built_on_it():
    env = sekai.make("Market-v0", dt=1 / 12)
    env.cash_rate = 0.01
    with pytest.raises(AttributeError, match="dt is read-only"):
        env.dt = 1 / 52
    assert env.dt == env.model.dt == 1 / 12
