"""A user's tensor wrapper with memory."""

import pytest
import torch

import sekai
from sekai import baselines, tensor
from tests.conformance.helpers import assert_same, assert_same_future, rollout
from tests.evaluation.test_causality import prices


class Smoothed(tensor.StepWrapper):
    """Moves half way to each action, shows the rewards so far, and gives up after two steps of losses."""

    pure = True

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = sekai.Dict(inner=env.observation_space, total=sekai.Box(-9, 9, (1,)))

    def start(self, step):
        return {"held": step.info["weights"], "total": step.reward, "losses": step.terminated.long()}

    def action(self, memory, action):
        return (memory["held"] + action / action.sum(-1, keepdim=True)) / 2

    def transition(self, memory, step):
        losses = memory["losses"] + (step.reward < 0)
        memory = {"held": step.info["weights"], "total": memory["total"] + step.reward, "losses": losses}
        info = {**step.info, "losses": losses}
        return memory, step._replace(reward=2 * step.reward, terminated=losses >= 2, info=info)

    def observation(self, memory, observation):
        return {"inner": observation, "total": memory["total"][:, None]}


def portfolio(num_envs=17, **settings):
    return sekai.make_tensor(
        "Portfolio-v0", num_envs, n_assets=2, lookback=2, dtype=torch.float64, **settings
    )


@pytest.mark.parametrize("info", [True, False])
def test_each_hook_does_what_a_loop_around_the_env_would(info):
    env, bare = Smoothed(portfolio(info=info)), portfolio()
    env.reset(seed=0)
    held, total, losses = bare.reset(seed=0)["info", "weights"], 0, 0
    action = torch.tensor([[3.0, 1, 0]], dtype=torch.float64).expand(17, 3)
    for _ in range(2):
        ours, theirs = env.step(action), bare.step((held + action / 4) / 2)
        held, total, losses = (
            theirs["info", "weights"],
            total + theirs["reward"],
            losses + (theirs["reward"] < 0),
        )
        assert_same(
            (ours["reward"], ours["final_observation", "total"][:, 0]), (2 * theirs["reward"], total), 1e-12
        )
        assert torch.equal(ours["info", "losses"], losses) and ("equity" in ours["info"]) == info
    assert torch.equal(ours["terminated"], losses == 2) and 0 < ours["done"].sum() < 17
    assert not ours["observation", "total"][ours["done"]].any()


def test_it_joins_the_kernel_and_snapshots():
    env, resumed = (tensor.FrameStackObservation(Smoothed(portfolio()), 2) for _ in range(2))
    assert_same(
        rollout(env), rollout(tensor.FrameStackObservation(Smoothed(portfolio(compile=False)), 2)), 1e-9
    )
    resumed.load_state_dict(env.state_dict())
    assert_same_future(env, resumed)


def test_gradients_pass_through_its_memory():
    env = Smoothed(portfolio(1, differentiable=True))

    def second_reward(first_action):
        env.reset(seed=0), env.step(first_action)
        return env.step(torch.ones(1, 3))["reward"]

    action = torch.tensor([[0.7, 0.2, 0.4]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(second_reward, [action])
    assert torch.autograd.grad(second_reward(action), action)[0].any()


def test_each_agent_has_its_own_memory_and_any_of_them_ends_the_episode():
    class UpToTwoLots(tensor.StepWrapper):
        pure = True

        def start(self, step):
            return step.info["inventory"]

        def transition(self, before, step):
            held = step.info["inventory"]
            return held, step._replace(reward=held - before, truncated=held >= 2)

    env = UpToTwoLots(sekai.make_tensor("LimitOrderBook-v0", 3, n_agents=2, info=False))
    env.reset(seed=0)
    steps = [env.step(torch.tensor([[0, 0, 1], [0, 0, 2]]).expand(3, 2, 3)) for _ in range(2)]
    assert [step["reward"].tolist() for step in steps] == [[[0, 1]] * 3] * 2
    assert [step["truncated"].all() for step in steps] == [False, True] and "info" not in steps[0]


def test_a_study_that_loads_new_statistics_leaves_its_memory_alone():
    totals = {}

    def train(data, seed, reloads):
        def policy(observation):
            totals.setdefault(reloads, []).append(observation["total"].item())
            return torch.ones(1, 4)

        statistics = wrap(sekai.make_tensor("Portfolio-v0", data=data, episode_length=1)).statistics()
        return (policy, statistics) if reloads else policy

    class Patient(Smoothed):
        def transition(self, memory, step):
            return super().transition(memory, step)[0], step

    def wrap(env):
        return tensor.NormalizeObservation(Patient(env), keys=["inner"])

    for reloads in (False, True):
        with pytest.warns(UserWarning, match="has no statistics"):
            sekai.walk_forward(
                lambda *given, reloads=reloads: train(*given, reloads),
                prices(),
                train_size=40,
                test_size=10,
                wrappers=[wrap],
            )
    assert totals[True] == totals[False] and totals[True][-1] != 0


@pytest.mark.parametrize(
    ("hooks", "cause"),
    [
        ({"start": lambda _, step: 0.0}, r"start must give tensors \[N"),
        ({"transition": lambda _, memory, step: step}, r"must return \(memory, step\)"),
        ({"transition": lambda _, memory, step: (step.reward, step)}, "that start gave"),
        (
            {"transition": lambda _, memory, step: (None, step._replace(terminated=step.reward))},
            "bool tensor",
        ),
        (
            {"transition": lambda _, memory, step: (None, step._replace(observation={}))},
            "the hook observation",
        ),
    ],
)
def test_a_hook_that_returns_the_wrong_thing_is_named(hooks, cause):
    env = type("Mine", (tensor.StepWrapper,), hooks)(portfolio(2))
    with pytest.raises(ValueError, match=f"Mine.*{cause}"):
        env.reset(seed=0), env.step(torch.ones(2, 3))


@pytest.mark.parametrize("pure", [True, False])
@pytest.mark.parametrize(
    ("base", "hook"),
    [
        (tensor.RewardWrapper, "reward"),
        (tensor.ObservationWrapper, "observation"),
        (tensor.MaskWrapper, "allowed"),
    ],
)
def test_a_hook_cannot_read_the_state_from_before_the_step(base, hook, pure):
    bare = portfolio(2)
    env = type("Stale", (base,), {"pure": pure, hook: lambda self, given: self.env.elapsed_steps})(bare)
    with pytest.raises(RuntimeError, match=f"Stale.{hook} reads .*StepWrapper"):
        env.reset(seed=0), env.step(torch.ones(2, 3))
    bare.reset(seed=0)
    assert bare.step(baselines.equal_weight(bare, None))["reward"].any()


def test_clearing_the_flags_does_not_keep_an_ended_env_going():
    class Endless(tensor.StepWrapper):
        def transition(self, memory, step):
            never = torch.zeros_like(step.truncated)
            return memory, step._replace(terminated=never, truncated=never)

    env = Endless(sekai.make_tensor("Trading-v0", 2, episode_length=2))
    env.reset(seed=0)
    ends = [bool(env.step(env.sample_action())["truncated"].all()) for _ in range(4)]
    assert ends == [False, True, False, True]
