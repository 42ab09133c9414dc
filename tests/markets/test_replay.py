"""BookReplay-v0 and ExecutionReplay-v0: the fill rules, against a plain reference and by hand."""

import json

import numpy as np
import pytest
import torch
from pytest import approx

import sekai
from sekai import baselines
from sekai.cli import main
from sekai.finance import BookData, OrderBook, SequentialStart, Side, ZeroIntelligenceFlow, read_book
from sekai.finance._book.recorded.recording import ADD, FILL, REMOVE
from tests.conformance.helpers import assert_same
from tests.finance import order_flow_files as files
from tests.markets.order_flow import OPEN, at, random_messages, recording, scripted
from tests.reference import replay as reference

MAKING, EXECUTION = "BookReplay-v0", "ExecutionReplay-v0"
BID, IDLE = [1, 0, 1], [0, 0, 1]
COSTLY = {"latency": 0.25, "maker_fee": -1e-4, "taker_fee": 3e-4, "recovery_time": 2.0}
DESK = {"instruments": 2, "max_quote_offset": 2, "max_improvement": 3, "quote_sizes": (2, 1, 5)}
DESK |= {"maker_fee_per_lot": -0.002, "taker_fee_per_lot": 0.003}


def beside_the_reference(market, seed, parameters):
    """(a batch, its first result, a reference agent for each row), from several starts.

    With "instruments", every other row is in a second one, which has larger lots and fewer levels.
    """
    starts, terms = range(1, 30, 4), {"session_length": 25, "levels": 3, "max_trades": 5} | parameters
    books = [(random_messages(seed), 4, 1), (random_messages(seed + 9), 3, 0.5)][
        : terms.pop("instruments", 1)
    ]
    data = [recording(messages, levels=kept, lot_size=lot) for messages, kept, lot in books]
    places = [row % len(books) for row in range(len(starts))]
    env = sekai.make_tensor(market, len(starts), data=data, dtype=torch.float64, autoreset=False, **terms)
    td = env.reset(seed=0, options={"start": [at(start) for start in starts], "recording": places})
    assert td["info", "recording"].tolist() == places
    agents = []
    for start, (messages, kept, lot) in zip(starts, [books[place] for place in places], strict=True):
        in_lots = [message._replace(size=round(message.size / lot)) for message in messages]
        per_lot = [fee / (0.01 * lot) for fee in (env.maker_fee_per_lot, env.taker_fee_per_lot)]
        fees = {"maker_fee": env.maker_fee, "taker_fee": env.taker_fee, "per_lot": per_lot}
        agents.append(reference.Agent(in_lots, at(start).value, kept, **fees))
    return env, td, agents


def assert_sees_the_same(td, agent, mirror=1):
    book, trades = agent.seen(3, 5, mirror)
    seen = td["observation"]
    assert seen["book"].tolist() == book and seen["trades", "values"][: len(trades)].tolist() == trades
    assert seen["trades", "mask"].sum() == len(trades) and td["info", "fills"] == len(agent.traded)


def sticky_actions(env, seed):
    """Repeats keep places in the queue, and some actions are masked."""
    rng, shape = np.random.default_rng(seed), (env.num_envs, len(env.action_space.nvec))
    actions = np.ones(shape, np.int64)
    for _ in range(env.n_steps):
        actions = np.where(rng.random(shape) < 0.7, actions, rng.integers(env.action_space.nvec, size=shape))
        yield actions


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "parameters",
    [
        {"max_inventory": 3, "recovery_time": 0},
        COSTLY | {"order_size": 7, "max_inventory": 20, "max_quote_offset": 3},
        COSTLY | {"order_size": 30, "max_inventory": 90, "decision_interval": 0.5, "max_quote_offset": 2},
        {"max_inventory": 5, "close_out": False},
        DESK | {"order_size": 3, "max_inventory": 24},
        DESK | COSTLY | {"order_size": 3, "max_inventory": 24},
    ],
    ids=["one lot", "costly", "large", "marked at the mid", "desk", "costly desk"],
)
def test_market_making_equals_the_reference(parameters, seed):
    env, td, agents = beside_the_reference(MAKING, seed, parameters)
    passive = 0
    for step, actions in enumerate(sticky_actions(env, seed), 1):
        td = env.step(actions)
        for row, agent in enumerate(agents):
            reward = reference.making_step(agent, actions[row].tolist(), env, step == env.n_steps)
            assert td["reward"][row] == approx(reward, abs=1e-8)
            assert_sees_the_same(td[row], agent)
            own = [1 in agent.quotes, -1 in agent.quotes, agent.ahead(1), agent.ahead(-1)]
            assert td["observation", "agent"][row, 2:].tolist() == own
            assert (td["info", "inventory"][row], td["info", "cash"][row]) == (
                round(agent.inventory),
                approx(agent.cash),
            )
            passive += any(isinstance(order, reference.Order) for order in agent.traded)
    assert td["terminated"].all() and passive > 20


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "parameters",
    [
        {"initial_inventory": 45, "order_size": 2, "max_slices": 1},
        COSTLY
        | {"side": "buy", "initial_inventory": 130, "order_size": 7, "max_slices": 1, "max_quote_offset": 2},
        COSTLY | {"initial_inventory": 2000, "order_size": 9, "max_slices": 3},
        {"side": "buy", "initial_inventory": 2000, "order_size": 9},
        {"initial_inventory": 30_000},
        DESK
        | COSTLY
        | {"side": "both", "initial_inventory": sekai.Uniform(60, 400.5), "order_size": 2, "max_slices": 1},
    ],
    ids=["small", "buying", "beyond the depth", "buying beyond it", "down to one tick", "desk"],
)
def test_execution_equals_the_reference(parameters, seed):
    env, td, agents = beside_the_reference(EXECUTION, seed, parameters)
    first_mids, returns, running = [agent.mid() for agent in agents], 0, dict(enumerate(agents))
    lots, is_drawn = td["info", "inventory"].tolist(), env.side == "both"
    sides = td["info", "side"].tolist() if is_drawn else [1 if env.side == "buy" else -1] * len(agents)
    assert set(sides) == {1, -1} and len(set(lots)) > 5 if is_drawn else set(lots) == {env.initial_inventory}
    for step, actions in enumerate(sticky_actions(env, seed), 1):
        td = env.step(actions)
        returns = returns + td["reward"]
        for row, agent in list(running.items()):
            left = reference.execution_step(
                agent, actions[row].tolist(), env, step == env.n_steps, sides[row], lots[row]
            )
            mirror = -sides[row] if is_drawn else 1
            assert_sees_the_same(td[row], agent, mirror)
            gain = agent.cash + agent.inventory * first_mids[row]
            assert returns[row] == approx(1e4 * gain / (first_mids[row] * lots[row]), abs=1e-8)
            own = [left / lots[row], 1 - step / env.n_steps, len(agent.quotes)]
            own += [agent.ahead(1) + agent.ahead(-1), mirror * (agent.mid() - first_mids[row])]
            assert td["observation", "agent"][row].tolist() == approx(own)
            assert (td["info", "inventory"][row], td["terminated"][row]) == (left, left == 0)
            assert td["info", "lots_beyond_depth"][row] == agent.beyond_depth
            if not left:
                assert td["info", "shortfall_bps"][row] == approx(-returns[row])
                del running[row]
    assert not running


def joined(*messages, actions=(BID,) * 4, **parameters):
    """The results of bidding at 99, behind order 1, from one second after the open.

    Four steps do not repay building a kernel, and the tests against the reference cover that.
    """
    env = sekai.make(MAKING, data=scripted(*messages), session_length=5, compile=False, **parameters)
    env.reset(options={"start": at(1)})
    return [env.step(action) for action in actions]


def inventories(results):
    return [result.info["inventory"] for result in results]


def lots_ahead(results):
    return [result.observation["agent"][4] for result in results]


def fill(time, order_id, price, size):
    """Of a bid."""
    return (
        (time, "T", -1, price, size, 0),
        (time, "F", 1, price, size, order_id),
        (time, "C", 1, price, size, order_id),
    )


def test_a_cancellation_behind_the_agent_does_not_move_it_up():
    results = joined((1.5, "A", 1, 99, 6, 5), (2.5, "C", 1, 99, 6, 5), (3.5, "C", 1, 99, 4, 1))
    assert lots_ahead(results) == [10, 10, 6, 6]


def test_an_order_of_the_same_instant_is_ahead():
    assert inventories(joined((1, "A", 1, 99, 6, 5), *fill(1.5, 1, 99, 10), *fill(1.6, 5, 99, 6)))[-1] == 0


def test_a_trade_fills_no_more_than_its_size_and_the_rest_keeps_its_place():
    behind = (1.5, "A", 1, 99, 6, 5)
    results = joined(behind, *fill(2.5, 1, 99, 10), *fill(2.6, 5, 99, 2), *fill(3.5, 5, 99, 4), order_size=5)
    assert inventories(results) == [0, 2, 5, 5] and lots_ahead(results)[:2] == [10, 0]
    assert [result.info["fills"] for result in results] == [0, 1, 1, 0]


@pytest.mark.parametrize(("size", "filled"), [(4, 0), (10, 0), (12, 1)])
def test_a_modified_order_keeps_its_place_unless_it_grows(size, filled):
    results = joined((1.5, "M", 1, 99, size, 1), *fill(2.5, 1, 99, 3))
    assert inventories(results)[1] == filled and lots_ahead(results)[0] == (0 if filled else size)


def test_an_order_that_is_moved_onto_the_agents_price_fills_it():
    gone = (1.2, "C", 1, 99, 10, 1)
    assert inventories(joined(gone, (1.5, "M", -1, 99, 2, 3), order_size=5))[0] == 2
    # One that only grows there has had its say.
    assert inventories(joined(gone, (1.5, "M", -1, 99, 2, 3), (1.6, "M", -1, 99, 4, 3), order_size=5))[0] == 2


@pytest.mark.parametrize(
    ("prices", "filled"),
    [((99, 98), 2), ((98, 99), 2), ((100, 99, 98, 99), 2), ((99, 100, 98), 4), ((100,), 0)],
)
def test_an_order_that_moves_fills_a_quote_only_as_it_comes_within_reach(prices, filled):
    moves = [(1.3 + step / 10, "M", -1, price, 2, 3) for step, price in enumerate(prices)]
    assert inventories(joined((1.2, "C", 1, 99, 10, 1), *moves, order_size=9))[0] == filled


@pytest.mark.parametrize(("traded", "shown", "filled"), [(10, 10, 1), (10, 4, 1), (13, 7, 1), (9, 1, 0)])
def test_an_iceberg_goes_to_the_back_once_all_that_it_showed_has_traded(traded, shown, filled):
    hit = (1.5, "T", -1, 99, traded, 70), (1.5, "F", 1, 99, traded, 1), (1.50001, "M", 1, 99, shown, 1)
    results = joined(*hit, *fill(2.5, 1, 99, 1))
    assert inventories(results)[:2] == [0, filled] and lots_ahead(results)[0] == 1 - filled


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(("order_id", "filled"), [(1, 0), (5, 3), (77, 3)], ids=["ahead", "behind", "hidden"])
def test_a_trade_with_no_side_takes_the_place_of_the_order_that_it_fills(side, order_id, filled):
    implied = (2.5, "T", 0, 99, 3, 0), (2.5, "F", side, 99, 3, order_id), (2.5, "C", 1, 99, 3, order_id)
    result = joined((1.5, "A", 1, 99, 6, 5), *implied, order_size=9)[1]
    assert result.info["inventory"] == filled and result.observation["trades"]["mask"].sum() == 1


def test_trades_without_fill_records_work_through_the_queue():
    sweep = (2.5, "T", -1, 99, 12, 70), (2.50001, "C", 1, 99, 10, 1), (2.50001, "M", 1, 99, 4, 5)
    results = joined((1.5, "A", 1, 99, 6, 5), *sweep, (2.6, "C", 1, 99, 1, 5), order_size=9)
    assert inventories(results)[:2] == [0, 2]


def test_an_aggressors_own_fill_is_no_fill_of_a_resting_order():
    # A buyer lifts the offer. Read as a resting bid's, its own F would be at a worse price than the agent's.
    lifted = (
        (2.5, "T", 1, 101, 3, 77),
        (2.5, "F", 1, 97, 3, 77),
        (2.5, "F", -1, 101, 3, 3),
        (2.5, "C", -1, 101, 3, 3),
    )
    results = joined(*lifted)
    assert inventories(results)[-1] == 0 and results[-1].observation["trades"]["mask"].sum() == 1


@pytest.mark.parametrize(("price", "filled"), [(98.5, 1), (99, 1), (99.5, 0)])
def test_a_hidden_trade_fills_a_bid_that_it_reaches(price, filled):
    result = joined((1.5, "T", 0, price, 3, 0))[0]
    assert result.info["inventory"] == filled
    assert result.observation["trades"]["values"][0].tolist() == [price - 100, 3, -1]


def test_lots_that_were_taken_come_back_with_time():
    buy, terms = [0, 0, 2], {"order_size": 8, "max_inventory": 99}
    paid = {}
    for recovery in (0, 1 / np.log(2) * 1.001, 1e9):
        results = joined(actions=[buy] * 3, recovery_time=recovery, **terms)
        paid[recovery] = (-np.diff([0, *(result.info["cash"] for result in results)])).tolist()
    never, halved, lasting = paid.values()
    assert never == [808] * 3 and halved == [808, 6 * 101 + 2 * 103, 4 * 101 + 4 * 103]
    assert lasting == [808, 2 * 101 + 6 * 103, 4 * 103]  # what lies beyond the depth does not trade


def test_one_lot_that_was_taken_stays_gone_until_half_of_it_is_back():
    """exp(-2 / 3) is just above a half, and exp(-3 / 3) is below it."""
    sell, alone = [0, 0, 0], (0.5, "C", 1, 99, 9, 1)
    for wait, price in [(0, 97), (1, 97), (2, 99)]:
        results = joined(alone, actions=[sell, *[IDLE] * wait, sell], recovery_time=3)
        assert results[-1].info["cash"] == 99 + price


@pytest.mark.parametrize(("order", "side"), [([0, 0, 2], 1), ([0, 0, 0], -1)])
def test_what_is_held_at_the_end_is_closed_by_a_market_order(order, side):
    """24 lots cost 1 tick each to open. To close, 10 cost 1, 10 cost 3, and 4 beyond the depth cost 4."""
    terms = {"order_size": 8, "max_inventory": 24, "recovery_time": 0, "inventory_penalty": 0.5}
    actions, fee = [order] * 3 + [IDLE] * 2, 1e-3 * (2400 - side * 56)
    closed = joined(actions=actions, taker_fee=1e-3, **terms)[-1]
    marked = joined(actions=actions, taker_fee=1e-3, close_out=False, **terms)[-1]
    assert (marked.reward, marked.info["inventory"], marked.info["fills"]) == (-0.5 * 24**2, side * 24, 0)
    assert (closed.terminated, closed.info["inventory"], closed.info["fills"]) == (True, 0, 1)
    assert closed.reward == approx(marked.reward - 56 - fee)
    assert closed.info["wealth"] == closed.info["cash"] == approx(marked.info["wealth"] - 56 - fee)


def test_later_messages_change_nothing_that_was_seen_before():
    early = [message for message in random_messages(0) if message.time <= at(20).value]
    ids = {message.order_id for message in early}
    other_future = [
        reference.Message(at(20).value + 1 + k, "A", 1, 900 + k, 5, max(ids) + 1 + k) for k in range(3)
    ]
    other_future.append(reference.Message(at(60).value, "T", 0, 1, 500, 0))
    runs = []
    for messages in (random_messages(0), early + other_future):
        env = sekai.make_tensor(
            MAKING, 6, data=recording(messages), session_length=30, compile=False, **COSTLY
        )
        first = env.reset(seed=0, options={"start": at(5)})
        runs.append([first, *(env.step(actions) for actions in sticky_actions(env, 0))])
    assert_same(runs[0][:16], runs[1][:16])
    assert not torch.equal(runs[0][16]["observation", "book"], runs[1][16]["observation", "book"])


def first_fill_in_the_exact_book(data, side, start):
    """The recording's orders go through a matching engine, in which the agent's order really stands."""
    book, ids, events = OrderBook(), {}, list(zip(*(x.tolist() for x in data._recording.events), strict=True))
    has_joined, filled = False, set()
    for time, kind, own_side, price, size, entered in events:
        if time > start and not has_joined:
            book.limit(side, book.best_bid() if side == Side.BID else book.best_ask(), 1, owner=0)
            has_joined = True
        fills, key = [], (entered, own_side, price)
        if kind == ADD:
            order_id, fills = book.limit(own_side, int(price), size)
            ids.setdefault(key, []).append(order_id)
        elif kind == FILL:
            fills = book.market(-own_side, size)[1]
            filled.add((time, key))
        elif kind == REMOVE and (time, key) not in filled:
            book.cancel(next(one for one in ids[key] if book.get(one) and book.get(one).quantity == size))
        if any(one.maker_owner == 0 for one in fills):
            return time
    return None


def test_a_lot_at_the_best_price_fills_at_the_same_event_as_in_the_exact_book():
    data, step = BookData.simulate(ZeroIntelligenceFlow(4, 2), duration=40, seed=3), 10**6
    midnight = data._nanoseconds("start", 0)
    starts = [midnight + seconds * 10**9 for seconds in range(15, 30)]
    tables = sekai.make(MAKING, data=data, decision_interval=step / 1e9, session_length=1).dynamics._tables
    times, found = tables.decisions.time, 0
    for side in Side:
        for start in starts:
            since = int(times.searchsorted(start))
            rows = torch.arange(since, len(times) - 1)
            price = tables.best(tables.at_decision[rows[:1]], side)
            offered = tables.lots_offered(rows, 0, int(side), price, rows[:1]).nonzero()[:, 0]
            expected = first_fill_in_the_exact_book(data, side, start)
            if expected is None or expected > times[-1]:
                assert not len(offered)
            else:
                assert times[since + offered[0]] < expected <= times[since + offered[0]] + step
                found += 1
    assert found > 20


def test_the_market_has_the_spaces_and_the_info_of_the_synthetic_book():
    terms = {"levels": 3, "max_trades": 4, "max_quote_offset": 2}
    replay = sekai.make(MAKING, data=scripted(), session_length=5, **terms)
    book = sekai.make("LimitOrderBook-v0", warmup=0, **terms)
    assert (replay.observation_space, replay.action_space) == (book.observation_space, book.action_space)
    assert list(baselines.for_env(replay)) == list(baselines.for_env(book))
    for one, other in (
        (replay.reset().info, book.reset().info),
        (replay.step(BID).info, book.step(BID).info),
    ):
        assert {key: type(value) for key, value in one.items()} == {
            key: type(value) for key, value in other.items()
        }


def test_execution_baselines_keep_to_their_schedules():
    env = sekai.make(
        EXECUTION, data=scripted(), session_length=6, initial_inventory=12, max_slices=5, recovery_time=0
    )
    sold = {}
    for name in ("twap", "passive_twap", "sell_at_once"):
        result, sold[name] = env.reset(seed=0), []
        while not result.done:
            result = env.step(getattr(baselines, name)(env, result.observation))
            sold[name].append(result.info["lots_traded"])
    assert sold == {"twap": [2] * 6, "passive_twap": [0, 2, 2, 2, 2, 4], "sell_at_once": [5, 5, 2]}
    env.reset(seed=0), env.step([0, 5]), env.step([0, 5])
    assert env.action_mask()[1].tolist() == [1, 1, 1, 0, 0, 0]


def broken_day():
    """Open from 0 to 30 s, crossed from 10.5 to 12.5, and without asks from 20.2 to 21.2."""
    crossed = (10.5, "A", 1, 102, 1, 5), (12.5, "C", 1, 102, 1, 5)
    one_sided = (20.2, "C", -1, 101, 10, 3), (20.2, "C", -1, 103, 10, 4), (21.2, "A", -1, 101, 1, 6)
    return scripted(*crossed, *one_sided, until=30)


def test_no_episode_spans_a_break():
    env = sekai.make_tensor(MAKING, 500, data=broken_day(), session_length=6)
    env.reset(seed=0)
    seconds = (env.recorded_time().view(np.int64) - OPEN) / 1e9
    assert set(seconds) == {0, 1, 2, 3, 4, 13, 14, 22, 23, 24}
    single = sekai.make(MAKING, data=broken_day(), session_length=6, sampler="sequential")
    starts = [(single.reset(), single.recorded_time())[1] for _ in range(3)]
    assert starts == [at(0), at(14), at(0)]


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (11, "lies in a book that is crossed, from 2024-03-05 10:00:10.5"),
        (15, "would run into a book that is one-sided"),
        (25, "would run into time that was not recorded"),
        (-100, "lies in time that was not recorded"),
    ],
)
def test_a_start_without_room_names_the_cause(start, words):
    env = sekai.make(MAKING, data=broken_day(), session_length=6)
    with pytest.raises(ValueError, match=f"{words}.*made_up.csv"):
        env.reset(options={"start": at(start)})


def test_a_halt_has_no_start_and_is_named(tmp_path):
    messages = [*files.MESSAGES, (110, 7, 0, 0, -1, -1), (130, 7, 0, 0, 1, -1)]
    paths = files.lobster(tmp_path, messages, files.BOOK + files.BOOK[-1:] * 2, close=150_000)
    env = sekai.make_tensor(MAKING, 200, data=read_book(paths), session_length=15)
    env.reset(seed=0)
    assert set((env.recorded_time().view(np.int64) - files.MIDNIGHT) / 1e9) == set(range(130, 136))
    with pytest.raises(ValueError, match="lies in a halt, from 2021-03-04 00:01:50 to .*ABC_2021-03-04"):
        env.reset(options={"start": 120})
    with pytest.raises(ValueError, match="lies in a halt.*the next valid start is 2021-03-04 00:02:10$"):
        env.reset(options={"start": 129.5})


@pytest.mark.parametrize(
    ("start", "advice"), [(-1, "next valid start is .*10:00:00$"), (15, "next.*:22$"), (25, "last.*:24$")]
)
def test_a_refused_start_names_a_valid_one(start, advice):
    env = sekai.make(MAKING, data=broken_day(), session_length=6)
    with pytest.raises(ValueError, match=advice):
        env.reset(options={"start": at(start)})


def sampled_seconds(data, **terms):
    """Every start that a sampler can pick, in seconds after the open."""
    env = sekai.make(MAKING, data=data, sampler=SequentialStart(stride=1), **terms)
    seconds = []
    while len(seconds) == len(set(seconds)):
        env.reset()
        seconds.append((int(env.recorded_time().view(np.int64)) - OPEN) / 1e9)
    return seconds[:-1]


@pytest.mark.parametrize(("first_trade", "first_start"), [(60, 0), (60.5, 61), (70, 70)])
def test_no_episode_is_sampled_in_a_wait_of_over_a_minute_for_the_first_trade(first_trade, first_start):
    data = scripted((first_trade, "T", 0, 100, 1, 0), until=80)
    assert sampled_seconds(data, session_length=5) == list(range(first_start, 76))
    env = sekai.make(EXECUTION, data=data, session_length=5)
    env.reset(options={"start": at(3)})
    assert env.recorded_time() == at(3)


def test_each_session_waits_for_a_trade_of_its_own():
    day = 86_400
    never_open = [(day, "A", 1, 60, 1, 5), (day + 90, "A", 1, 60, 1, 6)]
    late = [(2 * day, "A", 1, 60, 1, 7), (2 * day + 700, "T", 0, 100, 1, 0)]
    data = scripted((6, "T", 0, 100, 1, 0), *never_open, *late, until=2 * day + 706)
    assert sampled_seconds(data, session_length=5) == [0, 1, 2 * day + 700, 2 * day + 701]


def test_a_recording_that_has_no_room_after_the_open_or_no_trade_says_so():
    with pytest.raises(ValueError, match="only before the open; its first trade is at 2024-03-05 10:01:38"):
        sekai.make(MAKING, data=scripted((98, "T", 0, 100, 1, 0), until=100), session_length=5)
    with pytest.warns(UserWarning, match="made_up.csv has no trade"):
        sekai.make(MAKING, data=scripted(until=700), session_length=5)


def test_the_command_line_evaluates_a_book(tmp_path, capsys):
    recording(random_messages(0)).save(path := tmp_path / "day.npz")
    command = [
        "evaluate",
        MAKING,
        "--book",
        str(path),
        "--episodes",
        "8",
        "--set",
        "session_length=5",
        "--set",
        "close_out=False",
        "--json",
    ]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["policies"]["join_both_quotes"]["passive_share"] == 1
    assert main(["evaluate", MAKING, "--book", str(tmp_path / "missing.csv")]) == 2
    assert main(["evaluate", "MarketMaking-v0", "--book", str(path)]) == 2
    assert "takes no book" in capsys.readouterr().err


def test_decisions_fall_on_multiples_of_the_interval_from_midnight():
    env = sekai.make(MAKING, data=scripted(until=40), decision_interval=7, session_length=14)
    for start in (at(1.5), str(at(1.5)), 36_001.5):
        env.reset(options={"start": start})
        assert env.recorded_time() == at(8)  # 36,008 is a multiple of 7


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"session_length": 11}, "the longest stretch of .*made_up.csv.* is 10"),
        ({"session_length": 2.5}, "whole number of steps"),
        ({"session_length": 6, "sampler": 36_000}, "the data hold only 10 windows.*is not a time"),
        ({"data": "day.csv"}, "read_book"),
        ({"decision_interval": 1e-7, "session_length": 1e-6}, "decision_interval"),
    ],
)
def test_bad_markets_are_refused(parameters, words):
    with pytest.raises(ValueError, match=words):
        sekai.make(MAKING, **{"data": broken_day()} | parameters)
