"""What turns a batched rule into a policy for every kind of env."""

import inspect
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from sekai._engine.runner import Runner
from sekai._engine.state import EnvState
from sekai.core import MultiAgentEnv
from sekai.dynamics import Dynamics
from sekai.dynamics._allocation.base import Allocation
from sekai.envs.finance._order_book import SessionFront
from sekai.tensor import DynamicsTensorEnv, TensorEnv
from sekai.tensor._env import runner_of
from sekai.tensor._seat import Seat
from sekai.utils.masking import flatten_action_mask, get_action_mask
from sekai.vector import SyncVecEnv, VecEnv
from sekai.wrappers._from_numpy import Lifted

Rule = Callable[..., Tensor]  # (market, state [N]) to actions [N, ...]
Requirement = Callable[[Any], object]  # raises a ValueError for a market that lacks something


def _sub_envs(base: Any) -> list[Any]:
    """The single envs that an unwrapped batch steps one by one; none for any other env."""
    if isinstance(base, SyncVecEnv):
        return base.envs
    dynamics = getattr(base, "dynamics", None)
    return dynamics.envs if isinstance(dynamics, Lifted) else []


def _market_of(env: Any) -> Dynamics:
    """The market that `env` runs."""
    base = getattr(env, "unwrapped", env)
    if inner := _sub_envs(base):
        return _market_of(inner[0])
    if not isinstance(market := getattr(base, "dynamics", None), Dynamics):
        raise ValueError(f"baselines need one of sekai's markets in this process, got {type(base).__name__}")
    return market


class Baseline:
    """A `policy(env, observation)` that reads the market's state, and returns the env's kind of action.

    It goes by `name`, or else by that of its `rule`.
    """

    _deterministic = True

    def __init__(
        self, rule: Rule, markets: tuple[type, ...], requires: Requirement | None = None, name: str = ""
    ) -> None:
        self.__name__, self.__doc__ = name or rule.__name__, rule.__doc__
        self._rule, self._markets, self._requires = rule, markets, requires

    def __repr__(self) -> str:
        return f"<baseline {self.__name__}>"

    def __call__(self, env: Any, observation: Any) -> Any:
        return self._act(env, observation)

    def _wanted(self, market: Dynamics, state: Any, allowed: Tensor | None) -> Tensor:
        """The rule's actions. A subclass may plan around `allowed`, the wrappers' flat mask [N, k]."""
        return self._rule(market, state)

    def _for_many_steps(self, env: Any) -> Callable[[Any, Any], Tensor] | None:
        """This policy for the tensor `env` alone, as a kernel for `backtest` and `evaluate`; or None.

        In torch, a rule takes many times as long as the step.
        """
        self._check(env)
        runner = None if isinstance(env, Seat) else runner_of(env)
        if runner is None or runner.common.variation or not isinstance(runner.market, Allocation):
            return None  # its rule may solve something first
        if any(layer.changes_mask for layer in runner.layers) or (rule := self._kernel(runner)) is None:
            return None
        return lambda env, observation: rule(runner.common.state)

    def _kernel(self, runner: Runner) -> Callable[[EnvState], Tensor] | None:
        return runner.backend.reading(lambda state: self._wanted(runner.market, state.market, None))

    def _act(self, env: Any, observation: Any, allowed: Tensor | None = None) -> Any:
        """`allowed` [1, k] is the mask of any batch around `env`, which includes that of `env` itself."""
        if isinstance(env, Seat):
            return env.own(self._act(env.env, None))
        base = getattr(env, "unwrapped", env)
        self._check(env)
        if allowed is None and env is not base:
            allowed = _flat_mask(env)
        if inner := _sub_envs(base):
            masks = [None] * len(inner) if allowed is None else allowed.cpu().split(1)
            actions = np.stack([self._act(one, None, mask) for one, mask in zip(inner, masks, strict=True)])
            return base._shared(torch.from_numpy(actions)) if isinstance(base, DynamicsTensorEnv) else actions
        if isinstance(base, SessionFront):
            many = isinstance(base, MultiAgentEnv)
            own = observation["agent"][0] if many else base._opened().traders[0].account.inventory
            action = self._rule(base.dynamics, torch.tensor([own], device="cpu"))
            return _obeying(action, allowed, base.dynamics)[0].numpy()
        market, state = base._current()
        return base._per_env(_obeying(self._wanted(market, state, allowed), allowed, market), action=True)

    def _check(self, env: Any) -> None:
        market = _market_of(env)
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
        if not takes_actions_of(market, space):
            raise ValueError(f"{self.__name__} acts in {market.action_space}, but a wrapper takes {space}")


class Adjustable(Baseline):
    """A baseline that is also called with settings, as in `min_variance(window=60)`, for one that has them.

    `make` takes the settings. `default` is what acts without any, and is `make()` unless it is given.
    """

    # Callers read a policy's signature to learn whether it takes the env.
    __signature__ = inspect.signature(lambda env, observation: None)

    def __init__(self, make: Callable[..., Baseline], default: Baseline | None = None) -> None:
        default = default or make()
        super().__init__(default._rule, default._markets, default._requires)
        self.__name__, self.__doc__, self._make, self._default = make.__name__, make.__doc__, make, default

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and isinstance(args[0], numbers.Number):
            raise TypeError(f"{self.__name__} takes any setting after the window by keyword")
        if len(args) == 2 or "observation" in kwargs:
            return super().__call__(*args, **kwargs)
        return self._make(*args, **kwargs)

    def _wanted(self, market: Dynamics, state: Any, allowed: Tensor | None) -> Tensor:
        return self._default._wanted(market, state, allowed)

    def _kernel(self, runner: Runner) -> Callable[[EnvState], Tensor] | None:
        return self._default._kernel(runner)


def baseline(*markets: type, requires: Requirement | None = None) -> Callable[[Rule], Baseline]:
    """Decorate a rule for those markets."""
    return lambda rule: Baseline(rule, markets, requires)


def takes_actions_of(market: Dynamics, space: gym.Space) -> bool:
    """Whether wrappers with the action `space` take the market's own actions, at most to clip them."""
    if space is market.action_space or space == market.action_space:
        return True
    is_unbounded = isinstance(space, gym.Box) and np.isinf(space.low).all() and np.isinf(space.high).all()
    return bool(is_unbounded) and space.shape == market.action_space.shape


def _flat_mask(env: Any) -> Tensor | None:
    """[N, k] bool, or None where no wrapper can have added to the market's mask."""
    if env._kind == "tensor":
        return env.action_mask() if any(layer.changes_mask for layer in env._runner.layers) else None
    if (mask := get_action_mask(env)) is None:
        return None
    flat = flatten_action_mask(env.action_space, mask) != 0
    return torch.from_numpy(flat).reshape(getattr(env, "num_envs", 1), -1)


def _obeying(action: Tensor, allowed: Tensor | None, market: Any) -> Tensor:
    """`action` with 0 in each forbidden entry of a Box, or with the nearest allowed one for each choice."""
    space = market.action_space
    if allowed is None:
        return action
    if isinstance(space, gym.Box):
        return torch.where(allowed.reshape(action.shape), action, 0.0)
    if isinstance(space, gym.Discrete):  # of Trading-v0, where the positions need not be in order
        return _nearest_allowed(action, allowed, torch.tensor(market.positions, device=action.device))
    parts = zip(action.unbind(-1), allowed.split(space.nvec.tolist(), -1), strict=True)
    nearest = [
        _nearest_allowed(choice, own, torch.arange(own.shape[-1], device=own.device)) for choice, own in parts
    ]
    return torch.stack(nearest, -1)


def _nearest_allowed(choice: Tensor, allowed: Tensor, sizes: Tensor) -> Tensor:
    """`choice` [...] if `allowed` [..., k] has it, or the one nearest in `sizes` [k]; of two, the smaller."""
    distance = (sizes - sizes[choice][..., None]).abs().double() + 1e-9 * sizes.abs()
    nearest = torch.where(allowed, distance, torch.inf).argmin(-1)
    return torch.where(allowed.gather(-1, choice[..., None])[..., 0] | ~allowed.any(-1), choice, nearest)


class _Random:
    """Uniform among the allowed actions. It follows a tensor env's seed, and otherwise the action space's."""

    __name__ = "random"
    _deterministic = False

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


random = _Random()


def _sample(space: gym.Space, mask: Any) -> Any:
    return space.sample() if mask is None else space.sample(mask=mask)
