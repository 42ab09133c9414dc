"""Each real parameter of a market, model or cost: an env with its own value runs as a plain batch does."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch

import sekai
from sekai import PerEnv, Uniform, finance
from sekai._tensors.trees import named_leaves

pytestmark = pytest.mark.filterwarnings("ignore:.* is ignored")


def history():
    prices = finance.GBM(n_assets=3).simulate(np.random.default_rng(0), 40).prices
    spread = np.full_like(prices, 0.002)
    spread[::2] = np.nan
    return finance.MarketData(prices).with_fields(volume=np.full_like(prices, 1e4), spread=spread)


SHORT = {"episode_length": 4, "lookback": 3}
LEAVING = finance.ListingProcess(finance.GBM(n_assets=3), delisting_rate=80, listing_rate=80)
BOOK = {"session_length": 4.0}
COSTS = {"transaction_cost": (0.0, 0.01), "capital": (1e3, 1e5)}
STOPS = {"stop_loss": (0.001, 0.5), "take_profit": (0.001, 0.5), "maintenance_margin": (0.1, 0.999)}
PER_LOT = {"maker_fee_per_lot": (-0.01, 0.02), "taker_fee_per_lot": (0, 0.02)}
FEES = {"maker_fee": (-0.001, 0.002), "taker_fee": (0.001, 0.003)}
# By market: its other arguments, and two values for each parameter that may differ between envs.
MARKETS = {
    "Trading-v0": (
        {**SHORT, "transaction_cost": finance.FixedCost(1.0)},
        {**COSTS, **STOPS, "mu": (-1, 2), "sigma": (0.1, 0.5), "s0": (10, 50)},
    ),
    "Portfolio-v0": (
        {**SHORT, "n_assets": 3, "transaction_cost": finance.FixedCost(1.0)},
        {**COSTS, **STOPS, "mu": (-1, 2), "sigma": ([0.1, 0.2, 0.3], [0.5, 0.1, 0.2]), "corr": (-0.3, 0.8)},
    ),
    "Market-v0": (
        {**SHORT, "model": LEAVING, "max_leverage": 2, "transaction_cost": finance.FixedCost(1.0)},
        {**COSTS, **STOPS, "max_leverage": (0.5, 3), "cash_rate": (0, 0.5), "margin_rate": (0.1, 0.9)}
        | {"borrow_rate": (0, 0.5), "delisting_return": (-0.5, 0.1)},
    ),
    "MarketMaking-v0": (
        {"n_steps": 4, "total_time": 0.5},
        {"s0": (10, 50), "sigma": (1, 4), "total_time": (0.01, 2), "fill_intensity": (1, 900)}
        | {"fill_decay": (0.1, 3), "risk_aversion": (0, 2)},
    ),
    "OptimalExecution-v0": (
        {"n_steps": 4},
        {"initial_inventory": (1e5, 2e6), "s0": (10, 90), "sigma": (0, 2), "total_time": (1, 8)}
        | {"permanent_impact": (0, 1e-6), "temporary_impact": (1e-6, 9e-6), "fixed_cost": (0, 1)}
        | {"risk_aversion": (0, 1e-5)},
    ),
    "Hedging-v0": (
        {"n_steps": 4, "lookback": 2},
        {"maturity": (0.1, 1), "sigma": (0, 0.5), "strike": (90, 120), "s0": (80, 105)}
        | {"implied_volatility": (0, 0.5), "cost": (0, 0.01), "risk_aversion": (0, 3)},
    ),
    "SignalTrading-v0": (
        {"n_steps": 4, "n_assets": 3, "observe_signals": False, "lookback": 2},
        {"corr": (-0.3, 0.8), "strengths": ([0, 1], [2, 3]), "half_lives": ([1, 9], [50, 2])}
        | {"risk_aversion": (0, 3), "cost": (0, 2)},
    ),
    "LimitOrderBook-v0": (
        {**BOOK, "warmup": 1.0},
        {**FEES, "latency": (0, 0.6), "inventory_penalty": (0, 1), "warmup": (0, 3)},
    ),
    "BookReplay-v0": (
        {**BOOK, "order_size": 9},
        {**FEES, **PER_LOT, "inventory_penalty": (0, 1), "recovery_time": (0, 100)},
    ),
    "ExecutionReplay-v0": (
        {**BOOK, "order_size": 3},
        {**FEES, **PER_LOT, "recovery_time": (0, 100), "initial_inventory": (40, 90)},
    ),
}
SAME_FOR_ALL = {"dt", "max_offset", "max_position", "session_length", "decision_interval", "latency"}

PRICES = {"s0": (10, 50), "corr": (-0.3, 0.8)}
DIFFUSION = {"mu": (-1, 2), "sigma": (0.1, 0.5)}
MODELS = {
    "GBM": (partial(finance.GBM, n_assets=3), DIFFUSION | PRICES),
    "GBM of many": (partial(finance.GBM, n_assets=20), {"corr": (0, 0.8)}),
    "Heston": (
        partial(finance.Heston, n_assets=3),
        {"mu": (-1, 2), "kappa": (0, 9), "theta": (0.01, 0.2), "xi": (0, 2), "rho": (-1, 0.5)}
        | {"v0": (0.01, 0.2), **PRICES},
    ),
    "GARCH": (
        partial(finance.GARCH, n_assets=3),
        {"omega": (1e-6, 1e-4), "alpha": (0, 0.09), "beta": (0.2, 0.9), "mu": (-1, 2), **PRICES},
    ),
    "MeanReverting": (
        partial(finance.MeanReverting, n_assets=3),
        {"theta": (0, 90), "mean": (50, 200), "sigma": (0.1, 0.5), **PRICES},
    ),
    "MeanReverting unevenly": (
        partial(finance.MeanReverting, theta=[1, 300, 900], corr=0.5),
        {"theta": ([5, 700, 20], [400, 0, 3]), "corr": (-0.3, 0.8)},
    ),
    "MeanReverting with a matrix": (
        partial(finance.MeanReverting, corr=[[1, 0.5], [0.5, 1]]),
        {"theta": ([5, 700], [400, 0])},
    ),
    "CointegratedPair": (
        finance.CointegratedPair,
        {**DIFFUSION, "theta": (0, 90), "spread_sigma": (0.1, 0.5), "s0": ([10, 20], [50, 5])},
    ),
    "MertonJumpDiffusion": (
        partial(finance.MertonJumpDiffusion, jump_intensity=200, n_assets=3),
        {**DIFFUSION, "jump_intensity": (0, 1200), "jump_mean": (-0.1, 0.1), "jump_std": (0, 0.2), **PRICES},
    ),
    "BlockBootstrap": (partial(finance.BlockBootstrap, np.linspace(-0.1, 0.1, 30)), {"s0": (10, 50)}),
    "ListingProcess": (
        partial(finance.ListingProcess, finance.GBM(n_assets=4), listing_rate=50, delisting_rate=50),
        {"initial_listed": (0.1, 1), "listing_rate": (0, 400), "delisting_rate": (0, 400)},
    ),
    "inside others": (
        lambda **own: finance.ListingProcess(
            finance.RegimeSwitching([finance.MeanReverting(**own), finance.GBM()], [[0.5, 0.5]] * 2)
        ),
        {"sigma": (0.1, 0.5), "s0": (10, 50)},
    ),
}
COST_MODELS = {
    "ProportionalCost": (finance.ProportionalCost, {"rate": ([0, 0.01, 0.02], [0.03, 0, 0])}),
    "SpreadCost": (finance.SpreadCost, {"half_spread": (0, 0.01), "fallback_spread": (0, 0.01)}),
    "SquareRootImpact": (finance.SquareRootImpact, {"coefficient": (0, 2)}),
    "FixedCost": (partial(finance.FixedCost, amount=50), {"amount": (0, 90), "threshold": (0, 0.2)}),
    "in a sum": (lambda **own: finance.ProportionalCost(**own) + finance.FixedCost(9), {"rate": (0, 0.01)}),
}


def cases(table):
    return [(name, parameter) for name, (_, values) in table.items() for parameter in values]


def slow_but_the_first(table):
    """The cases, of which only each part's first is a quick test. Every one builds kernels of its own."""
    first = [(name, next(iter(values))) for name, (_, values) in table.items()]
    return [pytest.param(*case, marks=[pytest.mark.slow] * (case not in first)) for case in cases(table)]


def played(env, actions=None):
    """Tensors [steps, N, ...] by name, over several episodes, and the actions that were taken."""
    steps, taken = [env.reset(seed=1)], []
    for step in range(9):
        taken.append(env.sample_action() if actions is None else actions[step])
        steps.append(env.step(taken[-1]))
    named = [dict(named_leaves(step.to_dict())) for step in steps]
    return {name: torch.stack([step[name] for step in named if name in step]) for name in named[1]}, taken


def assert_each_env_runs_as_plain(make, parameter, values):
    """`make(n, value)` is a batch of n. There are 3 envs, as many as assets, so a wrong axis still fits."""
    chosen = [values[0], values[1], values[1]]
    swept, actions = played(make(3, PerEnv(chosen)))
    shown = swept.pop(f"info/parameters/{parameter}")
    assert shown.tolist() == [chosen] * len(shown)
    plain = [played(make(3, value, compile=False), actions)[0] for value in values]
    for name in plain[0]:
        expected = torch.cat([plain[0][name][:, :1], plain[1][name][:, 1:]], 1)
        torch.testing.assert_close(swept[name], expected, rtol=1e-9, atol=1e-12, equal_nan=True, msg=name)
    return any(not torch.equal(*(run[name].nan_to_num() for run in plain)) for name in plain[0])


def batch(market, n, **arguments):
    return sekai.make_tensor(market, n, dtype=torch.float64, **arguments)


@pytest.mark.parametrize(("market", "parameter"), slow_but_the_first(MARKETS))
def test_a_markets_parameter(market, parameter):
    others, values = MARKETS[market]
    if parameter in ("borrow_rate", "maintenance_margin") and market != "Trading-v0":
        others = others | {"allow_short": True}
    others = others | {"max_leverage": 0.5} if parameter == "cash_rate" else others
    others = others | {"session_length": 60.0} if "maker_fee" in parameter and "Replay" in market else others
    make = lambda n, value, **how: batch(market, n, **how, **others | {parameter: value})  # noqa: E731
    assert assert_each_env_runs_as_plain(make, parameter, values[parameter])


@pytest.mark.parametrize(("name", "parameter"), slow_but_the_first(MODELS))
def test_a_models_parameter(name, parameter):
    model, values = MODELS[name]

    def make(n, value, **how):
        made = model(**{parameter: value})
        if parameter == "s0" and made.n_assets == 1 and not made.lists_assets:
            return batch("Trading-v0", n, model=made, **SHORT, **how)
        return batch("Market-v0", n, model=made, **SHORT, **how)

    has_an_effect = assert_each_env_runs_as_plain(make, parameter, values[parameter])
    assert has_an_effect or parameter == "s0"  # Market-v0 shows no prices; the next test does


@pytest.mark.parametrize(("name", "parameter"), cases(MODELS))
def test_simulate_gives_each_path_its_value(name, parameter):
    model, values = MODELS[name]
    swept, *plain = (
        model(**{parameter: value}).simulate(np.random.default_rng(0), 20, n_paths=2).prices
        for value in (PerEnv(values[parameter]), *values[parameter])
    )
    np.testing.assert_allclose(swept, [plain[0][0], plain[1][1]], rtol=1e-9)
    assert not np.array_equal(*plain, equal_nan=True)


@pytest.mark.parametrize(("name", "parameter"), cases(COST_MODELS))
def test_a_costs_parameter(name, parameter):
    cost, values = COST_MODELS[name]

    def make(n, value, **how):
        made = cost(**{parameter: value})
        return batch("Portfolio-v0", n, data=history(), transaction_cost=made, **SHORT, **how)

    assert assert_each_env_runs_as_plain(make, parameter, values[parameter])


@pytest.mark.parametrize("parameter", ["limit_rate", "market_rate", "cancel_rate"])
@pytest.mark.parametrize("traders", [{}, {"n_agents": 3}])
def test_a_flows_rate(parameter, traders):
    def make(n, value, **how):
        flow = finance.ZeroIntelligenceFlow(**{parameter: value})
        return batch("LimitOrderBook-v0", n, flow=flow, warmup=1.0, **BOOK, **traders, **how)

    if traders:  # every trader is shown its book's value
        shown = make(2, PerEnv([0.5, 20])).reset()["info", "parameters", parameter]
        assert shown.tolist() == [[0.5] * 3, [20] * 3]
    else:
        assert assert_each_env_runs_as_plain(make, parameter, (0.5, 20))


@pytest.mark.parametrize("parameter", ["maker_fee", "latency", "inventory_penalty", "jitter"])
def test_competing_traders(parameter):
    def rewards(value):
        env = batch("LimitOrderBook-v0", 3, n_agents=3, warmup=1.0, session_length=20.0, **{parameter: value})
        return played(env)[0]["reward"]

    swept, low, high = rewards(PerEnv([0.0, 0.4, 0.4])), rewards(0.0), rewards(0.4)
    torch.testing.assert_close(swept, torch.cat([low[:, :1], high[:, 1:]], 1))
    assert not torch.equal(low, high)


# Other test modules register markets of their own on import.
BUILT_IN = [spec for spec in sekai.all_specs() if str(spec.entry_point).startswith("sekai.")]


@pytest.mark.parametrize("spec", BUILT_IN, ids=lambda spec: spec.id)
def test_every_other_parameter_says_that_it_cannot_differ(spec):
    others, varied = MARKETS[spec.id]
    for name, parameter in inspect.signature(type(sekai.make(spec.id).dynamics)).parameters.items():
        if name in varied:
            continue
        assert not isinstance(parameter.default, float) or name in SAME_FOR_ALL
        with pytest.raises(ValueError, match=f"{name} cannot differ between envs"):
            sekai.make_tensor(spec.id, 2, **others | {name: Uniform(2, 3)})
