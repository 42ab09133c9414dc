"""Several traders in each book of a batch."""

import copy
import itertools

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import RewardSum, TransformedEnv
from torchrl.envs.utils import check_env_specs

import sekai
from sekai import baselines, tensor
from sekai.envs.finance import LimitOrderBookMarket
from sekai.finance import ZeroIntelligenceFlow as Flow
from tests.conformance.helpers import assert_same
from tests.markets.book_tapes import ClockDraws, Replay, episode_keys, events, step_keys

BOOK = "LimitOrderBook-v0"
SHORT = {"session_length": 4, "warmup": 1, "dtype": torch.float64}
OWN_CLOCKS = {"decision_intervals": [1, 1.5, 0.7], "jitter": 0.2, "latency": 0.3, "tie_break": "random"}


def books(n=4, n_agents=3, **parameters):
    return sekai.make_tensor(BOOK, n, n_agents=n_agents, **SHORT | parameters)


def played(env, steps=12, seed=0):
    results = [] if seed is None else [env.reset(seed=seed)]
    return results + [env.step(env.sample_action()) for _ in range(steps)]


@pytest.mark.parametrize(
    "clocks",
    [
        {},
        {"decision_intervals": [0.1, 0.3, 0.3], "tie_break": "random"},
        {"decision_intervals": [1, 1.5, 1], "latency": 0.5, "tie_break": "random"},
        OWN_CLOCKS,
    ],
    ids=["together", "ties", "arriving at a decision", "jitter"],
)
def test_a_batch_agrees_with_the_exact_market_on_one_tape(clocks):
    rates = {"limit_rate": 3, "market_rate": 1, "cancel_rate": 1}
    terms = clocks | {"order_size": 7, "max_inventory": 20, "maker_fee": -1e-4, "taker_fee": 2e-4}
    terms |= {"session_length": 9, "warmup": 2}
    batch, counter = books(6, flow=Flow(**rates), autoreset=False, **terms), itertools.count()
    markets = [LimitOrderBookMarket(3, flow=Replay(**rates), **terms) for _ in range(6)]
    td, rng = batch.reset(seed=2), np.random.default_rng(0)
    for market, key in zip(markets, episode_keys(batch), strict=True):
        market.flow.events = events(batch, key, counter)
        market.reset()
    while any(market.agents for market in markets):
        actions, keys = rng.integers([4, 4, 3], size=(6, 3, 3)), step_keys(batch)
        td = batch.step(actions)
        for row, market in enumerate(markets):
            if not market.agents:
                assert td["done"][row] and not td["reward"][row].any()
                continue
            market.flow.events, market.rng = events(batch, keys[row], counter), ClockDraws(keys[row], market)
            names = market.possible_agents
            result = market.step({name: actions[row, names.index(name)] for name in market.acting})
            seen = sekai.space_utils.concatenate(
                batch.observation_space, [market.observe(name) for name in names]
            )
            assert_same(seen, td["observation"][row], 1e-6)
            assert_same(sekai.stack_infos(list(result.info.values())), td["info"][row], 1e-9)
            assert_same(np.array(list(result.rewards.values())), td["reward"][row], 1e-9)
            assert_same(
                np.array([np.concatenate(market.action_mask(n)) for n in names]), batch.action_mask()[row]
            )
            assert td["acting"][row].tolist() == [name in market.acting for name in names]
            assert td["terminated"][row] == (not market.agents)
    assert next(counter) > 1000 and td["info", "inventory"].any()


@pytest.mark.parametrize("n_books", [16, pytest.param(4096, marks=pytest.mark.slow)])
def test_shares_and_cash_are_conserved(n_books):
    """With no background market orders, each fill is a trader's, against a trader or a background order.

    So what the four hold together is what the background gave up, and that is read from the book alone.
    """
    flow = Flow(limit_rate=1e-12, market_rate=0, cancel_rate=0, mean_size=40)
    terms = {"order_size": 3, "max_inventory": 12, "session_length": 100, "warmup": 0, "max_quote_offset": 2}
    env = books(n_books, 4, flow=flow, autoreset=False, tie_break="random", latency=0.5, **terms)

    def background():
        prices, sizes, owners = env._runner.state.market.books.orders
        sizes = sizes * (owners == -1)
        return (prices.sign() * sizes).sum(1), (prices * sizes).sum(1)

    env.reset(seed=0)
    (lots_before, value_before), fills, passive = background(), 0, 0
    for _ in range(env.n_steps):
        action = env.sample_action()
        info = env.step(action)["info"]
        lots, value = background()
        assert torch.equal(info["inventory"].sum(1), lots - lots_before)
        assert torch.equal(info["cash"].sum(1), (value_before - value).double())
        assert info["inventory"].abs().max() <= 12
        fills += int(info["fills"].sum())
        passive += int(info["fills"][action[..., 2] == 1].sum())  # which only another trader can cause
    assert fills > 250 * n_books and passive > n_books


def test_fees_between_two_traders():
    flow = Flow(limit_rate=1e-12, market_rate=0, cancel_rate=0, mean_size=1)
    env = books(1, 2, flow=flow, mid_price=100, order_size=4, maker_fee=-0.001, taker_fee=0.002)
    env.reset(seed=0)
    info = env.step([[[1, 0, 1], [0, 0, 0]]])["info"][0]  # the bid is fourth in line at 99
    assert info["inventory"].tolist() == [1, -4]
    assert info["cash"].tolist() == pytest.approx([-99 * 0.999, 396 * 0.998])


def test_one_of_many_is_the_single_trader():
    lone, listed = books(n_agents=None, latency=0.4), books(n_agents=1, latency=0.4)
    lone.reset(seed=1), listed.reset(seed=1)
    for _ in range(9):
        action = lone.sample_action()
        td, many = lone.step(action), listed.step(action[:, None]).exclude("acting", ("info", "acting"))
        assert_same(td, many.apply(lambda leaf: leaf[:, 0] if leaf.ndim > 1 else leaf))


def test_an_idle_traders_action_is_ignored():
    env, twin = (books(**OWN_CLOCKS) for _ in range(2))
    td, _ = env.reset(seed=0), twin.reset(seed=0)
    idle = 0
    for _ in range(30):
        action, acting = env.sample_action(), td["acting"]
        td = env.step(action)
        assert_same(td, twin.step(torch.where(acting[..., None], action, 2)))
        idle += int((~acting).sum())
        assert td["acting"][td["done"]].all()
    assert idle > 100


def wrapped(env):
    env = tensor.RecordEpisodeStatistics(tensor.TimeLimit(env, 3))
    env = tensor.FrameStackObservation(tensor.TimeAwareObservation(env), 2)
    env = tensor.NormalizeReward(tensor.NormalizeObservation(tensor.FlattenObservation(env)))
    return tensor.ActionMaskObservation(tensor.TransformReward(env, lambda reward: 2 * reward))


def test_wrappers_treat_a_trader_as_they_treat_an_env():
    lone, listed = wrapped(books(n_agents=None)), wrapped(books(n_agents=1))
    lone.reset(seed=1), listed.reset(seed=1)
    for _ in range(7):
        action = lone.sample_action()
        td, many = lone.step(action), listed.step(action[:, None]).exclude("acting", ("info", "acting"))
        assert_same(td, many.apply(lambda leaf: leaf[:, 0] if leaf.ndim > 1 else leaf), 1e-12)


def test_wrappers_keep_the_traders_apart():
    env = tensor.FrameStackObservation(tensor.RecordEpisodeStatistics(books(session_length=5)), 2)
    bare = played(books(session_length=5), 5)
    last = played(env, 5)[-1]
    frames = [bare[-2]["observation", "agent"], bare[-1]["final_observation", "agent"]]
    assert_same(last["final_observation", "agent"], torch.stack(frames, 2))
    returns = sum(td["reward"] for td in bare[1:])
    assert_same(last["info", "episode", "episode_return"], returns, 1e-12)
    assert_same(env.get_attr("return_queue"), returns.flatten(), 1e-12)


@pytest.mark.parametrize("autoreset", [True, False])
def test_a_snapshot_holds_the_clocks_and_the_actions_on_their_way(autoreset):
    env, other = (wrapped(books(autoreset=autoreset, **OWN_CLOCKS)) for _ in range(2))
    played(env, 2)
    other.load_state_dict(env.state_dict())
    assert_same(played(other, seed=None), played(env, seed=None))
    with pytest.raises(ValueError, match="n_agents"):
        wrapped(books(n_agents=2, decision_interval=0.7, latency=0.3)).load_state_dict(env.state_dict())


def test_a_books_path_does_not_depend_on_its_batch():
    whole, part = played(books(5, **OWN_CLOCKS), 30), played(books(2, env_offset=3, **OWN_CLOCKS), 30)
    assert_same([td[3:] for td in whole], part)


@pytest.mark.parametrize("wrap", [lambda env: env, wrapped])
def test_the_checker_and_torchrl_accept_it(wrap):
    sekai.check_env(wrap(books(**OWN_CLOCKS)))
    env = sekai.compat.to_torchrl(wrap(books(**OWN_CLOCKS)))
    check_env_specs(env)
    check_env_specs(TransformedEnv(env, RewardSum(in_keys=[env.reward_key], out_keys=[("agents", "total")])))
    assert (env.action_key, env.reward_key) == (("agents", "action"), ("agents", "reward"))
    assert env.group_map == {"agents": ["trader_0", "trader_1", "trader_2"]}


def test_a_collector_sees_what_the_tensor_env_returns():
    def quote(agent):
        return torch.stack([1 + (agent[..., 0] > 0), 1 + (agent[..., 0] < 0), agent[..., 2].long() + 1], -1)

    env, twin = sekai.compat.to_torchrl(books(**OWN_CLOCKS)), books(**OWN_CLOCKS)
    policy = TensorDictModule(quote, in_keys=[("agents", "agent")], out_keys=[env.action_key])
    collector = Collector(env, policy, frames_per_batch=120, auto_register_policy_transforms=False)
    twin.load_state_dict(env.tensor_env.state_dict())
    rollout, td = next(iter(collector)), twin.observe()
    for step in rollout.unbind(1):
        assert_same(
            (step["agents", "book"], step["agents", "acting"][..., 0]),
            (td["observation", "book"], td["acting"]),
        )
        td = twin.step(quote(td["observation", "agent"]))
        after = step["next", "agents"]
        assert_same((after["reward"][..., 0], after["acting"][..., 0]), (td["reward"], td["info", "acting"]))
        assert_same(after["book"], td["final_observation", "book"])
    assert rollout["next", "done"].any() and rollout["agents"].batch_size == (4, 30, 3)


def test_evaluate_seats_a_policy_for_each_trader():
    def buyer(observation):
        return torch.tensor([0, 0, 2]).expand(len(observation["agent"]), 3)

    env = books(6, autoreset=False, **OWN_CLOCKS)
    line_up = {"trader_0": baselines.inventory_skew, "trader_1": buyer, "trader_2": baselines.no_quotes}
    result = sekai.evaluate(env, line_up, episodes=6, seed=3, progress=False)
    td, returns = env.reset(seed=3), 0
    while "done" not in td or not td["done"].all():
        others = torch.tensor([[0, 0, 2], [0, 0, 1]]).expand(6, 2, 3)
        td = env.step(torch.cat([baselines.inventory_skew(env, None)[:, :1], others], 1))
        returns = returns + td["reward"]
    assert list(result.returns) == list(line_up)
    assert result["trader_1"]["mean"] < 0 == result["trader_2"]["mean"]
    assert_same(result.returns.to_numpy(), returns, 1e-9)

    in_two_rounds = sekai.evaluate(books(4, **OWN_CLOCKS), line_up, episodes=6, seed=3, progress=False)
    assert_same(in_two_rounds.returns.to_numpy(), returns, 1e-9)
    for one in (None, baselines.random):
        assert list(sekai.evaluate(env, one, 2, progress=False).returns) == [f"trader_{i}" for i in range(3)]
    with pytest.raises(ValueError, match="each of the 3 traders"):
        sekai.evaluate(env, [buyer, buyer])


def test_evaluate_takes_an_actor_of_the_group_and_gives_other_policies_a_seat():
    def quote(agent):
        return torch.stack([1 + (agent[..., 0] > 0), 1 + (agent[..., 0] < 0), agent[..., 0].long() + 1], -1)

    def through_copies(env, observation):
        return baselines.no_quotes(copy.copy(env).unwrapped, observation)

    actor = TensorDictModule(quote, in_keys=[("agents", "agent")], out_keys=[("agents", "action")])
    env = tensor.ActionMaskObservation(books(**OWN_CLOCKS))
    line_ups = [[one, through_copies, one] for one in (actor, lambda seen: quote(seen["agent"]))]
    grouped, plain = (sekai.evaluate(env, one, 4, progress=False).returns.to_numpy() for one in line_ups)
    assert np.array_equal(grouped, plain) and grouped[:, 2].any()
    with pytest.raises(ValueError, match="without n_agents"):
        sekai.evaluate(books(n_agents=None), actor, 4, progress=False)


@pytest.mark.parametrize("make", [books, LimitOrderBookMarket])
def test_fees_that_pay_for_wash_trades_are_refused(make):
    for maker_fee in (-2e-4, sekai.Uniform(-2e-4, 0)):
        with pytest.raises(ValueError, match="maker_fee . taker_fee .* trading with each other"):
            make(maker_fee=maker_fee, taker_fee=1e-4)
    env = make(maker_fee=-1e-4, taker_fee=1e-4)
    env.reset(seed=0)
    for name, fee in (("maker_fee", -2e-4), ("taker_fee", 0)):
        with pytest.raises(ValueError, match="trading with each other"):
            setattr(env, name, fee)
    assert (env.maker_fee, env.taker_fee) == (-1e-4, 1e-4)


def test_a_rebate_is_accepted_where_no_wash_trade_pays():
    fees = {"maker_fee": sekai.PerEnv([-2e-4, 0]), "taker_fee": sekai.PerEnv([2e-4, 0])}
    assert sekai.make_tensor("LimitOrderBook-v0", 2, n_agents=2, **fees).n_agents == 2
    assert LimitOrderBookMarket(1, maker_fee=-2e-4).maker_fee == -2e-4  # a trader passes over its own quote


def test_a_damaged_owner_is_an_error():
    env = books()
    env.reset(seed=0)
    snapshot = env.state_dict()
    snapshot["tensors"]["rows/market/books/orders/owners"][1, 0] = 3
    env.load_state_dict(snapshot)
    with pytest.raises(ValueError, match="unknown owner"):
        env.step(env.sample_action())


@pytest.mark.parametrize(
    ("parameters", "word"),
    [
        ({"n_agents": 0}, "n_agents"),
        ({"decision_intervals": [1, 2]}, "each of 3 traders"),
        ({"decision_intervals": [1, 2, 3], "decision_interval": 1}, "not both"),
        ({"jitter": 1}, "jitter"),
        ({"tie_break": "first"}, "tie_break"),
        ({"latency": 0.6, "jitter": 0.5}, "shortest wait"),
        ({"latency": 0.6, "decision_intervals": [1, 1, 0.5]}, "latency"),
    ],
)
def test_bad_parameters_are_refused(parameters, word):
    with pytest.raises(ValueError, match=word):
        books(**parameters)


def test_the_parameters_of_several_traders_are_pointed_to_their_place():
    for make in (sekai.make, sekai.make_vec):
        with pytest.raises(TypeError, match="LimitOrderBookMarket"):
            make(BOOK, n_agents=2)
    with pytest.raises(TypeError, match="jitter is for several traders"):
        sekai.make_tensor(BOOK, jitter=0.1)
    env = books()
    env.reset()
    with pytest.raises(sekai.InvalidAction, match=r"\(4, 3, 3\)"):
        env.step(torch.ones(4, 3, dtype=torch.int64))
    action = env.sample_action()
    action[2, 1, 0] = 9
    with pytest.raises(sekai.InvalidAction, match="agent 1 in sub-env 2"):
        env.step(action)
