"""Every market on every front, with random parameters up to their bounds and with extreme actions.

The accounts are rebuilt here from what the infos report.
"""

import math

import numpy as np
import pytest
from gymnasium import spaces as gym
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

import sekai
from sekai import finance
from sekai.spaces.space_utils import batch_space
from tests.conformance.helpers import arrays

N = 4
FRONTS = ["single", "vec", "tensor"]
HUGE, TINY = np.finfo(np.float64).max, np.finfo(np.float64).smallest_subnormal
SEEDS, STEPS = st.integers(0, 2**32), st.integers(1, 5)

every_front = pytest.mark.parametrize("front", FRONTS)


def examples(count):
    return settings(
        derandomize=True, deadline=None, max_examples=count, suppress_health_check=[HealthCheck.too_slow]
    )


def sizes(low, high, *also):
    """Numbers from `low` to `high`, even in their logs, with those two and `also` more often."""
    between = st.integers(1, 999).map(lambda k: low ** (1 - k / 1000) * high ** (k / 1000))
    return st.one_of(between, st.sampled_from([*also, low, high]))


def signed(magnitudes):
    return st.builds(lambda sign, size: sign * size, st.sampled_from([1, -1]), magnitudes)


def keywords(required, **optional):
    return st.fixed_dictionaries(required, optional=optional)


def extreme_actions(space, rng, rows):
    if not isinstance(space, gym.Box):
        return rng.integers(
            space.n if isinstance(space, gym.Discrete) else space.nvec, size=(rows, *space.shape)
        )
    low, high = float(space.low.min()), float(space.high.max())
    edges = [0.0, -0.0, low, high, np.nextafter(high, 0), TINY, -TINY, 1e-40, 1e-8, 3e38, -3e38, HUGE, -HUGE]
    shape = (rows, *space.shape)
    mixed = np.where(rng.random(shape) < 0.5, rng.choice(edges, shape), rng.uniform(low, high, shape))
    return np.where(rng.random((rows, 1)) < 0.3, rng.choice(edges, (rows, 1)), mixed)


def build(front, id, parameters):
    if front == "single":
        return sekai.make(id, **parameters)
    if front == "vec":
        return sekai.make_vec(id, N, autoreset=False, **parameters)
    return sekai.make_tensor(id, N, autoreset=False, **parameters)


def build_unless_it_overflows(front, id, parameters):
    try:
        return build(front, id, parameters)
    except ValueError as error:
        if "beyond the limit of 1e+30" in str(error):
            reject()
        raise


def assert_observable(space, observation):
    if isinstance(space, gym.Dict):
        assert set(observation.keys()) == set(space.keys())
        for key, part in space.items():
            assert_observable(part, observation[key])
    else:
        values = np.asarray(observation)
        assert np.isfinite(values).all(), values
        assert space.contains(values), (space, values)


def episodes(env, seed, horizon):
    """Plays each env to its end. Gives, for each, its info, reward and termination as arrays over steps."""
    rng, single = np.random.default_rng(seed), isinstance(env, sekai.Env)
    is_tensor, rows = isinstance(env, sekai.tensor.TensorEnv), 1 if single else N
    space = env.observation_space if single else batch_space(env.observation_space, N)
    assert_observable(space, env.reset(seed=seed)["observation" if is_tensor else 0])
    played, running = [[] for _ in range(rows)], set(range(rows))
    for _ in range(horizon):
        actions = extreme_actions(env.action_space, rng, rows)
        result = env.step(actions[0] if single else actions)
        names = ("observation", "reward", "terminated", "truncated", "info")
        observation, *rest = [result[name] for name in names] if is_tensor else result
        assert_observable(space, observation)
        for row in range(rows):
            reward, terminated, truncated, info = rest if single else (part[row] for part in rest)
            assert math.isfinite(reward) if row in running else reward == 0
            if row in running:
                played[row].append(arrays({"reward": reward, "terminated": terminated, **info}))
                if terminated or truncated:
                    running.remove(row)
        if not running:
            return [{key: np.array([s[key] for s in steps], float) for key in steps[0]} for steps in played]
    raise AssertionError(f"envs {running} outlived {horizon} steps")


def assert_adds_up(front, total, *terms, floor=0.0):
    """`total` is the sum of all `terms`, to within the rounding of numbers of their size, or of `floor`."""
    flat = np.concatenate([np.ravel(term) for term in terms])
    assert np.isfinite(flat).all()
    kind = np.finfo(np.float32 if front == "tensor" else np.float64)
    assert abs(total - flat.sum()) <= 32 * float(kind.eps) * (np.abs(flat).sum() + floor) + 1e-30


def models(n):
    sigma, mu, s0 = sizes(1e-9, 1e15, 0.0, 0.2, 5.0), signed(sizes(1e-3, 1e3, 0.0)), sizes(1e-30, 1e15, 100.0)
    corr = st.sampled_from([None, 0.5, 1.0, -1 / max(n - 1, 1)])
    shared = {"n_assets": st.just(n), "corr": corr, "s0": s0, "dt": sizes(1e-9, 1.0, 1 / 252)}
    rate, variance = sizes(1e-9, 1e15, 0.0, 2.0), sizes(1e-12, 1e6, 0.0, 0.04)
    plain = st.one_of(
        st.builds(finance.GBM, mu, sigma, **shared),
        st.builds(finance.Heston, mu, rate, variance, variance, st.sampled_from([-1, -0.7, 1]), **shared),
        st.builds(finance.GARCH, sizes(1e-12, 1e6), sizes(1e-9, 0.5 - 1e-9, 0), st.just(0.5), **shared),
        st.builds(finance.MeanReverting, rate, sizes(1e-3, 1e3), sigma, **shared),
        st.builds(finance.MertonJumpDiffusion, mu, sigma, sizes(1e-3, 1e4, 0), st.floats(-3, 1), **shared),
    )
    return plain | st.builds(finance.BlockBootstrap, histories(n).map(lambda p: np.diff(np.log(p), axis=0)))


def histories(n, gaps=False):
    def prices(seed, volatility):
        rng = np.random.default_rng(seed)
        table = 100 * np.exp(rng.normal(0, volatility, (16, n)).cumsum(0))
        table[:-3][rng.random((13, n)) < 0.4 * gaps] = np.nan
        return table

    return st.builds(prices, SEEDS, sizes(1e-9, 3.0, 0.0, 0.02, 0.5))


def listings(n):
    rate = sizes(1.0, 1e9, 0.0)
    return st.builds(
        finance.ListingProcess,
        models(n),
        initial_listed=st.sampled_from([0.5, 0, 1]),
        listing_rate=rate,
        delisting_rate=rate,
        min_listed=st.integers(0, n),
    )


def ledgers(source, **own):
    rewards = [finance.ProfitAndLoss(), finance.DifferentialSharpe() - finance.DrawdownPenalty()]
    shared = keywords(
        {"episode_length": STEPS, "lookback": st.integers(1, 4), **own},
        transaction_cost=sizes(1e-12, 0.999, 0.0, 0.5) | st.builds(finance.FixedCost, sizes(1e-3, 1e9)),
        reward=st.sampled_from(rewards),
    )
    return st.builds(dict.__or__, source, shared)


def sources(n, gaps=False):
    return keywords({"model": listings(n) if gaps else models(n)}) | keywords({"data": histories(n, gaps)})


def without_idle_rates(drawn):
    """Market-v0 refuses a rate that it would never pay."""
    is_paid = {"borrow_rate": drawn["allow_short"], "margin_rate": drawn["max_leverage"] > 1}
    return {name: value for name, value in drawn.items() if is_paid.get(name, True)}


LEVERAGE, RATE = sizes(1e-9, 1e6, 1.0, 2.0), signed(sizes(1e-3, 1e3, 0.0))
LEDGERS = {
    "Trading-v0": ledgers(
        sources(1), positions=st.lists(signed(LEVERAGE | st.just(0)), min_size=1, max_size=4)
    ),
    "Portfolio-v0": ledgers(st.sampled_from([3, 1, 20]).flatmap(sources), allow_short=st.booleans()),
    "Market-v0": ledgers(
        st.sampled_from([3, 1, 6]).flatmap(lambda n: sources(n, gaps=True)),
        allow_short=st.booleans(),
        max_assets=st.integers(1, 7),
        max_leverage=LEVERAGE,
        cash_rate=RATE,
        margin_rate=RATE,
        borrow_rate=RATE.map(abs),
        delisting_return=st.sampled_from([-0.3, -1.0, 0.0, 1e3]),
    ).map(without_idle_rates),
}


@every_front
@pytest.mark.parametrize("id", LEDGERS)
@examples(6)
@given(data=st.data(), seed=SEEDS)
def test_a_ledger_adds_up(id, front, data, seed):
    parameters = data.draw(LEDGERS[id])
    for steps in episodes(build(front, id, parameters), seed, parameters["episode_length"]):
        equity, rewards, ruined = steps["equity"], steps["reward"], steps["terminated"][-1]
        assert (steps["cost"] >= 0).all() and (steps["turnover"] >= 0).all()
        assert np.isfinite(equity).all() and (equity[:-1] > 0).all()
        assert equity[-1] == 0 if ruined else len(equity) == parameters["episode_length"]
        # Weights are divided by the step's growth, and so is their rounding.
        for weights, before, after in zip(steps.get("weights", ()), [1.0, *equity], equity, strict=False):
            assert_adds_up(front, 1.0, weights, floor=before / after if after else 0.0)
        if isinstance(parameters.get("reward"), finance.ProfitAndLoss):
            assert_adds_up(front, equity[-1], 1.0, rewards, floor=equity.max())
        elif "reward" not in parameters:
            assert not ruined or rewards[-1] == pytest.approx(math.log(1e-12))
            for taken in range(1, len(equity) + 1 - int(ruined)):
                assert_adds_up(front, math.log(equity[taken - 1]), rewards[:taken], floor=1.0)


ANY, ANY_OR_ZERO = sizes(1e-50, 1e15, 5e-324, 1.0), sizes(1e-50, 1e15, 0.0, 1.0)


def mostly_usual(**parameters):
    """Each parameter is near its usual value, or is anything that its own bounds allow."""
    return {name: sizes(usual / 100, usual * 100) | any for name, (usual, any) in parameters.items()}


DEALERS = keywords(
    {"n_steps": STEPS, "order_size": st.sampled_from([1, 3, 2**22]), "max_inventory": st.integers(1, 4)},
    fill_rule=st.just("linear"),
    **mostly_usual(
        s0=(100, ANY),
        sigma=(2, ANY_OR_ZERO),
        total_time=(1, ANY),
        fill_intensity=(140, ANY_OR_ZERO),
        fill_decay=(1.5, ANY),
        risk_aversion=(0.1, ANY_OR_ZERO),
        max_offset=(5, ANY),
    ),
).map(lambda p: p | {"max_inventory": p["max_inventory"] * p["order_size"]})


@every_front
@examples(12)
@given(DEALERS, SEEDS)
def test_a_dealers_wealth_is_its_cash_and_inventory(front, parameters, seed):
    env = build_unless_it_overflows(front, "MarketMaking-v0", parameters)
    for steps in episodes(env, seed, env.n_steps):
        bought, sold = steps["bid_filled"] * env.order_size, steps["ask_filled"] * env.order_size
        held, mid, wealth = steps["inventory"], steps["mid_price"], steps["wealth"]
        assert (held == (bought - sold).cumsum()).all() and np.abs(held).max() <= env.max_inventory
        assert len(held) == env.n_steps and (steps["bid"] <= steps["ask"]).all()
        size = env.max_inventory * (env.s0 + np.abs(mid).max())
        cash = sold * steps["ask"], -bought * steps["bid"]
        assert_adds_up(front, steps["cash"][-1], *cash, floor=size)
        assert_adds_up(front, wealth[-1], *cash, held[-1] * mid[-1], floor=size)
        penalties = env.risk_aversion * env.sigma**2 * env.dt * held**2 / 2
        assert_adds_up(front, wealth[-1], steps["reward"], penalties, floor=np.abs(wealth).max())


@st.composite
def sellers(draw):
    usual = mostly_usual(
        initial_inventory=(1e6, ANY),
        s0=(50, ANY),
        sigma=(1, ANY_OR_ZERO),
        total_time=(5, sizes(1e-50, 1e15)),
        temporary_impact=(2.5e-6, sizes(1e-50, 1e15)),
        fixed_cost=(0.06, ANY_OR_ZERO),
        risk_aversion=(1e-6, ANY_OR_ZERO),
    )
    drawn = {"total_time": 5.0, "temporary_impact": 2.5e-6} | draw(keywords({"n_steps": STEPS}, **usual))
    bound = 2 * drawn["temporary_impact"] * drawn["n_steps"] / drawn["total_time"]
    return drawn | {"permanent_impact": min(bound * draw(st.sampled_from([0.1, 0, 1 - 1e-9])), 1e15)}


@every_front
@examples(12)
@given(sellers(), SEEDS)
def test_a_seller_sells_everything_and_pays_its_shortfall(front, parameters, seed):
    env = build_unless_it_overflows(front, "OptimalExecution-v0", parameters)
    shares, s0 = env.initial_inventory, env.s0
    for steps in episodes(env, seed, env.n_steps):
        sold, left, prices = steps["shares_sold"], steps["inventory"], steps["execution_price"]
        assert (sold >= 0).all() and (np.diff(left) <= 0).all() and left[-1] == 0 and steps["terminated"][-1]
        assert_adds_up(front, shares, sold)
        shortfall, size = steps["implementation_shortfall"][-1], shares * np.abs(prices).max()
        assert_adds_up(front, shortfall, shares * s0, -sold * prices, floor=size)
        risks = env.risk_aversion * env.sigma**2 * env.dt * left * (left / shares) * 1e4 / s0
        bps = steps["shortfall_bps"]
        assert_adds_up(front, -bps[-1], steps["reward"], risks, floor=np.abs(bps).max())


@pytest.mark.parametrize(
    ("id", "parameters"),
    [
        ("MarketMaking-v0", {"sigma": 1e15, "risk_aversion": 1e15}),
        ("OptimalExecution-v0", {"s0": 1e-40}),
        ("OptimalExecution-v0", {"sigma": 1e-50}),
        ("OptimalExecution-v0", {"total_time": 5e-324}),
        ("OptimalExecution-v0", {"initial_inventory": 1e-43}),
        ("Trading-v0", {"positions": [1e300]}),
        ("Portfolio-v0", {"sigma": 1e200}),
    ],
)
def test_parameters_that_float32_cannot_carry_are_refused(id, parameters):
    with pytest.raises(ValueError, match=rf"{next(iter(parameters))}.*(limit of|at most) 1e\+"):
        sekai.make_tensor(id, **parameters)


def test_so_are_those_of_a_model():
    with pytest.raises(ValueError, match="s0 must be at least 1e-30"):
        finance.MeanReverting(theta=0, s0=1e-50)
    with pytest.raises(ValueError, match="xi.* must be at most"):
        finance.Heston(kappa=0, xi=1e6, v0=1e-12, dt=1e15)


def test_a_flow_may_cancel_next_to_never():
    flows = (finance.ZeroIntelligenceFlow(cancel_rate=rate) for rate in (5e-324, 0))
    rarely, never = (sekai.make("LimitOrderBook-v0", flow=flow).capacity for flow in flows)
    assert rarely == never


BOOKS = keywords(
    {
        "flow": st.builds(
            finance.ZeroIntelligenceFlow,
            sizes(1e-9, 5.0, 2.0),
            sizes(0.1, 5.0, 0.0),
            sizes(1e-3, 0.5, 0.0, 5e-324),
            st.sampled_from([10, 1, 10_000]),
            sizes(1e-3, 1e15, 0.0),
            sizes(1.0, 1e4, 3.0),
        ),
        "mid_price": st.sampled_from([10_000, 2, 3, 10**10]),
        "session_length": sizes(1e-9, 1.0, 0.3, 0.9),
        "warmup": st.sampled_from([0.0, 0.2]),
        "order_size": st.sampled_from([1, 7, 10**6]),
        "max_inventory": st.integers(1, 3),
        "decision_interval": st.sampled_from([1 / 3, 0.3, 2.0]),
        "levels": st.integers(1, 3),
        "max_trades": st.integers(1, 3),
        "max_quote_offset": st.sampled_from([2, 1, 10_000]),
        "inventory_penalty": ANY_OR_ZERO,
    }
).map(
    lambda p: (
        p
        | {"max_inventory": p["max_inventory"] * p["order_size"]}
        | {"decision_interval": p["decision_interval"] * p["session_length"]}
    )
)


@every_front
@examples(3)
@given(BOOKS, SEEDS)
def test_a_traders_wealth_is_its_cash_and_inventory(front, parameters, seed):
    env = build(front, "LimitOrderBook-v0", parameters)
    for steps in episodes(env, seed, 4):
        held, cash, wealth = steps["inventory"], steps["cash"], steps["wealth"]
        assert np.abs(held).max() <= env.max_inventory and (steps["spread"] >= 1).all()
        idle = steps["fills"] == 0
        assert not np.diff(held, prepend=0)[idle].any() and not np.diff(cash, prepend=0)[idle].any()
        assert_adds_up(front, env.session_length, steps["dt"])
        assert_adds_up(front, wealth[-1], cash[-1], held[-1] * steps["mid_price"][-1])
        penalties = env.inventory_penalty * held**2 * steps["dt"]
        assert_adds_up(front, wealth[-1], steps["reward"], penalties, floor=np.abs(wealth).max())
