"""Users' models, costs, rewards and samplers inside envs, in NumPy and in torch."""

import io

import numpy as np
import pytest
import torch
from pytest import approx

import sekai
from sekai import finance as f
from tests.conformance.cases import WINDOW, RandomWalk, every_front, history, panel
from tests.conformance.graphs import record_graphs
from tests.conformance.helpers import assert_same, assert_same_future, play, random_actions, rollout

# Wipe-outs restart the rows at different times.
RISKY = WINDOW | {"prices": history(2, volatility=0.9), "allow_short": True}


def make(front, id="Portfolio-v0", **kwargs):
    if front == "single":
        return sekai.make(id, **kwargs)
    return (
        sekai.make_vec(id, 5, **kwargs)
        if front == "vec"
        else sekai.make_tensor(id, 5, dtype=torch.float64, **kwargs)
    )


def timestamps(result):
    if isinstance(result, sekai.VecResetResult):
        return set(sekai.stack_infos(result.infos)["timestamp"].tolist())
    return (
        {result.info["timestamp"]} if isinstance(result, tuple) else set(result["info", "timestamp"].tolist())
    )


class Drawdown(f.RewardFunction):
    def reset(self, mask=None):
        self.peak, self.depth = (
            (1.0, 0.0) if mask is None else (np.where(mask, 1, self.peak), self.depth * ~mask)
        )

    def __call__(self, outcome):
        self.peak, before = np.maximum(self.peak, outcome.equity), self.depth
        self.depth = 1 - outcome.equity / self.peak
        return np.maximum(self.depth - before, 0)


class SavedDrawdown(Drawdown):
    def state_dict(self):
        return {"peak": self.peak, "depth": self.depth}

    def load_state_dict(self, state):
        vars(self).update(state)


class Impact(f.CostModel):
    requires = frozenset({"equity", "volatility", "volume"})

    def __call__(self, trades, *, equity, volatility, volume):
        size = np.abs(trades)
        rate = 0.5 * np.nan_to_num(volatility) * np.sqrt(size * np.expand_dims(equity, -1) / volume)
        return (size * np.minimum(rate, 1)).sum(-1)


class Strides(f.EpisodeSampler):
    count = 0

    def sample(self, rng, n_starts, episode_length):
        self.count += 1
        return (self.count - 1) * episode_length


class Constant(f.CostModel, f.RewardFunction):
    def __init__(self, value):
        self.value = value

    def __call__(self, _):
        return self.value


class Rebate(f.TensorCost):
    def step(self, memory, trades, inputs):
        return memory, -trades.abs().sum(-1)


class Fatigue(f.TensorCost):
    def start(self, zeros):
        return zeros[:, 0]

    def step(self, memory, trades, inputs):
        return memory + 1, 1e-3 * memory


@every_front
@pytest.mark.parametrize(
    ("id", "own", "built_in"),
    [
        (
            "Portfolio-v0",
            RISKY | {"reward": f.LogReturn() - Drawdown()},
            {"reward": f.LogReturn() - f.DrawdownPenalty()},
        ),
        ("Portfolio-v0", RISKY | {"sampler": Strides()}, {"sampler": "sequential"}),
        (
            "Market-v0",
            WINDOW | {"data": panel(), "max_assets": 3, "transaction_cost": Impact() + f.FixedCost(9)},
            {"transaction_cost": f.SquareRootImpact() + f.FixedCost(9)},
        ),
    ],
    ids=["reward", "sampler", "cost"],
)
def test_a_numpy_part_equals_the_built_in_one(front, id, own, built_in):
    assert_same(rollout(make(front, id, **own)), rollout(make(front, id, **own | built_in)), 1e-12)


def test_a_numpy_part_is_never_traced(monkeypatch):
    graphs = record_graphs(monkeypatch)
    envs = [make("tensor", **RISKY, reward=Drawdown(), compile=compile) for compile in (True, False)]
    assert_same(*map(rollout, envs), 1e-12)
    assert not graphs


@pytest.mark.parametrize("compile", [False, True])
def test_a_torch_cost_keeps_memory_for_one_episode_and_is_checked(compile, monkeypatch):
    record_graphs(monkeypatch)
    env = make("tensor", **WINDOW, transaction_cost=Fatigue(), compile=compile)
    assert [td["info", "cost"][0].item() for td in rollout(env)[1:7]] == approx(
        [0, 1e-3, 2e-3, 3e-3, 0, 1e-3]
    )
    env.cost_model = Rebate()
    with pytest.raises(ValueError, match="Rebate returned a cost"):
        env.step(env.sample_action())


@every_front
@pytest.mark.parametrize(
    ("name", "value"),
    [("cost_model", np.nan), ("cost_model", -0.1), ("reward_fn", np.nan), ("reward_fn", None)],
)
def test_a_bad_value_from_a_part_names_it_and_changes_nothing(front, name, value):
    env = make(front, **WINDOW)
    env.reset(seed=0)
    env.set_attr(name, Constant(value))
    with pytest.raises(ValueError, match="Constant"):
        env.step(random_actions(env)[0])
    assert not np.any(np.asarray(env.elapsed_steps))


def test_a_native_vector_env_takes_its_cost_as_a_model():
    vec = make("vec", **WINDOW)
    with pytest.raises(AttributeError, match="cost_model"):
        vec.set_attr("transaction_cost", 0.01)
    vec.set_attr("cost_model", f.ProportionalCost(0.01))
    assert_same(rollout(vec), rollout(make("vec", **WINDOW, transaction_cost=0.01)))


def test_a_reward_is_copied_and_keeps_its_memory_when_another_parameter_changes():
    given = Drawdown()
    env, twin = (make("single", **WINDOW, reward=given) for _ in range(2))
    for one in (env, twin):
        rollout(one, random_actions(one, 2))
    env.capital = 5.0
    assert_same_future(env, twin)
    assert isinstance(env.reward_fn, Drawdown) and not vars(given)


@every_front
def test_seeding_and_a_start_option_leave_a_sampler_where_it_is(front):
    env = make(front, **WINDOW, prices=history(2, rows=16), sampler="sequential")
    resets = [env.reset(seed=0), env.reset(options={"start": 5}), env.reset(seed=0), env.reset(), env.reset()]
    assert [*map(timestamps, resets)] == [{3}, {5}, {7}, {11}, {3}]
    env.sampler = f.SequentialStart(1)
    assert timestamps(env.reset()) == {4}


@every_front
def test_a_sampler_that_leaves_the_history_is_named(front):
    env = make(front, **WINDOW, prices=history(2, rows=9), sampler=Strides())
    env.reset()
    with pytest.raises(ValueError, match="Strides is 4"):
        env.reset()


def test_a_host_model_gives_the_returns_that_it_simulates():
    prices = RandomWalk().simulate(np.random.default_rng(5), 7).prices
    env = make("single", **WINDOW, model=RandomWalk())
    results = rollout(env, random_actions(env, 4), seed=5)
    assert results[0].observation["returns"] == approx(np.diff(np.log(prices[:4]), axis=0), abs=1e-7)
    assert np.array([r.info["asset_returns"] for r in results[1:5]]) == approx(prices[4:] / prices[3:-1] - 1)
    assert env.dt == 0.01


@every_front
def test_only_the_general_market_takes_a_model_that_delists(front):
    model = f.Randomized(lambda rng: f.ListingProcess(f.GARCH(n_assets=4), delisting_rate=100))
    env = make(front, "Market-v0", **WINDOW, model=model, exogenous="variance", privileged_state=True)
    assert env.observation_space["market"].shape == (3, 4) and len(rollout(env)) > 9
    for refused in (model, f.default_market()):
        with pytest.raises(ValueError, match="Market-v0"):
            make(front, **WINDOW, model=refused).reset(seed=0)


@pytest.mark.parametrize("part", [{"reward": SavedDrawdown()}, {"sampler": "sequential"}], ids=str)
def test_a_snapshot_holds_the_memory_of_parts(part):
    env, restored, file = make("tensor", **RISKY | part), make("tensor", **RISKY | part), io.BytesIO()
    rollout(env, random_actions(env, 6))
    torch.save(env.state_dict(), file)
    file.seek(0)
    restored.load_state_dict(torch.load(file, weights_only=True))
    assert_same_future(restored, env)


@pytest.mark.parametrize("part", [{"reward": Drawdown()}, {"sampler": Strides()}], ids=["reward", "sampler"])
def test_a_snapshot_names_a_part_whose_memory_it_cannot_hold(part):
    env = make("tensor", **RISKY | part)
    env.reset(seed=0)
    play(env, random_actions(env, 1))
    with pytest.raises(ValueError, match=type(*part.values()).__name__):
        env.state_dict()


def test_gradients_through_a_numpy_part_are_refused():
    with pytest.raises(ValueError, match="Drawdown runs in NumPy"):
        make("tensor", reward=Drawdown(), differentiable=True)


def test_delisting_returns_by_name_follow_the_columns():
    by_name = {f"asset_{i}": -i / 10 for i in reversed(range(6))}
    env = make("single", "Market-v0", **WINDOW, data=panel(), delisting_return=by_name)
    assert env.delisting_return == approx(-np.arange(6) / 10)
    with pytest.raises(ValueError, match="asset_1"):
        env.delisting_return = {"asset_0": 0.0}
