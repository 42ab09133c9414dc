import io
from functools import partial

import numpy as np
import pytest
import torch
from tensordict.nn import InteractionType, TensorDictModule
from torch import nn
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import ActionMask, TransformedEnv, check_env_specs
from torchrl.modules import MaskedCategorical, ProbabilisticActor

import sekai
from sekai import tensor
from sekai.compat import MaskedDirichlet, MaskedMultiCategorical, to_torchrl

N = 5
WRAPPERS = {
    "limit": partial(tensor.TimeLimit, max_episode_steps=2),
    "record": tensor.RecordEpisodeStatistics,
    "normalize": tensor.NormalizeObservation,
    "reward": tensor.NormalizeReward,
    "time": partial(tensor.TimeAwareObservation, max_episode_steps=3),
    "mask": tensor.ActionMaskObservation,
    "keyed mask": partial(tensor.ActionMaskObservation, key="legal"),
    "stack": partial(tensor.FrameStackObservation, num_stack=3),
    "flatten": tensor.FlattenObservation,
}
STACKS = [*([name] for name in WRAPPERS), list(WRAPPERS)[:-1], list(WRAPPERS)]


class FollowTheTrend(tensor.MaskWrapper):
    """Long only after a rise, and short only otherwise."""

    def allowed(self, obs):
        rose = obs[:, 0] > 0
        return torch.stack([~rose, torch.ones_like(rose), rose], -1)


class Doors(sekai.Env):
    """Shows which choices are shut, raises if one is taken, and ends at random."""

    def __init__(self, nvec=(4,)):
        self.nvec = nvec
        self.action_space = sekai.MultiDiscrete(nvec) if len(nvec) > 1 else sekai.Discrete(nvec[0])
        self.observation_space = sekai.Box(0.0, 3.0, (len(nvec),))

    def draw(self):
        self.shut = self.rng.integers(self.nvec)
        return self.shut.astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return sekai.ResetResult(self.draw(), {})

    def step(self, action):
        assert (action != self.shut).all()
        return sekai.StepResult(self.draw(), 1.0, bool(self.rng.random() < 0.3), False, {"seen": 1})

    def action_mask(self):
        masks = tuple((np.arange(n) != s).astype(np.int8) for n, s in zip(self.nvec, self.shut, strict=True))
        return masks if len(masks) > 1 else masks[0]


def market(**kwargs):
    return sekai.make_tensor("Market-v0", N, episode_length=3, lookback=2, **kwargs)


def trading():
    return sekai.make_tensor("Trading-v0", N, episode_length=3, lookback=1)


ENVS = {
    "market": market,
    "user mask": lambda: FollowTheTrend(trading()),
    "lifted": lambda: tensor.from_numpy(Doors, N),
    "lifted multi": lambda: tensor.from_numpy(partial(Doors, (4, 2, 3)), N),
}


def wrapped(env, names):
    for name in names:
        env = WRAPPERS[name](env)
    return env


def rollout_of(env, policy=None, steps=12):
    torch.manual_seed(0)
    env.set_seed(3)
    with torch.no_grad():
        return env.rollout(steps, policy, break_when_any_done=False)


def actor(kind, name, network, key="observation", **kwargs):
    return ProbabilisticActor(
        TensorDictModule(network, [key], [name]),
        in_keys={name: name, "mask": "action_mask"},
        distribution_class=kind,
        distribution_kwargs=kwargs,
        default_interaction_type=InteractionType.RANDOM,
    )


@pytest.mark.parametrize(
    ("name", "names"),
    [("market", names) for names in STACKS]
    + [(name, names) for name in list(ENVS)[1:] for names in ([], ["stack"], *STACKS[-2:])],
    ids=str,
)
def test_wrapped_envs_pass_torchrls_check(name, names):
    env = to_torchrl(wrapped(ENVS[name](), names))
    if name != "market":
        env = TransformedEnv(env, ActionMask())
    check_env_specs(env, break_when_any_done="both")
    assert env.observation_spec["action_mask"].shape == env.tensor_env.action_mask().shape
    assert env.observation_spec["action_mask"].dtype == torch.bool


@pytest.mark.parametrize("transformed", [False, True])
def test_gives_the_episodes_of_the_wrapped_env(transformed):
    env = to_torchrl(wrapped(market(), STACKS[-2]))
    rollout = rollout_of(TransformedEnv(env) if transformed else env, steps=7)
    plain = wrapped(market(), STACKS[-2])
    result = plain.reset(seed=3)
    for step in rollout.unbind(1):
        assert torch.equal(step["assets", "values"], result["observation", "assets", "values"])
        assert torch.equal(step["observed_action_mask"], result["observation", "action_mask"])
        assert torch.equal(step["legal"], result["observation", "legal"])
        assert torch.equal(step["action_mask"], plain.action_mask())
        result = plain.step(step["action"])
        assert torch.equal(step["next", "portfolio"], result["final_observation", "portfolio"])
        assert torch.equal(step["next", "reward"][:, 0], result["reward"])


def test_a_stacked_mask_that_allows_everything_is_flat_at_the_root():
    env = TransformedEnv(to_torchrl(wrapped(trading(), ["mask", "stack"])), ActionMask())
    check_env_specs(env)
    assert torch.equal(env.reset()["action_mask"], torch.ones(N, 3, dtype=torch.bool))


def test_the_outermost_mask_is_the_one_at_the_root():
    class NeverShort(tensor.MaskWrapper):
        def allowed(self, obs):
            return torch.tensor([False, True, True])

    env = to_torchrl(NeverShort(tensor.ActionMaskObservation(trading())))
    assert rollout_of(TransformedEnv(env, ActionMask()))["action"].unique().tolist() == [1, 2]


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("names", [[], ["mask"], ["keyed mask"]], ids=str)
def test_no_policy_goes_against_a_users_mask(learned, names):
    env = to_torchrl(wrapped(FollowTheTrend(trading()), names))
    if learned:
        rollout = rollout_of(env, actor(MaskedCategorical, "logits", nn.Linear(2, 3)))
    else:
        rollout = rollout_of(TransformedEnv(env, ActionMask()))
    rose = rollout["observation"][..., 0] > 0
    assert rollout["action"][rose].unique().tolist() == [1, 2]
    assert rollout["action"][~rose].unique().tolist() == [0, 1]


@pytest.mark.parametrize("learned", [False, True])
def test_no_policy_takes_a_masked_choice_in_a_lifted_env(learned):
    env = to_torchrl(tensor.ActionMaskObservation(ENVS["lifted multi"]()))
    if learned:
        rollout = rollout_of(env, actor(MaskedMultiCategorical, "logits", nn.Linear(3, 9), nvec=[4, 2, 3]))
    else:
        rollout = rollout_of(TransformedEnv(env, ActionMask()))
    ended = rollout["next", "done"][..., 0]
    assert (ended.any(0) & ~ended.all(0)).any()
    assert (rollout["action"] != rollout["observation"]).all()


def test_dirichlet_weights_skip_the_empty_slots():
    env = to_torchrl(wrapped(market(), ["normalize", "mask"]))
    network = nn.Sequential(nn.Linear(11, 11), nn.Softplus())
    rollout = rollout_of(env, actor(MaskedDirichlet, "concentration", network, "portfolio"))
    empty = ~rollout["assets", "mask"]
    assert empty.any() and not rollout["action"][..., :-1][empty].any()
    torch.testing.assert_close(rollout["action"].sum(-1), torch.ones(N, 12))


@pytest.mark.slow
def test_two_workers_see_different_paths():
    def factory():
        env = sekai.make_tensor("Market-v0", 4, episode_length=3, lookback=2, info=False)
        return sekai.compat.to_torchrl(sekai.tensor.ActionMaskObservation(sekai.tensor.NormalizeReward(env)))

    network = nn.Sequential(nn.Linear(11, 11), nn.Softplus())
    policy = actor(MaskedDirichlet, "concentration", network, "portfolio")
    collector = MultiSyncCollector([factory] * 2, policy, frames_per_batch=2 * 4 * 6, total_frames=2 * 4 * 6)
    try:
        collector.set_seed(0)
        (batch,) = (batch.clone() for batch in collector)
    finally:
        collector.shutdown()
    assert batch.shape == (2, 4, 6)
    paths = batch["next", "assets", "values"].flatten(0, 2).flatten(1)
    assert len(paths.unique(dim=0)) == len(paths)
    assert not batch["action"][~batch["action_mask"]].any()


def normalised_trader():
    market = sekai.make_tensor("Trading-v0", 3, lookback=2, episode_length=5, info=False)
    return sekai.compat.to_torchrl(sekai.tensor.NormalizeObservation(market))


def always_long(td):
    return td.set("action", torch.full((3,), 2))


def collector_of(env):
    return Collector(env, always_long, frames_per_batch=3 * 7, total_frames=-1)


def test_the_state_dict_carries_the_snapshot_through_a_file():
    env, resumed, file = normalised_trader(), normalised_trader(), io.BytesIO()
    resumed.load_state_dict(env.state_dict())  # there is nothing to carry before a reset
    env.set_seed(0)
    env.rollout(7, always_long, break_when_any_done=False)
    torch.save(env.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert resumed.tensor_env.obs_rms.count == env.tensor_env.obs_rms.count > 20
    first, second = (one.step(always_long(one.fake_tensordict()))["next"] for one in (env, resumed))
    assert (first == second).all()


def test_a_run_resumes_with_new_episodes_and_its_statistics_if_the_env_is_loaded_first():
    env = normalised_trader()
    env.set_seed(0)
    collector = collector_of(env)
    first = next(iter(collector)).clone()
    checkpoint = {"env": env.state_dict(), "collector": collector.state_dict()}
    expected = next(iter(collector_of(env)))

    resumed = normalised_trader()
    resumed.load_state_dict(checkpoint["env"])
    collector = collector_of(resumed)
    collector.load_state_dict(checkpoint["collector"], strict=False)
    batch = next(iter(collector))
    assert torch.equal(batch["observation"], expected["observation"])
    assert not torch.equal(batch["next", "reward"], first["next", "reward"])


def test_seeding_the_env_before_the_collector_is_made_fixes_the_first_observation_too():
    def first_observation(before):
        env = normalised_trader()
        if before:
            env.set_seed(0)
        collector = collector_of(env)
        if not before:
            collector.set_seed(0)
        return next(iter(collector))["observation"][:, 0]

    assert torch.equal(first_observation(before=True), first_observation(before=True))
    assert not torch.equal(first_observation(before=False), first_observation(before=False))
