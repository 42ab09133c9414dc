import pickle
import subprocess
import sys
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.collectors import Collector
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical
from torchrl.envs import ActionMask, RewardSum, StepCounter, TransformedEnv, check_env_specs

import sekai
from sekai._tensors.random import Draws
from sekai.compat import to_torchrl
from sekai.dynamics._base import Dynamics, Outcome
from sekai.tensor import DynamicsTensorEnv
from tests.conformance.graphs import record_builds
from tests.conformance.test_accelerator import as_on_accelerator

N = 6
HORIZONS = {
    "Trading-v0": "episode_length",
    "Portfolio-v0": "episode_length",
    "MarketMaking-v0": "n_steps",
    "OptimalExecution-v0": "n_steps",
    "Hedging-v0": "n_steps",
    "SignalTrading-v0": "n_steps",
}


class Count(NamedTuple):
    elapsed: torch.Tensor
    length: torch.Tensor


@dataclass(frozen=True, eq=False)
class Countdown(Dynamics):
    """Terminates after a random 1 to 5 steps or is truncated after 3, and pays the sum of the action."""

    actions: object = None

    ends_early = True
    start_draws = Draws(uniforms=1, normals=0)

    def __post_init__(self):
        clock = sekai.Dict(elapsed=sekai.Discrete(4), length=sekai.Discrete(5, start=1))
        self.assign(
            observation_space=sekai.Dict(clock=clock, parity=sekai.MultiBinary(2)),
            action_space=self.actions or sekai.Discrete(5, start=-2),
            horizon=3,
            idle_action=0,
        )

    def start(self, noise, opening):
        length = 1 + (5 * noise.uniforms[:, 0]).long()
        return Count(torch.zeros_like(length), length)

    def step(self, state, action, noise):
        after = Count(state.elapsed + 1, state.length)
        over = after.elapsed >= after.length
        reward = action.reshape(len(action), -1).sum(1).float()
        return after, Outcome(reward, over, (after.elapsed >= 3) & ~over, reward)

    def observe(self, state):
        return {"clock": state._asdict(), "parity": self.mask(state)[:, :2]}

    def mask(self, state):
        return (state.elapsed[:, None] + torch.arange(5, device=state.elapsed.device)) % 2 == 0

    def info(self, state, details):
        return {"paid": torch.full_like(state.elapsed, -9).float() if details is None else details}


def make(name, horizon=3, **kwargs):
    if name == "countdown":
        return DynamicsTensorEnv(Countdown(), N, **kwargs)
    return sekai.make_tensor(name, N, **{HORIZONS[name]: horizon}, **kwargs)


def constant_policy(env):
    action = env.action_spec.zero() + (0.05 if env.action_spec.dtype.is_floating_point else 2)
    return lambda td: td.set("action", action.clone())


def assert_same(actual, expected):
    torch.testing.assert_close(actual.to_dict(), expected.to_dict(), rtol=0, atol=0, equal_nan=True)


def seeded_rollout(env, policy=None, steps=10):
    env.set_seed(7)
    return env.rollout(steps, policy or constant_policy(env), break_when_any_done=False)


every_market = pytest.mark.parametrize("name", [*HORIZONS, "countdown"])


@every_market
@pytest.mark.parametrize(("horizon", "info"), [(1, True), (2, False), (20, True)])
def test_passes_torchrls_check(name, horizon, info):
    env = to_torchrl(make(name, horizon, info=info))
    check_env_specs(env, break_when_any_done="both")
    assert ("info" in env.observation_spec) == info
    assert ("action_mask" in env.observation_spec) == (name == "countdown")


def test_specs_follow_the_spaces_and_the_dtype():
    env = to_torchrl(make("Portfolio-v0", dtype=torch.float64, info=False))
    check_env_specs(env)
    assert set(env.observation_spec.keys()) == {"returns", "weights"}
    assert env.action_spec == Bounded(0, 1, (N, 6), dtype=torch.float64, device="cpu")

    env = to_torchrl(DynamicsTensorEnv(Countdown(sekai.MultiDiscrete([2, 3], start=[-1, 0])), N))
    check_env_specs(env, break_when_any_done="both")
    assert isinstance(env.action_spec, MultiCategorical)
    assert env.observation_spec["parity"] == Binary(2, (N, 2), dtype=torch.bool, device="cpu")
    assert env.observation_spec["clock", "elapsed"] == Categorical(4, (N,), device="cpu")
    rollout = env.rollout(8, break_when_any_done=False)
    assert torch.equal(rollout["next", "reward"][..., 0], rollout["action"].sum(-1) - 1.0)


def test_actions_count_from_zero_and_line_up_with_the_mask():
    env = TransformedEnv(to_torchrl(make("countdown")), ActionMask())
    rollout = env.rollout(12, break_when_any_done=False)
    assert torch.equal(rollout["action"] % 2, rollout["clock", "elapsed"] % 2)
    assert torch.equal(rollout["next", "reward"][..., 0], rollout["action"] - 2.0)


def test_keeps_the_final_observation_and_tells_truncation_from_termination():
    rollout = seeded_rollout(to_torchrl(make("countdown")), steps=20)
    after = rollout["next"]
    elapsed, length = after["clock", "elapsed"], after["clock", "length"]
    assert torch.equal(elapsed, rollout["clock", "elapsed"] + 1)
    assert torch.equal(after["terminated"][..., 0], elapsed == length)
    assert torch.equal(after["truncated"][..., 0], (elapsed == 3) & (length > 3))
    assert torch.equal(after["done"], after["terminated"] | after["truncated"])
    assert after["terminated"].any() and after["truncated"].any()
    assert torch.equal(rollout["clock", "elapsed"][:, 1:] == 0, after["done"][:, :-1, 0])
    assert not rollout["done"].any()


@every_market
@pytest.mark.parametrize("autoreset", [True, False])
def test_gives_the_episodes_of_the_tensor_env(name, autoreset):
    rollout = seeded_rollout(to_torchrl(make(name, autoreset=autoreset)))
    plain = make(name)

    def at_root(observation):
        nested = isinstance(observation, TensorDict)
        return observation if nested else TensorDict(observation=observation, batch_size=[N])

    result = plain.reset(seed=7)
    for step in rollout.unbind(1):
        seen = at_root(result["observation"])
        assert_same(step.select(*seen.keys()), seen)
        result = plain.step(step["action"] + int(getattr(plain.action_space, "start", 0)))
        assert_same(step["next"].select(*seen.keys()), at_root(result["final_observation"]))
        assert_same(step["next", "info"], result["info"])
        for key in ("reward", "terminated", "truncated", "done"):
            assert torch.equal(step["next", key][:, 0], result[key])


@every_market
@pytest.mark.parametrize("info", [True, False])
def test_transforms_and_collectors_see_the_same_episodes(name, info):
    env = to_torchrl(make(name, info=info))
    bare = seeded_rollout(env)
    keys = list(bare.keys(True, True))
    assert_same(seeded_rollout(TransformedEnv(env, RewardSum())).select(*keys), bare)

    env = to_torchrl(make(name, info=info))
    env.set_seed(7)
    collector = Collector(env, constant_policy(env), frames_per_batch=5 * N, total_frames=10 * N)
    assert_same(torch.cat([batch.select(*keys).clone() for batch in collector], 1), bare)


@pytest.mark.parametrize("name", ["countdown", "MarketMaking-v0"])
def test_the_policys_entries_move_forward_as_in_torchrl(name):
    env = to_torchrl(make(name))
    act = constant_policy(env)

    def policy(td):
        td["memory"] = td.get("memory", torch.zeros(N, 2)) + 1
        td["next", "note"] = td["memory"] * 2
        return act(td)

    bare = seeded_rollout(env, policy)
    assert bare["memory"].max() >= 3
    assert_same(seeded_rollout(TransformedEnv(env), policy), bare)


def test_reset_takes_a_seed_and_options():
    def market():
        return make("Trading-v0", prices=100 + torch.arange(60.0) ** 1.5, lookback=2)

    for arguments in ({"seed": 3}, {"options": {"start": range(5, 5 + N)}}):
        expected = market().reset(**arguments)["observation"]
        for env in (to_torchrl(market()), TransformedEnv(to_torchrl(market()), RewardSum())):
            assert torch.equal(env.reset(**arguments)["observation"], expected)


def test_seeding_a_collector_takes_effect_at_once():
    def rewards(seed):
        env = to_torchrl(make("MarketMaking-v0", 50))
        collector = Collector(env, constant_policy(env), frames_per_batch=5 * N, total_frames=5 * N)
        collector.set_seed(seed)
        return next(iter(collector))["next", "reward"]

    assert torch.equal(rewards(1), rewards(1))
    assert not torch.equal(rewards(1), rewards(2))


def test_rows_outside_the_step_mask_stay_where_they_are():
    env = to_torchrl(make("MarketMaking-v0", 2))
    policy, moving = constant_policy(env), torch.arange(N) % 2 == 0
    first = env.reset(seed=0)
    step, td = env.step_and_maybe_reset(policy(first.clone()).set("_step", moving))
    assert torch.equal(env.tensor_env.elapsed_steps, moving.long())
    assert torch.equal(step["next", "observation"][~moving], first["observation"][~moving])
    assert not step["next", "reward"][~moving].any() and not step["next", "done"].any()

    step, td = env.step_and_maybe_reset(policy(td.exclude("_step")))
    assert torch.equal(step["next", "done"][:, 0], moving)
    assert torch.equal(env.tensor_env.elapsed_steps, (~moving).long())


def test_a_rollout_can_wait_for_every_row():
    env = to_torchrl(make("countdown"))
    env.set_seed(7)
    rollout = env.rollout(10, break_when_any_done=False, break_when_all_done=True)
    lengths = rollout["clock", "length"][:, 0].clamp(max=3)
    assert lengths.min() < lengths.max()
    assert torch.equal(env.tensor_env.elapsed_steps, lengths)


def test_a_transform_can_end_episodes():
    rollout = seeded_rollout(TransformedEnv(to_torchrl(make("MarketMaking-v0", 4)), StepCounter(2)), steps=4)
    assert rollout["next", "observation"][0, :, 1].tolist() == [0.75, 0.5, 0.75, 0.5]


@every_market
def test_later_steps_leave_results_alone(name):
    env = to_torchrl(make(name))
    policy, td, kept = constant_policy(env), env.reset(seed=0), []
    for _ in range(7):
        step, td = env.step_and_maybe_reset(policy(td))
        kept.append((step, step.clone()))
        assert all(0 not in leaf.stride() for leaf in td.values(True, True))
    for step, copy in kept:
        assert_same(step, copy)


class Reads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket.__name__ in (
            "_local_scalar_dense",
            "nonzero",
            "equal",
            "is_nonzero",
        )
        return func(*args, **(kwargs or {}))


@every_market
def test_an_accelerators_path_gives_the_same_episodes(name):
    expected = seeded_rollout(to_torchrl(make(name, compile=False)))
    assert_same(seeded_rollout(to_torchrl(as_on_accelerator(make(name)))), expected)


@every_market
def test_reads_no_more_than_the_tensor_env(name):
    env, plain = to_torchrl(as_on_accelerator(make(name))), as_on_accelerator(make(name))
    policy, td = constant_policy(env), env.reset(seed=0).set("memory", torch.ones(N))
    plain.reset(seed=0)
    action = policy(td)["action"] + int(getattr(plain.action_space, "start", 0))
    with Reads() as bridged:
        for _ in range(7):
            _, td = env.step_and_maybe_reset(policy(td))
    with Reads() as direct:
        for _ in range(7):
            plain.step(action)
    assert bridged.count == direct.count
    with Reads() as generic:
        TransformedEnv(env).step_and_maybe_reset(policy(td))
    assert generic.count > 0


def test_steps_on_a_device_that_cannot_be_read():
    # TorchRL reads the limits of a Bounded spec, which this market lacks, and the flags in its public reset.
    env = to_torchrl(make("Trading-v0", device="meta"))
    policy, td = constant_policy(env), env._reset(None).set("memory", torch.ones(N, device="meta"))
    for _ in range(7):
        step, td = env.step_and_maybe_reset(policy(td))
        assert all(leaf.is_meta for leaf in (*step.values(True, True), *td.values(True, True)))


def test_survives_pickling():
    env = to_torchrl(make("Portfolio-v0"))
    assert_same(seeded_rollout(pickle.loads(pickle.dumps(env))), seeded_rollout(env))


def test_refuses_other_fronts_and_other_devices():
    for env in (sekai.make("Trading-v0"), sekai.make_vec("Trading-v0", 2)):
        with pytest.raises(TypeError, match="make_tensor"):
            to_torchrl(env)
    with pytest.raises(ValueError, match="device='meta'"):
        to_torchrl(make("Trading-v0")).to("meta")


@pytest.mark.slow
def test_torchrl_loads_on_first_use():
    code = (
        "import sys, sekai.compat; assert 'torchrl' not in sys.modules;"
        "sekai.compat.to_torchrl; assert 'torchrl' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("market", ["Market-v0", "Trading-v0"])
def test_random_actions_obey_the_mask(market):
    class NeverShort(sekai.tensor.MaskWrapper):
        def allowed(self, obs):
            return torch.tensor([False, True, True])

    inner = sekai.make_tensor(market, 20, lookback=2, episode_length=3)
    env = sekai.compat.to_torchrl(inner if market == "Market-v0" else NeverShort(inner))
    collected = next(iter(Collector(env, env.rand_action, frames_per_batch=100, total_frames=100)))
    for batch in (env.rollout(5, break_when_any_done=False), collected):
        if market == "Market-v0":
            assert not batch["action_mask"].all() and torch.equal(batch["action"] > 0, batch["action_mask"])
        else:
            assert batch["action"].unique().tolist() == [1, 2]
    assert env.action_spec.is_in(env.rand_action()["action"])


def test_torchrls_compile_builds_the_market_and_eager_undoes_it(monkeypatch):
    builds, results = record_builds(monkeypatch), []
    for compile in (False, True):
        env = sekai.compat.to_torchrl(sekai.make_tensor("MarketMaking-v0", 3, n_steps=3, compile=False))
        assert env.compile(fullgraph=True) is env
        env = env if compile else env.eager()
        env.set_seed(0)
        results.append(
            env.rollout(7, lambda td: td.set("action", torch.ones(3, 2)), break_when_any_done=False)
        )
        assert bool(builds) == compile
    torch.testing.assert_close(*(td.to_dict() for td in results), rtol=1e-5, atol=1e-5, equal_nan=True)
