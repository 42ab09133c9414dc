"""What turns a batched rule into a policy for every kind of env."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from sekai.core import MultiAgentEnv
from sekai.dynamics import Dynamics
from sekai.envs.finance._order_book import SessionFront
from sekai.tensor import DynamicsTensorEnv, TensorEnv
from sekai.tensor._lifted import Lifted
from sekai.tensor._seat import Seat
from sekai.utils.masking import get_action_mask
from sekai.vector import SyncVecEnv, VecEnv

Rule = Callable[[Any, Any], Tensor]  # (market, state [N]) to actions [N, ...]
Requirement = Callable[[Any], object]  # raises a ValueError for a market that lacks something


def sub_envs(base: Any) -> list[Any]:
    """The single envs that an unwrapped batch steps one by one; none for any other env."""
    if isinstance(base, SyncVecEnv):
        return base.envs
    dynamics = getattr(base, "dynamics", None)
    return dynamics.envs if isinstance(dynamics, Lifted) else []


def market_of(env: Any) -> Dynamics:
    """The market that `env` runs."""
    base = getattr(env, "unwrapped", env)
    if inner := sub_envs(base):
        return market_of(inner[0])
    if not isinstance(market := getattr(base, "dynamics", None), Dynamics):
        raise ValueError(f"baselines need one of sekai's markets in this process, got {type(base).__name__}")
    return market


class Baseline:
    """A `policy(env, observation)` that reads the market's state, and returns the env's kind of action."""

    _deterministic = True

    def __init__(self, rule: Rule, markets: tuple[type, ...], requires: Requirement | None = None) -> None:
        self.__name__, self.__doc__ = rule.__name__, rule.__doc__
        self._rule, self._markets, self._requires = rule, markets, requires

    def __repr__(self) -> str:
        return f"<baseline {self.__name__}>"

    def __call__(self, env: Any, observation: Any) -> Any:
        return self._act(env, observation)

    def _act(self, env: Any, observation: Any) -> Any:
        if isinstance(env, Seat):
            return self._act(env.env, None)[:, env.agent]
        base = getattr(env, "unwrapped", env)
        self._check(env)
        if inner := sub_envs(base):
            actions = np.stack([self._act(one, None) for one in inner])
            return base._shared(torch.from_numpy(actions)) if isinstance(base, DynamicsTensorEnv) else actions
        if isinstance(base, SessionFront):
            many = isinstance(base, MultiAgentEnv)
            own = observation["agent"][0] if many else base._opened().traders[0].account.inventory
            return self._rule(base.dynamics, torch.tensor([own], device="cpu"))[0].numpy()
        return base._per_env(self._rule(*base._current()), action=True)

    def _check(self, env: Any) -> None:
        market = market_of(env)
        if not isinstance(market, self._markets):
            wanted = " or ".join(f"{kind.__name__}-v0" for kind in self._markets)
            raise ValueError(
                f"{self.__name__} is a baseline for {wanted}, not for {type(market).__name__}-v0"
            )
        if self._requires is not None:
            self._requires(market)
        space = getattr(env, "action_space", market.action_space)
        if isinstance(env, MultiAgentEnv):
            space = env.action_space(env.possible_agents[0])
        if space is not market.action_space and space != market.action_space and not _only_clips(space):
            raise ValueError(f"{self.__name__} acts in {market.action_space}, but a wrapper takes {space}")


class TorchBaseline(Baseline):
    """One whose rule is all torch operations, so that a backtest can trace it as it does the step."""


def _only_clips(space: gym.Space) -> bool:
    return isinstance(space, gym.Box) and bool(np.isinf(space.low).all() and np.isinf(space.high).all())


def baseline(*markets: type, requires: Requirement | None = None) -> Callable[[Rule], Baseline]:
    """Decorate a rule, written in torch alone, for those markets."""
    return lambda rule: TorchBaseline(rule, markets, requires)


class Random:
    """Uniform among the allowed actions. It follows a tensor env's seed, and otherwise the action space's."""

    _deterministic = False

    def __init__(self) -> None:
        self.__name__ = "random"

    def __repr__(self) -> str:
        return "<baseline random>"

    def __call__(self, env: Any, observation: Any) -> Any:
        base = env.unwrapped
        if isinstance(base, TensorEnv | Seat):
            return env.sample_action()
        if isinstance(base, MultiAgentEnv):
            raise ValueError("random cannot tell which agent acts; sample from env.action_space(agent)")
        if not isinstance(base, VecEnv):
            return _sample(env.action_space, get_action_mask(env))
        masks = base.call("action_mask") if base.has_attr("action_mask") else [None] * base.num_envs
        return np.stack([_sample(env.action_space, mask) for mask in masks])


def _sample(space: gym.Space, mask: Any) -> Any:
    return space.sample() if mask is None else space.sample(mask=mask)
