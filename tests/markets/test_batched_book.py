"""The tensor book against the exact engine, on one tape."""

import itertools

import numpy as np
import pytest
import torch

import sekai
from sekai.finance import ZeroIntelligenceFlow
from tests.conformance.helpers import assert_same, assert_same_future, rollout
from tests.markets.book_tapes import Replay, episode_keys, events, step_keys
from tests.reference.book_statistics import disagreements


@pytest.mark.parametrize(
    ("rates", "market", "books", "n_events"),
    [
        ({}, {"session_length": 40, "warmup": 2}, 48, 80_000),
        (
            {"market_rate": 6, "mean_size": 40, "max_offset": 50, "offset_decay": 0.02},
            {
                "order_size": 30,
                "max_inventory": 70,
                "session_length": 9.5,
                "decision_interval": 0.7,
                "warmup": 0,
            },
            24,
            10_000,
        ),
        (
            {"limit_rate": 0.6, "market_rate": 0.5, "cancel_rate": 1.5, "mean_size": 1.5},
            {"order_size": 4, "max_inventory": 9, "session_length": 60, "warmup": 5},
            40,
            15_000,
        ),
        (
            {"limit_rate": 1, "market_rate": 2, "cancel_rate": 0, "mean_size": 1},
            {"mid_price": 3, "session_length": 50, "max_trades": 3, "warmup": 8},
            16,
            5_000,
        ),
        (
            {"limit_rate": 3, "market_rate": 3},
            {"order_size": 6, "max_inventory": 13, "session_length": 20.2, "warmup": 3}
            | {"latency": 0.6, "maker_fee": -1e-4, "taker_fee": 3e-4},
            16,
            5_000,
        ),
    ],
    ids=["default", "wide", "thin", "at the lowest price", "with latency and fees"],
)
def test_both_engines_agree_on_one_tape(rates, market, books, n_events):
    batch = sekai.make_tensor(
        "LimitOrderBook-v0",
        books,
        flow=ZeroIntelligenceFlow(**rates),
        dtype=torch.float64,
        autoreset=False,
        **market,
    )
    singles = [sekai.make("LimitOrderBook-v0", flow=Replay(**rates), **market) for _ in range(books)]
    td, counter = batch.reset(seed=1), itertools.count()

    def compare(td, results):
        assert_same(
            sekai.space_utils.concatenate(batch.observation_space, [r.observation for r in results]),
            td["observation"],
            1e-9,
        )
        assert_same(sekai.stack_infos([r.info for r in results]), td["info"], 1e-12)
        assert_same(np.array([np.concatenate(env.action_mask()) for env in singles]), batch.action_mask())

    for env, key in zip(singles, episode_keys(batch), strict=True):
        env.flow.events = events(batch, key, counter)
    compare(td, [env.reset() for env in singles])
    rng, actions = np.random.default_rng(0), np.ones((books, 3), np.int64)
    for _ in range(batch.n_steps):
        # Repeats keep places in the queue, and some actions are masked.
        actions = np.where(rng.random((books, 3)) < 0.6, actions, rng.integers([6, 6, 3], size=(books, 3)))
        for env, key in zip(singles, step_keys(batch), strict=True):
            env.flow.events = events(batch, key, counter)
        td, results = (
            batch.step(actions),
            [env.step(action) for env, action in zip(singles, actions, strict=True)],
        )
        compare(td, results)
        assert_same(np.array([result.reward for result in results]), td["reward"], 1e-12)
        assert td["info", "inventory"].abs().max() <= batch.max_inventory
        assert (td["observation", "book"][:, 0, 1::2] > 0).all(), "an empty side is refilled at once"
    assert td["terminated"].all() and next(counter) > n_events


def test_the_tensor_book_has_the_reference_statistics():
    env = sekai.make_tensor("LimitOrderBook-v0", 200, session_length=45, max_trades=40)
    env.reset(seed=0)
    samples = {"spread": [], "mid": [], "depth": [], "orders": []}
    for _ in range(44):
        td = env.step(torch.tensor([0, 0, 1]).expand(200, 3))
        values = (
            td["info", "spread"],
            td["info", "mid_price"],
            td["observation", "book"][..., 1::2],
            (env._runner.state.market.books.orders.prices != 0).sum(1),
        )
        for name, value in zip(samples, values, strict=True):
            samples[name].append(value)
    assert (
        disagreements(**{name: torch.stack(rows, 1).double().numpy() for name, rows in samples.items()}) == {}
    )


def test_running_out_of_room_raises_and_changes_nothing():
    settings = {"flow": ZeroIntelligenceFlow(cancel_rate=0, market_rate=0), "warmup": 0, "session_length": 3}
    env, twin = (sekai.make_tensor("LimitOrderBook-v0", 2, capacity=64, **settings) for _ in range(2))
    before = [one.reset(seed=0) for one in (env, twin)][0]
    with pytest.raises(ValueError, match="capacity above 64"):
        env.step(env.sample_action())
    assert_same(env.observe(), before)
    roomy, larger = (sekai.make_tensor("LimitOrderBook-v0", 2, capacity=c, **settings) for c in (None, 5000))
    assert_same(rollout(roomy), rollout(larger))


def test_a_quote_that_finds_no_room_raises_although_another_is_then_cancelled():
    flow = ZeroIntelligenceFlow(limit_rate=1e-9, market_rate=0, cancel_rate=0)
    env = sekai.make_tensor("LimitOrderBook-v0", 1, n_agents=3, capacity=62, flow=flow, warmup=0)
    env.reset(0)
    env.step([[[0, 0, 1], [0, 1, 1], [0, 1, 1]]])
    with pytest.raises(ValueError, match="capacity above 62"):
        env.step([[[1, 0, 1], [0, 0, 1], [0, 0, 1]]])


def test_high_prices_change_nothing_but_the_level():
    low, high = (
        sekai.make_tensor("LimitOrderBook-v0", 3, mid_price=mid, warmup=1, info=False)
        for mid in (10**4, 10**9)
    )
    low.reset(seed=0)
    high.reset(seed=0)
    assert_same_future(high, low)


def test_a_users_flow_is_pointed_to_the_exact_engine():
    with pytest.raises(ValueError, match="sync"):
        sekai.make_tensor("LimitOrderBook-v0", 2, flow=Replay())
