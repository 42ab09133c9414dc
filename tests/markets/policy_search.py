"""A seeded search for the simple policy that earns most in a market, of which it sees only the tensor front.

A policy is a matrix from features of the step and the observation to signals, and a policy family turns
those signals into an action. Each row of one batch plays its own policy.
"""

import math
from typing import NamedTuple

import torch

import sekai
from sekai import baselines

POLICIES = 128
PATHS = 16  # for each policy, in a round
ROWS = POLICIES * PATHS
SURVIVORS = 8
# Hundreds of cases are scored, and none may raise a false alarm.
STANDARD_ERRORS = 5
# The features that come before those of the observation.
CONSTANT, ALTERNATING, FIRST_STEP = range(3)


class Finding(NamedTuple):
    """What the best policy earns in an episode, on paths that had no say in choosing it."""

    mean: float
    std_error: float
    rounding: float

    def beats(self, bound):
        return self.mean > bound + STANDARD_ERRORS * self.std_error + self.rounding


def any_action(env, observation, signals):
    """The family that fits any action space. It ignores masks, and leaves a Box on both sides."""
    space = env.action_space
    if isinstance(space, sekai.Discrete):
        return signals.argmax(1)
    if isinstance(space, sekai.MultiDiscrete):
        choices = [part.argmax(1) for part in signals.split(space.nvec.tolist(), dim=1)]
        return torch.stack(choices, dim=1)
    return signals * torch.tensor(space.high, dtype=signals.dtype)


def near_the_optimum(env, observation, signals):
    """The family that departs from the market's own optimum, which is where a better policy would be."""
    return baselines.optimal(env, observation) + 0.1 * any_action(env, observation, signals)


def features(observation, step):
    """[N, F]: enough for policies that are constant, alternate, or are linear or a threshold in an entry."""
    if isinstance(observation, torch.Tensor):
        leaves = [observation]
    else:
        leaves = observation.values(include_nested=True, leaves_only=True)
    seen = torch.cat([leaf.reshape(ROWS, -1).float() for leaf in leaves], dim=1)
    clock = torch.tensor([1.0, (-1.0) ** step, float(step == 0)]).expand(ROWS, -1)
    # Drifted weights have no bound, and must not drown the other features.
    return torch.cat([clock, seen.clamp(-3, 3), seen.sign()], dim=1)


def random_policies(count, shape, generator):
    """[count, F, signals]. Each reads a few features, as one that reads all of them only trades on noise."""
    n_features = shape[0]
    chance = torch.full((n_features,), min(2 / n_features, 0.5))
    chance[CONSTANT], chance[ALTERNATING], chance[FIRST_STEP] = 0.5, 0.2, 0.2
    is_read = torch.rand(count, n_features, 1, generator=generator) < chance[:, None]
    size = 10 ** (3 * torch.rand(count, 1, 1, generator=generator) - 2)
    return size * is_read * torch.randn(count, *shape, generator=generator)


def play(env, family, policies, seed):
    """The return [ROWS] of one episode in each row, and the sum of the sizes of its rewards."""
    result = env.reset(seed=seed)
    total, size = torch.zeros(2, ROWS, dtype=torch.float64)
    step, is_over = 0, False
    while not is_over:
        observation = result["observation"]
        seen = features(observation, step).reshape(len(policies), -1, policies.shape[1])
        signals = (seen @ policies).reshape(ROWS, -1)
        result = env.step(family(env, observation, signals))
        total += result["reward"]
        size += result["reward"].abs()
        step, is_over = step + 1, bool(result["done"].all())
    # A NaN is below no bound and above none.
    assert total.isfinite().all(), "a reward is not finite"
    return total, size


def search(market, parameters, family, *, seed, rounds, dtype=torch.float32, compile=None):
    """Breed policies for `rounds`, and score the best on fresh paths."""
    env = sekai.make_tensor(
        market, ROWS, dtype=dtype, autoreset=False, info=False, compile=compile, **parameters
    )
    generator = torch.Generator().manual_seed(seed)
    n_features = features(env.reset(seed=0)["observation"], 0).shape[1]
    shape = (n_features, sekai.space_utils.flatdim(env.action_space))

    policies = random_policies(POLICIES, shape, generator)
    for _ in range(rounds):
        # All policies of a round meet the same paths, so that luck does not rank them.
        paths = torch.randint(2**40, (PATHS,), generator=generator).tolist()
        returns, _ = play(env, family, policies, paths * POLICIES)
        ranking = returns.reshape(POLICIES, PATHS).mean(1).argsort(descending=True, stable=True)
        best = policies[ranking[:SURVIVORS]]
        parents = best.repeat(POLICIES // SURVIVORS - 1, 1, 1)
        policies = torch.cat([best, parents + random_policies(len(parents), shape, generator)])

    fresh = int(torch.randint(2**40, (), generator=generator))
    returns, size = play(env, family, best[:1], fresh)
    rounding = 32 * torch.finfo(dtype).eps * max(float(size.mean()), 1.0)
    return Finding(float(returns.mean()), float(returns.std()) / math.sqrt(ROWS), rounding)
