"""Driving any front, and comparing what it returns."""

from collections.abc import Mapping
from unittest import mock

import numpy as np
import torch
from gymnasium import spaces as gym
from tensordict import TensorDictBase

import sekai
from tests.conformance.cases import STEPS


def leaves(tree, path=""):
    """{"outer/inner": leaf} for any nesting of results, TensorDicts, dicts and lists. Nothing is copied."""
    if isinstance(tree, sekai.VecStepResult | sekai.VecResetResult):
        tree = tree._replace(infos=list(tree.infos))
    if hasattr(tree, "_asdict"):
        tree = tree._asdict()
    if isinstance(tree, list | tuple):
        tree = dict(enumerate(tree))
    if not isinstance(tree, Mapping | TensorDictBase):
        return {path: tree}
    found = {}
    for key, branch in tree.items():
        found |= leaves(branch, f"{path}/{key}" if path else str(key))
    return found


def arrays(tree, rows=...):
    """`leaves` as NumPy copies, of just `rows` if they are given."""
    return {
        name: np.array(leaf.detach().cpu().numpy() if isinstance(leaf, torch.Tensor) else leaf)[rows]
        for name, leaf in leaves(tree).items()
    }


def assert_same(actual, expected, tolerance=0.0):
    """Equal keys, shapes and values, where NaN equals NaN. `tolerance` is relative to each leaf's scale."""
    actual, expected = arrays(actual), arrays(expected)
    assert expected, "there is nothing to compare"
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        got = actual[name]
        assert got.shape == wanted.shape, name
        if got.dtype == wanted.dtype and got.tobytes() == wanted.tobytes():
            continue
        if "f" in (got.dtype.kind, wanted.dtype.kind):
            scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=1.0)
            narrowed = tolerance and np.float32 in (got.dtype, wanted.dtype)
            slack = max(tolerance, 2e-7) if narrowed else tolerance
            np.testing.assert_allclose(got, wanted, rtol=0, atol=slack * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=name)


def differ(one, other):
    one, other = arrays(one), arrays(other)
    return one.keys() != other.keys() or not all(
        np.array_equal(one[name], other[name], equal_nan=True) for name in one
    )


def random_actions(env, steps=STEPS, seed=0):
    """`steps` actions of the kind that `env` takes. Some of a Box's lie beyond its bounds."""
    space, rng = env.action_space, np.random.default_rng(seed)
    batch = () if isinstance(env, sekai.Env) else (env.num_envs,)
    shape = (steps, *batch, *space.shape)
    if isinstance(space, gym.Box):
        actions = (space.low + (space.high - space.low) * rng.uniform(-0.2, 1.2, shape)).astype(np.float32)
    else:
        sizes = space.n if isinstance(space, gym.Discrete) else space.nvec
        actions = space.start + rng.integers(sizes, size=shape)
    return torch.from_numpy(actions) if isinstance(env, sekai.tensor.TensorEnv) else actions


def play(env, actions):
    """The result of each action. A single env is reset when it finishes, and that result is listed too."""
    results = []
    for action in actions:
        results.append(env.step(action))
        if isinstance(env, sekai.Env) and results[-1].done:
            results.append(env.reset())
    return results


def rollout(env, actions=None, seed=0, options=None):
    """A seeded reset's result, then those of `actions`."""
    first = env.reset(seed=seed, options=options)
    return [first, *play(env, random_actions(env) if actions is None else actions)]


def under_way(case, front="tensor", **kwargs):
    """An env one step into its episode; the same one on every call."""
    env = getattr(case, front)(**kwargs)
    rollout(env, random_actions(env, 1, seed=99), seed=5)
    return env


def assert_same_future(env, twin):
    actions = random_actions(twin)
    assert_same(play(env, actions), play(twin, actions))


def rows_mask(env, *rows):
    mask = torch.zeros(env.num_envs, dtype=torch.bool)
    mask[list(rows)] = True
    return mask.to(env.device)


def eventful_run(env):
    """Results over episodes that end together, then one at a time, then several at a time."""
    actions = random_actions(env).to(env.device)
    results = rollout(env, actions)
    for rows in [(1,), (0, 2, 3), (), range(env.num_envs), (4, 5)]:
        results += [env.reset(mask=rows_mask(env, *rows)), *play(env, actions[:1])]
    return results + play(env, actions)


def calls_of_the_market(env):
    """How often a second step calls the market's own `step`, which a replayed or built one never does."""
    market, calls = type(env.unwrapped.dynamics), []
    (action,) = random_actions(env, 1)
    rollout(env, [action])
    env.reset(seed=0)
    real = market.step
    with mock.patch.object(market, "step", lambda *args: calls.append(1) or real(*args)):
        env.step(action)
    return len(calls)
