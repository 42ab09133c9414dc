"""LimitOrderBookEnv and LimitOrderBookMarket."""

import tracemalloc

import numpy as np
import pytest
from pytest import approx

from sekai import baselines
from sekai.envs.finance import LimitOrderBookEnv, LimitOrderBookMarket
from sekai.errors import InvalidAction, ResetRequired
from sekai.finance import Side, ZeroIntelligenceFlow
from tests.reference.book_statistics import disagreements

BID, ASK = Side.BID, Side.ASK
IDLE, JOIN, BUY, SELL = [0, 0, 1], [1, 1, 1], [0, 0, 2], [0, 0, 0]


class Scripted(ZeroIntelligenceFlow):
    """Bids at 99 and 97 and asks at 101 and 103, and then only the calls that a test lines up."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def initialise(self, book, rng, *, mid):
        for side, price, size in (BID, 99, 2), (BID, 97, 5), (ASK, 101, 1), (ASK, 103, 1):
            book.limit(side, price, size)

    def advance(self, book, rng, until):
        calls, self.calls = self.calls, []
        return [fill for name, *arguments in calls for fill in getattr(book, name)(*arguments)[1]]


class Recorded(ZeroIntelligenceFlow):
    def advance(self, book, rng, until):
        self.fills = super().advance(book, rng, until)
        return self.fills


def scripted(cls=LimitOrderBookEnv, **parameters):
    env = cls(flow=Scripted(), mid_price=100, **parameters)
    env.reset(seed=0)
    return env


def quotes(env, owner=0):
    return {order.side: order.price for order in env.book.orders_of(owner)}


def test_an_untraded_book_has_the_reference_statistics():
    env, rows, depths = LimitOrderBookEnv(flow=Recorded()), [], []
    for seed in range(30):
        env.reset(seed=seed)
        for _ in range(300):
            observation, reward, _, _, info = env.step(IDLE)
            assert reward == 0 and env.book.mid() == info["mid_price"]
            fills, prices = env.flow.fills, [order.price for order in env.book.orders_of(-1)]
            trading = len(fills), sum(f.quantity for f in fills), len({f.taker_order_id for f in fills})
            resting = len(prices), env.book.n_levels(BID), max(prices) - min(prices)
            rows.append((info["spread"], info["mid_price"], *trading, *resting))
            depths.append(observation["book"][:, 1::2])
    names = "spread", "mid", "fills", "lots", "market_orders", "orders", "bid_levels", "width"
    samples = dict(zip(names, np.reshape(np.transpose(rows), (8, 30, 300)), strict=True))
    depth = np.reshape(depths, (30, 300, 5, 2))
    assert disagreements(depth=depth, **samples) == {}
    assert "depth 1" in disagreements(depth=1.1 * depth, **samples)


def test_a_step_by_hand():
    env = scripted(levels=3, max_trades=2, session_length=8, decision_interval=2, inventory_penalty=0.25)
    env.flow.calls = [("market", ASK, 1), ("market", ASK, 3)]
    observation, reward, *flags, info = env.step([1, 3, 1])
    assert observation["book"].tolist() == [[-2, 4, 2, 1], [0, 0, 4, 2], [0, 0, 0, 0]]
    assert observation["trades"]["values"].tolist() == [[0, 1, -1], [-2, 1, -1]]
    assert observation["agent"] == approx([1 / 20, 0.75, 0, 1, 0, 1])
    assert (reward, flags) == (-0.5, [False, False])
    account = {"inventory": 1, "cash": -99.0, "wealth": 0.0, "fills": 1}
    assert info == {"timestamp": 2.0, "dt": 2.0, "mid_price": 99.0, "spread": 4, **account}
    env.inventory_penalty = 1
    assert env.step(IDLE).reward == -2


def test_a_quote_keeps_its_place_until_it_moves():
    env = scripted()
    env.flow.calls = [("limit", BID, 99, 4)]
    ahead = [env.step([level, 0, 1]).observation["agent"][4] for level in (1, 1, 3, 1)]
    assert ahead == [2, 2, 5, 6]


def test_a_joining_quote_stays_alone_at_the_best_price_and_follows_a_better_one():
    env = scripted()
    env.flow.calls = [("market", ASK, 2)]
    env.step([1, 0, 1])
    alone = env.book.orders_of(0)
    env.flow.calls = [("limit", BID, 100, 1)]
    env.step([1, 0, 1])
    assert env.book.orders_of(0) == alone and quotes(env) == {BID: 99}
    env.step([1, 0, 1])
    assert quotes(env) == {BID: 100}


def test_a_market_order_passes_over_the_traders_own_quote():
    env = scripted()
    env.flow.calls = [("market", BID, 1)]
    env.step([0, 1, 1])
    alone = env.book.orders_of(0)
    info = env.step([0, 1, 2]).info
    assert (info["cash"], info["fills"], env.book.orders_of(0)) == (-103, 1, alone)


def test_a_swept_side_keeps_the_last_mid():
    env = scripted(order_size=5, inventory_penalty=0)
    _, reward, _, _, info = env.step(BUY)
    assert (reward, info["mid_price"], info["spread"], info["inventory"]) == (-4, 100, 2, 2)
    env.flow.calls = [("limit", BID, 105, 1)]
    env.step(IDLE)
    env.step([0, 1, 1])
    assert quotes(env) == {ASK: 106}  # the remembered 101 would cross


class Timed(Scripted):
    """Makes each call once the book's clock has passed its time."""

    def advance(self, book, rng, until):
        due = [call for time, call in self.calls if book.time < time <= until]
        return [fill for name, *arguments in due for fill in getattr(book, name)(*arguments)[1]]


def late(*calls, **parameters):
    env = LimitOrderBookEnv(flow=Timed(), mid_price=100, warmup=0, latency=0.5, **parameters)
    env.flow.calls = calls
    env.reset(seed=0)
    return env


def test_a_late_quote_counts_from_the_price_that_was_seen_and_stops_short_of_the_new_one():
    env = late((0.2, ("limit", BID, 100, 1)))
    env.step(JOIN)
    assert quotes(env) == {BID: 99, ASK: 101}
    env = late((0.2, ("limit", ASK, 98, 3)))
    env.step(JOIN)
    assert quotes(env) == {BID: 97, ASK: 101}


def test_a_quote_can_be_hit_while_its_cancellation_is_on_its_way():
    for time, inventory in ((1.4, 1), (1.6, 0)):
        env = late((time, ("market", ASK, 3)))
        env.step(JOIN)
        assert env.step(IDLE).info["inventory"] == inventory


def test_a_side_can_close_on_the_way_but_does_not_reopen():
    env = late((1.2, ("market", ASK, 3)), (2.2, ("market", BID, 2)), max_inventory=1)
    env.step(JOIN)
    assert env.step([1, 1, 2]).info["inventory"] == 1 and quotes(env) == {ASK: 101}
    assert env.step([1, 0, 2]).info["inventory"] == 0 and quotes(env) == {}


def test_fees_are_shares_of_the_value_traded():
    env = scripted(maker_fee=-0.001, taker_fee=0.002, inventory_penalty=0)
    env.flow.calls = [("market", ASK, 3)]
    _, reward, _, _, info = env.step([1, 0, 2])
    assert info["cash"] == approx(-101 * 1.002 - 99 * 0.999)
    assert reward == approx(info["wealth"]) == approx(info["cash"] + 2 * 100)


def test_masked_parts_do_nothing():
    env = scripted(max_inventory=1, max_quote_offset=2)
    env.step([1, 1, 2])
    assert quotes(env) == {ASK: 103}
    assert [part.tolist() for part in env.action_mask()] == [[1, 0, 0], [1, 1, 1], [1, 1, 0]]
    assert env.step([1, 0, 2]).info["fills"] == 0 and quotes(env) == {}
    assert env.step([1, 0, 0]).info["inventory"] == 0 and quotes(env) == {}


@pytest.mark.parametrize("order_size", [1, 3])
@pytest.mark.parametrize("mid_price", [3, 10_000])
@pytest.mark.parametrize("limit_rate", [1, 10])
def test_any_actions_keep_the_book_and_the_accounts_sound(order_size, mid_price, limit_rate, monkeypatch):
    flow = ZeroIntelligenceFlow(limit_rate)
    parameters = {"order_size": order_size, "mid_price": mid_price, "max_inventory": 4, "max_quote_offset": 2}
    env = LimitOrderBookMarket(
        3, decision_intervals=[1, 1, 2.5], tie_break="random", flow=flow, session_length=60, **parameters
    )
    lots, cash, take = np.zeros(4, int), np.zeros(4, int), type(env.book)._take

    def accounted(book, side, quantity, owner, fills, **limits):
        seen, left = len(fills), take(book, side, quantity, owner, fills, **limits)
        for fill in fills[seen:]:
            assert fill.maker_owner != owner or owner == -1
            for party, bought in (owner, side * fill.quantity), (fill.maker_owner, -side * fill.quantity):
                lots[party] += bought
                cash[party] -= bought * fill.price
        return left

    monkeypatch.setattr(type(env.book), "_take", accounted)
    rng, returns, extreme = np.random.default_rng(0), np.zeros(3), 0
    env.reset(seed=1)
    while env.agents:
        result = env.step({agent: rng.integers(3, size=3) for agent in env.acting})
        assert env.book.spread() is None or env.book.spread() > 0
        assert all(env.observation_space(agent).contains(seen) for agent, seen in result.observations.items())
        for i, (agent, info) in enumerate(result.info.items()):
            assert (info["inventory"], info["cash"]) == (lots[i], cash[i])
            assert all(
                abs(lots[i] + o.side * o.quantity) <= 4 and o.price >= 1 for o in env.book.orders_of(i)
            )
            returns[i] += result.rewards[agent] + 0.01 * lots[i] ** 2 * info["dt"]
            assert returns[i] == approx(cash[i] + lots[i] * info["mid_price"], abs=1e-9)
        extreme = max(extreme, *abs(lots[:3]))
    assert extreme == 4


@pytest.mark.parametrize(
    ("length", "interval", "times"), [(2.5, 1, [1, 2, 2.5]), (2.1, 0.7, [0.7, 1.4, 2.1])]
)
def test_the_last_step_ends_with_the_session(length, interval, times):
    env = scripted(session_length=length, decision_interval=interval)
    results = [env.step(IDLE) for _ in range(env.n_steps)]
    assert [result.info["timestamp"] for result in results] == times
    assert [result.info["dt"] for result in results] == approx(np.diff([0, *times]))
    assert [result.terminated for result in results] == [False, False, True]
    assert (env.elapsed_steps, results[-1].observation["agent"][1]) == (3, 0)
    with pytest.raises(ResetRequired):
        env.step(IDLE)


def decision_times(env, seed=0):
    result, times = env.reset(seed=seed), {agent: [] for agent in env.possible_agents}
    while env.agents:
        assert list(result.observations) == env.acting
        for agent in env.acting:
            times[agent].append(result.info[agent]["timestamp"])
        result = env.step(dict.fromkeys(env.acting, IDLE))
        assert [agent for agent, info in result.info.items() if info["acting"]] == env.acting
    assert list(result.observations) == env.possible_agents and all(result.terminated.values())
    return list(times.values())


def test_each_trader_has_a_clock():
    env = LimitOrderBookMarket(decision_intervals=[1, 2], session_length=4)
    assert decision_times(env) == [[0, 1, 2, 3], [0, 2]]
    assert env.elapsed_steps == 4
    env.reset()
    assert env.elapsed_steps == 0
    fast, slow = decision_times(LimitOrderBookMarket(decision_intervals=[0.1, 0.3], session_length=9))
    assert len(fast) == 90 and fast[::3] == slow


def test_every_baseline_that_a_market_lists_can_trade_in_it():
    env = LimitOrderBookMarket(warmup=1)
    observation = env.reset(seed=0).observations["trader_1"]
    actions = {name: policy(env, observation).tolist() for name, policy in baselines.for_env(env).items()}
    assert actions == {"inventory_skew": JOIN, "join_both_quotes": JOIN, "no_quotes": IDLE}
    with pytest.raises(ValueError, match="which agent"):
        baselines.random(env, observation)


def test_jitter_scales_each_wait():
    env = LimitOrderBookMarket(decision_intervals=[1, 2], jitter=0.2, flow=Scripted())
    for times, interval in zip(decision_times(env), (1, 2), strict=True):
        factors = np.diff(times) / interval
        assert 0.8 <= factors.min() < 0.82 and 1.18 < factors.max() <= 1.2


@pytest.mark.parametrize(("tie_break", "expected"), [("name", {2}), ("random", {2, 3})])
def test_ties_decide_the_queue(tie_break, expected):
    env, ahead = scripted(LimitOrderBookMarket, tie_break=tie_break), set()
    for seed in range(12):
        env.reset(seed=seed)
        ahead.add(env.step({"trader_1": JOIN, "trader_0": JOIN}).observations["trader_0"]["agent"][4])
    assert ahead == expected


def test_one_trader_fills_another():
    env = scripted(LimitOrderBookMarket, order_size=3, max_inventory=3)
    info = env.step({"trader_0": [1, 0, 1], "trader_1": SELL}).info
    assert [(i["inventory"], i["cash"], i["fills"]) for i in info.values()] == [(1, -99, 1), (-3, 297, 2)]
    assert env.action_mask("trader_1")[2].tolist() == [0, 1, 1]


def test_a_market_of_one_is_the_single_env():
    env, market = LimitOrderBookEnv(session_length=30), LimitOrderBookMarket(1, session_length=30)
    env.reset(seed=3), market.reset(seed=3), env.action_space.seed(0)
    while market.agents:
        action = env.action_space.sample()
        single, shared = env.step(action), market.step({"trader_0": action})
        shared.info["trader_0"].pop("acting")
        np.testing.assert_equal([part["trader_0"] for part in shared], list(single))


def test_refused_steps_change_nothing():
    env = scripted(LimitOrderBookMarket)
    for actions, word in ({"trader_0": BUY}, "trader_1"), (dict.fromkeys([*env.agents, "x"], BUY), "'x'"):
        with pytest.raises(ValueError, match=word):
            env.step(actions)
    with pytest.raises(InvalidAction):
        env.step({"trader_0": BUY, "trader_1": [9, 0, 1]})
    with pytest.raises(ValueError, match="start"):
        env.reset(options={"start": 1})
    assert len(env.book) == 4 and env.step(dict.fromkeys(env.agents, IDLE)).info["trader_0"]["timestamp"] == 1
    with pytest.raises(ResetRequired):
        LimitOrderBookMarket().step({})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_agents", 0),
        ("decision_intervals", [1]),
        ("decision_intervals", 0),
        ("jitter", 1),
        ("tie_break", ""),
    ],
)
def test_bad_markets_are_refused(name, value):
    with pytest.raises(ValueError, match=name):
        LimitOrderBookMarket(**{name: value})


@pytest.mark.parametrize("session_length", [10, 1000])
def test_memory_is_flat(session_length):
    env, held = LimitOrderBookEnv(session_length=session_length, warmup=1), []
    env.reset(seed=0)
    tracemalloc.start()
    for step in range(500):
        if env.step([1 + step % 2, 1, 1]).done:
            env.reset()
        if step in (104, 494):
            held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 40_000  # the fills alone of these steps would take 400,000 bytes
