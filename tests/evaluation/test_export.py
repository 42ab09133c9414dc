"""A policy, its wrappers and their statistics as one module."""

import io
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.export import Dim
from torchrl.modules import GRUModule, ProbabilisticActor

import sekai
from sekai import baselines, tensor
from sekai._tensors.trees import tree_map
from sekai.compat import MaskedDirichlet, MaskedMultiCategorical
from tests.wrappers.test_step_wrapper import Smoothed

# An exported module runs in plain torch, and so few steps would not repay the build of a kernel.
make_tensor = partial(sekai.make_tensor, compile=False)


def trained(env):
    env.reset(seed=1)
    for _ in range(5):
        env.step(env.sample_action())
    return env


def dirichlet_actor():
    network = nn.Sequential(nn.Flatten(2), nn.Linear(4, 1), nn.Flatten(1), nn.Linear(4, 5), nn.Softplus())
    scores = TensorDictModule(network, [("assets", "values")], ["concentration"])
    keys = {"concentration": "concentration", "mask": "action_mask"}
    return ProbabilisticActor(scores, in_keys=keys, distribution_class=MaskedDirichlet)


def market(num_envs=6, **settings):
    return make_tensor("Market-v0", num_envs, lookback=2, max_assets=4, episode_length=3, **settings)


class Mirrored(tensor.ActionWrapper):
    def action(self, action):
        return action.flip(-1)


def flat_portfolio(env):
    inner = tensor.NormalizeReward(tensor.TimeLimit(Mirrored(env), 9))
    return tensor.RescaleAction(tensor.NormalizeObservation(tensor.FlattenObservation(inner), clip=1), -1, 1)


def book_actor():
    logits = TensorDictModule(nn.LazyLinear(15), ["agent"], ["logits"])
    logits.module(torch.zeros(1, 6))
    keys, sizes = {"logits": "logits", "mask": "action_mask"}, {"nvec": [6, 6, 3]}
    return ProbabilisticActor(
        logits, in_keys=keys, distribution_class=MaskedMultiCategorical, distribution_kwargs=sizes
    )


SETUPS = {
    "actor": (market, lambda env: tensor.NormalizeObservation(env, keys=["assets"]), dirichlet_actor),
    "module": (
        lambda: make_tensor("Portfolio-v0", 6, lookback=2, n_assets=2, episode_length=3),
        flat_portfolio,
        lambda: nn.Sequential(nn.Linear(7, 3), nn.Dropout(), nn.Tanh()).double(),
    ),
    "book": (
        lambda: make_tensor("LimitOrderBook-v0", 6, session_length=3, max_inventory=1),
        tensor.NormalizeObservation,
        book_actor,
    ),
}


@pytest.mark.parametrize(("make", "wrap", "policy"), SETUPS.values(), ids=SETUPS)
def test_the_module_plays_the_bare_market_as_evaluate_plays_the_wrapped_one(make, wrap, policy):
    torch.manual_seed(0)
    env, policy, bare = trained(wrap(make())), policy(), make()
    served, expected = sekai.export(policy, env), sekai.evaluate(env, policy, 6).returns.iloc[:, 0]
    # Later training changes no copy.
    trained(env), [nn.init.zeros_(weights) for weights in policy.parameters()]

    example = bare.reset(seed=5)["observation"].to_dict(), bare.action_mask()
    batch = tree_map(lambda _: {0: Dim.DYNAMIC}, example)
    torch.export.save(torch.export.export(served, example, dynamic_shapes=batch), stored := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(stored.getvalue())).module()

    def in_two_parts(env, observation):
        given = observation.to_dict(), env.action_mask()
        return torch.cat(
            [loaded(*tree_map(lambda x, part=part: x[part], given)) for part in (slice(2), slice(2, 6))]
        )

    assert not served.training
    np.testing.assert_allclose(sekai.evaluate(bare, in_two_parts, 6).returns.iloc[:, 0], expected, atol=1e-5)


def test_the_mask_of_slots_follows_from_the_observation_and_any_other_must_be_given():
    env = market()
    observation, served = env.reset(seed=0)["observation"], sekai.export(dirichlet_actor(), env)
    observation["assets", "mask"][:, 1] = False
    assert (served(observation) > 0).tolist() == [[True, False, True, True, True]] * 6
    books = SETUPS["book"][0]()
    with pytest.raises(ValueError, match="pass the market's as mask"):
        sekai.export(book_actor(), books)(books.reset(seed=0)["observation"])


def test_several_agents_keep_their_axis():
    env = trained(tensor.NormalizeObservation(make_tensor("LimitOrderBook-v0", 3, n_agents=2)))
    served, observation = sekai.export(book_actor(), env), env.unwrapped.observe()["observation"]
    second = served(observation.apply(lambda leaf: leaf[:, 1]), env.action_mask()[:, 1])
    assert torch.equal(served(observation, env.action_mask())[:, 1], second)


def test_the_wrappers_of_a_numpy_env_are_exported_too():
    bare = sekai.make("Hedging-v0")
    env, policy = sekai.RescaleAction(sekai.NormalizeObservation(bare), 0, 1), nn.Linear(4, 1)
    env.reset(seed=0), env.step([0.3])
    env.set_attr("update_running_mean", False)
    expected = 2 * policy(torch.from_numpy(env.reset(seed=1).observation)) - 1
    raw = torch.from_numpy(sekai.make("Hedging-v0").reset(seed=1).observation)
    torch.testing.assert_close(
        sekai.export(policy, env)(raw[None])[0], expected.detach().clamp(-1, 1), atol=1e-4, rtol=0
    )


class Counting(nn.Module):
    calls = 0

    def forward(self, observation):
        self.calls += 1
        return observation["weights"] * self.calls


def recurrent():
    memory = GRUModule(input_size=3, hidden_size=3, in_key="weights", out_key="action")
    return TensorDictSequential(memory)


@pytest.mark.parametrize(
    ("wrap", "policy", "cause"),
    [
        (lambda env: tensor.FrameStackObservation(env, 2), nn.Identity, "FrameStackObservation keeps memory"),
        (lambda env: tensor.TimeAwareObservation(env, 5), nn.Identity, "TimeAwareObservation keeps memory"),
        (Smoothed, nn.Identity, "Smoothed keeps memory"),
        (tensor.ClipAction, Counting, "Counting keeps memory"),
        (tensor.ClipAction, recurrent, "GRUModule keeps memory"),
        (tensor.ClipAction, lambda: baselines.equal_weight, "equal_weight is none"),
    ],
)
def test_what_keeps_memory_is_refused_by_name(wrap, policy, cause):
    with pytest.raises(ValueError, match=cause):
        sekai.export(policy(), wrap(SETUPS["module"][0]()))


@pytest.mark.slow
def test_the_saved_program_needs_only_torch(tmp_path):
    env = trained(tensor.NormalizeObservation(market(), keys=["assets"]))
    served, observation = (
        sekai.export(dirichlet_actor(), env),
        env.unwrapped.observe()["observation"].to_dict(),
    )
    torch.export.save(torch.export.export(served, (observation,)), tmp_path / "policy.pt2")
    torch.save((observation, served(observation)), tmp_path / "case.pt")
    program = """
import sys, torch
observation, action = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("policy.pt2").module()(observation), action)
assert not {"sekai", "tensordict"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("kind", ["single", "vec", "tensor"])
def test_a_normaliser_with_keys_leaves_the_rest_and_fits_other_slots(kind):
    make, normalise = {
        "single": (sekai.make, sekai.NormalizeObservation),
        "vec": (sekai.make_vec, sekai.VecNormalizeObservation),
        "tensor": (sekai.make_tensor, tensor.NormalizeObservation),
    }[kind]

    def first(env):
        result = env.reset(seed=0)
        return result["observation"] if kind == "tensor" else result[0]

    bare, whole, some = (
        make("Market-v0"),
        normalise(make("Market-v0")),
        normalise(make("Market-v0"), keys="assets"),
    )
    seen = first(some)
    np.testing.assert_array_equal(seen["portfolio"], first(bare)["portfolio"])
    np.testing.assert_array_equal(seen["assets"]["values"], first(whole)["assets"]["values"])
    narrow = normalise(make("Market-v0", max_assets=3), keys=["assets"])
    narrow.load_statistics(some.statistics())
    assert (
        list(narrow.obs_rms) == ["assets"] and narrow.obs_rms["assets"].count == some.obs_rms["assets"].count
    )
    with pytest.raises(ValueError, match="keys must name some of .*'portfolio'"):
        normalise(bare, keys=["asset"])
    with pytest.raises(ValueError, match="entries of a Dict"):
        normalise(make("Trading-v0"), keys=["assets"])


def test_a_function_that_remembers_only_the_last_observation_is_refused():
    last = []

    def change(observation):
        difference = observation - (last.pop() if last else observation)
        last.append(observation)
        return difference[:, :2].abs()

    with pytest.raises(ValueError, match="change keeps memory"):
        sekai.export(change, make_tensor("MarketMaking-v0", 2))


def test_what_a_function_holds_is_copied():
    depth = torch.ones(2)
    served = sekai.export(lambda x: depth.expand(len(x), 2), make_tensor("MarketMaking-v0", 2))
    depth += 1
    assert served(torch.zeros(3, 2)).eq(1).all()


@pytest.mark.parametrize(
    ("env_id", "policy"), [("MarketMaking-v0", lambda x: x[:, :1]), ("Trading-v0", lambda x: x[:, 0])]
)
def test_actions_that_the_market_would_refuse_are_refused(env_id, policy):
    with pytest.raises(ValueError, match="must give an action in"):
        sekai.export(policy, make_tensor(env_id, 2))
