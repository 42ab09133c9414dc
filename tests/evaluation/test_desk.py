"""What `evaluate` reports in a recorded book."""

import math

import numpy as np
import pytest
from pytest import approx

import sekai
from sekai import baselines
from tests.markets.order_flow import at, random_messages, recording, scripted

MAKING = "BookReplay-v0"
# A hidden sale of 3 lots reaches the bid at 99. Then the mid falls by one tick, and later by ten more.
MESSAGES = [
    *((0.5, "T", 0, 99, 3, 0), (1.5, "C", 1, 99, 10, 1)),
    *((8.5, "A", 1, 77, 1, 5), (8.5, "C", 1, 97, 10, 2)),
]
FRONTS = {
    "single": lambda **terms: sekai.make(MAKING, **terms),
    "vec": lambda **terms: sekai.make_vec(MAKING, 2, **terms),
    "tensor": lambda **terms: sekai.make_tensor(MAKING, 2, **terms),
}


def bid_then_buy(env, observation):
    """Two quotes, of which the first is hit, and a market order on the last step."""
    steps = np.asarray(env.elapsed_steps)
    return np.array([[1, 0, 1], [0, 2, 1], [0, 0, 2]])[steps.clip(max=2)]


@pytest.mark.parametrize("front", FRONTS)
def test_the_measures_and_the_episode_by_hand(front):
    terms = {"session_length": 3, "order_size": 5, "sampler": 0, "close_out": False}
    env = FRONTS[front](data=scripted(*MESSAGES, until=12), **terms)
    result = sekai.evaluate(env, {"mine": bid_then_buy, "idle": baselines.no_quotes}, 3, progress=False)
    mine = result["mine"]
    assert (mine["quotes_filled"], mine["passive_share"]) == (0.5, 3 / 8)
    # The market order is less than ten steps from the end of the recording.
    assert (mine["mid_move_1"], mine["mid_move_10"]) == (approx(3 * -1 / 8), -11)
    assert math.isnan(result["idle"]["passive_share"]) and "37.5%" in str(result)
    assert getattr(env, "autoreset", True)

    episode = result.episode("mine").fillna(0)
    assert list(episode.index) == [at(seconds) for seconds in range(4)] and list(result.starts) == [at(0)] * 3
    columns = [
        "inventory",
        "bought",
        "buy_price",
        "sold",
        "bid_quote",
        "ask_quote",
        "bid_price_1",
        "ask_size_1",
    ]
    expected = [[0, 0, 0, 0, 0, 0, 99, 10], [3, 3, 99, 0, 99, 0, 99, 10], [3, 0, 0, 0, 0, 102, 97, 10]]
    assert episode[columns].to_numpy().tolist() == [*expected, [8, 5, 101, 0, 0, 0, 97, 10]]
    bought = result.plot_episode("mine").axes[0].collections[-2].get_offsets()
    assert bought[:, 1].compressed().tolist() == [99, 101]


def evaluated(market, messages, action, **terms):
    """One episode of the same action, from the open."""
    env = sekai.make(market, data=scripted(*messages), session_length=3, sampler=0, **terms)
    return sekai.evaluate(env, {"mine": lambda env, observation: action}, 1, progress=False)


def test_a_fall_of_the_mid_is_in_a_sellers_favour():
    messages = [(0.5, "T", 0, 101, 3, 0), (1.5, "C", 1, 99, 10, 1)]
    assert evaluated(MAKING, messages, [0, 1, 1], order_size=5, close_out=False)["mine"]["mid_move_1"] == 1


@pytest.mark.parametrize(
    ("market", "action", "terms", "share"),
    [
        ("ExecutionReplay-v0", [0, 0], {"initial_inventory": 20}, 0),
        ("ExecutionReplay-v0", [0, 0], {"initial_inventory": 50}, 30 / 50),
        (MAKING, [0, 0, 2], {"order_size": 8, "max_inventory": 24, "recovery_time": 0}, 4 / 48),
    ],
)
def test_the_share_that_traded_beyond_the_twenty_recorded_lots_is_reported(market, action, terms, share):
    result = evaluated(market, [], action, **terms)
    assert result["mine"]["beyond_depth"] == approx(share) and "beyond depth" in str(result)


def test_a_quote_that_fills_in_two_parts_counts_once():
    messages = [(0.5, "T", 0, 99, 2, 0), (1.5, "T", 0, 99, 2, 0)]
    result = evaluated(MAKING, messages, [1, 1, 1], order_size=5)
    assert list(result.episode("mine")["bought"]) == [0, 2, 2, 0]
    assert result["mine"]["quotes_filled"] == 0.5  # the ask never trades


@pytest.mark.parametrize(
    ("market", "action", "terms", "drawn"),
    [
        (MAKING, [0, 1, 1], {}, 3),
        (MAKING, [0, 1, 1], {"max_inventory": 1}, 1),
        ("ExecutionReplay-v0", [1, 0], {"initial_inventory": 2}, 2),
    ],
)
def test_quotes_that_were_filled_in_their_step_are_drawn(market, action, terms, drawn):
    messages = [(seconds, "T", 0, 101, 9, 0) for seconds in (0.5, 1.5, 2.5)]
    result = evaluated(market, messages, action, **terms)
    episode = result.episode("mine")
    assert episode["sold"].sum() == drawn and episode["ask_quote"].equals(episode["sell_price"])
    asks = result.plot_episode("mine").axes[0].collections[-3].get_segments()
    assert [line[0, 1] for line in asks if len(line)] == [101] * drawn


def test_windows_of_one_day_overlap_and_those_of_two_do_not():
    day = 86_400 * 10**9
    today = random_messages(0, 30)
    orders = {message.order_id for message in today}
    tomorrow = [one._replace(time=one.time + day, order_id=one.order_id + max(orders)) for one in today]
    tomorrow.insert(0, tomorrow[0]._replace(action="R", side=0, size=0, order_id=0))
    worth = []
    for messages in (today, today + tomorrow):
        env = sekai.make_tensor("ExecutionReplay-v0", 400, data=recording(messages), session_length=10)
        worth.append(sekai.evaluate(env, baselines.twap, 400, progress=False).independent_episodes)
    assert 2 < worth[0] < 3 and worth[1] == approx(2 * worth[0], rel=0.1)


def test_a_batch_of_single_envs_is_evaluated_without_the_desk():
    terms = {"data": recording(random_messages(0, 30)), "session_length": 5}
    looped, native = (
        sekai.make_vec(MAKING, 2, vectorization_mode=mode, **terms) for mode in ("sync", "native")
    )
    results = [sekai.evaluate(env, baselines.inventory_skew, 4, progress=False) for env in (looped, native)]
    assert results[0].returns.to_numpy() == approx(results[1].returns.to_numpy())
    with pytest.raises(ValueError, match="batch of single envs"):
        results[0].episode()
