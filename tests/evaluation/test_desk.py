"""What `evaluate` reports in a recorded book."""

import json
import math
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import sekai
from sekai import baselines
from sekai.cli import main
from sekai.evaluation import _desk
from tests.markets.order_flow import at, random_messages, recording, records, scripted
from tests.reference import replay as reference

MAKING = "BookReplay-v0"
# A hidden sale of 3 lots reaches the bid at 99. Then the mid falls by one tick, and later by ten more.
MESSAGES = [
    *((0.5, "T", 0, 99, 3, 0), (1.5, "C", 1, 99, 10, 1)),
    *((8.5, "A", 1, 77, 1, 5), (8.5, "C", 1, 97, 10, 2)),
]
FLOW = random_messages(0)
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
    for messages in (today, [*today, *tomorrow]):
        terms = {"data": recording(messages), "session_length": 10, "compile": False}
        env = sekai.make_tensor("ExecutionReplay-v0", 400, **terms)
        worth.append(sekai.evaluate(env, baselines.twap, 400, progress=False).independent_episodes)
    assert 2 < worth[0] < 3 and worth[1] == approx(2 * worth[0], rel=0.1)


def test_a_batch_of_single_envs_is_evaluated_without_the_desk():
    terms = {"data": recording(random_messages(0, 30)), "session_length": 5, "compile": False}
    looped, native = (
        sekai.make_vec(MAKING, 2, vectorization_mode=mode, **terms) for mode in ("sync", "native")
    )
    results = [sekai.evaluate(env, baselines.inventory_skew, 4, progress=False) for env in (looped, native)]
    assert results[0].returns.to_numpy() == approx(results[1].returns.to_numpy())
    with pytest.raises(ValueError, match="batch of single envs"):
        results[0].episode()


def by_the_clock(env, observation):
    """The same actions in every path, which change every other step."""
    nvec = env.action_space.nvec
    table = np.random.default_rng(0).integers(nvec, size=(20, len(nvec)))
    return table[np.asarray(env.elapsed_steps) // 2]


def played_by_the_reference(env, start, is_making):
    """(the agent after its episode, its first mid). Fees for each lot are those of the test, in ticks."""
    fees = {"maker_fee": -1e-4, "taker_fee": 3e-4, "per_lot": (-0.2, 0.3)}
    agent, nvec = (
        reference.Agent(FLOW, int(start.view(np.int64)), 3, **fees),
        env.action_space.nvec,
    )
    first_mid, table = agent.mid(), np.random.default_rng(0).integers(nvec, size=(20, len(nvec))).tolist()
    for step in range(env.n_steps):
        arguments = (agent, table[step // 2], env, step == env.n_steps - 1)
        if is_making:
            reference.making_step(*arguments)
        elif not reference.execution_step(*arguments, 1, env.initial_inventory):
            break
    return agent, first_mid


@pytest.mark.parametrize(
    ("market", "make", "terms"),
    [
        (MAKING, lambda *id, **terms: sekai.make_tensor(*id, 2, **terms), {"close_out": False}),
        (MAKING, sekai.make, {}),
        ("ExecutionReplay-v0", partial(sekai.make_vec, num_envs=2), {"side": "buy"}),
    ],
    ids=["tensor", "single", "vec"],
)
def test_fills_and_costs_equal_the_reference(market, make, terms):
    fees = {"maker_fee": -1e-4, "taker_fee": 3e-4, "maker_fee_per_lot": -0.002, "taker_fee_per_lot": 0.003}
    terms = terms | ({} if market == MAKING else {"initial_inventory": 150, "max_slices": 1})
    terms |= {
        "session_length": 12,
        "latency": 0.25,
        "order_size": 2,
        "max_improvement": 2,
        "quote_sizes": (1, 3),
    }
    env = make(market, data=recording(FLOW, levels=3), **fees, **terms)
    result = pickle.loads(pickle.dumps(sekai.evaluate(env, {"mine": by_the_clock}, 3, progress=False)))
    fills, expected = result.fills(), []
    assert list(fills) == ["path", "time", "side", "price", "size", "passive", "fee"]
    assert fills["passive"].nunique() == 2

    for path, start in enumerate(result.starts):
        agent, first_mid = played_by_the_reference(env, start, market == MAKING)
        own = fills[fills["path"] == path].assign(value=lambda rows: rows["price"] * rows["size"])
        assert own["time"].is_monotonic_increasing and (own["side"] * own["size"]).sum() == approx(
            agent.inventory
        )
        assert (-own["side"] * own["value"] - own["fee"]).sum() == approx(agent.cash / 100)
        plain = pd.DataFrame(agent.fills, columns=["time", "side", "size", "price", "passive", "fee"])
        plain = plain.assign(value=plain["price"] * plain["size"] / 100, fee=plain["fee"] / 100)
        ours, theirs = (
            rows.groupby([rows["time"].astype("int64"), "side", "passive"])[["size", "value", "fee"]].sum()
            for rows in (own, plain)
        )
        pd.testing.assert_frame_equal(ours, theirs, check_dtype=False)

        watcher = reference.Agent(FLOW, int(start.view(np.int64)), 3)
        before, gains = len(watcher.trades), []
        for time, side, size, price in own[["time", "side", "size", "price"]].itertuples(index=False):
            later = reference.Agent(FLOW, time.value + 5 * 10**8, 3).mid() / 100
            gains.append(1e4 * side * size * (later - price) / price)
        watcher.run_to(watcher.now + 12 * 10**9)
        prices, sizes, _ = np.array(watcher.trades[before:]).T
        size, paid = plain["size"].sum(), -agent.cash / plain["size"].sum()
        expected.append({"participation": size / sizes.sum(), "beyond_depth": agent.beyond_depth / size})
        expected[-1]["markout_0.5"] = sum(gains) / size
        if market == MAKING:
            expected[-1]["profit"] = (agent.cash + agent.inventory * agent.mid()) / 100
        else:
            expected[-1]["arrival_slippage"] = 1e4 * (paid / first_mid - 1)
            expected[-1]["vwap_slippage"] = 1e4 * (paid / np.average(prices, weights=sizes) - 1)
    costs, means = result.costs(markouts=[0.5]).loc["mine"], pd.DataFrame(expected).mean()
    assert len(costs) == 3 * len(means) and costs[means.index].tolist() == approx(means.tolist())
    if market != MAKING:
        assert costs["beyond_depth"] > 0 and costs["arrival_slippage_high"] == approx(
            -result["mine"]["ci_low"]
        )


def test_paths_and_fills_without_a_value_are_left_out_of_a_mean():
    result = evaluated(
        MAKING, [], [0, 0, 2], close_out=False
    )  # three purchases at 101, and no recorded trade
    costs = result.costs(markouts=(9, 11)).loc["mine"]
    assert costs["markout_9"] == approx(1e4 * (100 / 101 - 1)) and costs["profit"] == approx(-0.03)
    assert costs[["participation", "markout_11"]].isna().all()
    assert result.to_dict()["costs"]["mine"]["participation"] is None
    assert evaluated(MAKING, [], [0, 0, 1]).fills().empty
    with pytest.raises(ValueError, match="markouts"):
        result.costs(markouts=(-1,))


def test_past_the_limit_on_fills_the_rest_of_a_result_stands(monkeypatch):
    monkeypatch.setattr(_desk, "MAX_FILLS", 2)
    result = evaluated(MAKING, [], [0, 0, 2])
    assert "passive volume" in str(result) and "costs" not in result.to_dict()
    with pytest.raises(ValueError, match="4 fills, but only 2 are kept"):
        result.fills()


def test_instruments_keep_their_own_ticks_and_their_windows_of_the_same_hours_overlap():
    messages = random_messages(0, 30)
    books = [recording(messages), recording(messages, tick_size=0.005, lot_size=0.5)]
    make = partial(sekai.make_tensor, "ExecutionReplay-v0", 200, session_length=10, compile=False)
    results = [sekai.evaluate(make(data=data), baselines.twap, 200) for data in (books[0], books)]
    fills = results[1].fills().groupby("recording")
    assert (fills["size"].sum() / fills["path"].nunique()).tolist() == [100, 50]
    assert fills["price"].mean().tolist() == approx([10, 10], rel=0.02)
    assert results[1].independent_episodes == approx(results[0].independent_episodes, rel=0.1)


def test_the_command_line_reports_costs_over_two_instruments(tmp_path, capsys):
    paths = [str(tmp_path / f"{symbol}.csv") for symbol in "AB"]
    for seed, path in enumerate(paths):
        records(random_messages(seed), "AB"[seed]).to_csv(path)
    command = ["evaluate", "ExecutionReplay-v0", "--episodes", "8", "--set", "session_length=5"]
    command += ["--book", paths[0], "--book", paths[1], "--profile", paths[0], "--participation", "0.1"]
    assert main([*command, "--json", "--fills", str(tmp_path / "fills.csv")]) == 0
    shown, fills = json.loads(capsys.readouterr().out), pd.read_csv(tmp_path / "fills.csv")
    for name in ("twap", "vwap", "participation"):
        assert shown["costs"][name]["arrival_slippage"] == approx(-shown["policies"][name]["mean"], rel=1e-5)
        assert fills["size"][fills["policy"] == name].sum() == 800
    assert set(fills["recording"]) == {0, 1}
    assert main(command) == 0 and "vwap slippage" in capsys.readouterr().out
    for wrong in (["--fills", "fills.csv"], ["--participation", "0.1"]):
        assert main(["evaluate", "MarketMaking-v0", *wrong]) == 2


def test_a_long_markout_is_worth_fewer_independent_paths():
    data = sekai.finance.BookData.simulate(duration=300, seed=1)
    env = sekai.make_tensor("ExecutionReplay-v0", 64, data=data, session_length=5, initial_inventory=5)
    result = sekai.evaluate(env, baselines.twap, 64)
    costs, by_path = result.costs((0, 60)).iloc[0], result._desk(None).costs([0, 60])
    margins = [
        (costs[f"{one}_high"] - costs[one]) / by_path[one].std() for one in ("markout_0", "markout_60")
    ]
    assert margins[1] > 2 * margins[0]
