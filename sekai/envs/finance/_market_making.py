"""MarketMaking-v0."""

import itertools
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from sekai._engine.front import Front
from sekai._tensors.trees import tree_map
from sekai.dynamics._market_making.market import Dealer, MarketMaking
from sekai.envs.finance._fronts import HasOptimum, SingleFront, TensorFront, VecFront
from sekai.utils._acting import takes_env, without_exploring


class _QuotingHelpers(HasOptimum):
    _market = MarketMaking
    dynamics: MarketMaking

    @property
    def wealth(self) -> Any:
        """Cash plus the inventory at the mid price, for each env."""
        return self._per_env(self._current()[1].wealth)

    @property
    def time_remaining(self) -> Any:
        """The time left in each env's session, in the units of `total_time`."""
        market, state = self._current()
        return self._per_env(market.time_remaining(state))

    def fill_probability(self, offset: Any) -> Any:
        """The chance that a quote `offset` away from the mid is filled within a step; any shape."""
        offsets = self._argument("offset", offset)
        if offsets.is_cpu and offsets.isnan().any():
            raise ValueError("offset must not be NaN")
        return self._query_market(lambda market: market.fill_probability(offsets))

    def avellaneda_stoikov_action(self) -> Any:
        """The closed-form bid and ask distances for the current state: (2,), or (num_envs, 2) in a batch."""
        market, state = self._current()
        return self._per_env(market.avellaneda_stoikov_action(state), action=True)

    def exact_value(self, policy: Any) -> Any:
        """The expected return of a whole episode of a deterministic policy, with no sampling.

        `policy` is a function or torch module from unwrapped observations (M, 2) to actions (M, 2), a TorchRL
        actor, or a `policy(env, observation)`. A function gets tensors in a tensor env, and arrays in the
        others. The env's own state is left alone.
        """
        if not callable(policy):
            raise ValueError(f"policy must be a function, a module or a baseline, got {policy!r:.80}")
        if not getattr(policy, "_deterministic", True):
            raise ValueError(f"exact_value needs a deterministic policy, and {policy.__name__} is not one")
        with torch.no_grad():
            return self._query_market(
                lambda market: market.exact_value(partial(self._quotes, policy, market))
            )

    def _quotes(self, policy: object, market: MarketMaking, states: Dealer) -> Tensor:
        # A user's `policy(env, observation)` for one env knows nothing of batches.
        if isinstance(self, SingleFront) and takes_env(policy) and not hasattr(policy, "_deterministic"):
            each = zip(*(column.split(1) for column in states), strict=True)
            return torch.cat([_Supposed(self, market, Dealer(*row), single=True).ask(policy) for row in each])
        return _Supposed(self, market, states, single=False).ask(policy)


class _Supposed(_QuotingHelpers):
    """Stands in for `front` in `states`, for a policy that reads its env."""

    num_envs: int
    unwrapped: "_Supposed"

    def __init__(self, front: _QuotingHelpers, market: MarketMaking, states: Dealer, *, single: bool) -> None:
        self._plain = market
        self._real, self._single, self.num_envs = front, single, len(states.elapsed)
        self._states = tree_map(front._shared, states) if isinstance(front, TensorFront) else states
        self.unwrapped = self
        self._take_spaces(front.dynamics)

    @property
    def dynamics(self) -> MarketMaking:  # type: ignore[override]
        return self._plain

    @property
    def elapsed_steps(self) -> Any:
        return self._per_env(self._states.elapsed)

    def ask(self, policy: Any) -> Tensor:
        """[M, 2] the policy's quotes."""
        observation = self.dynamics.observe(self._states).contiguous()
        if isinstance(policy, nn.Module):
            quotes = module_actions(
                policy, observation if isinstance(self._real, TensorFront) else observation.float()
            )
        else:
            shown = self._per_env(observation, action=True)  # observations have the dtype of actions
            quotes = policy(self, shown) if takes_env(policy) else policy(shown)
        if not isinstance(quotes, Tensor):
            quotes = Front._argument(self, "the policy's actions", quotes)
        return checked_quotes(quotes, self.num_envs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name) if name in ("device", "dtype") else super().__getattr__(name)

    def _current(self) -> tuple[Any, Any]:
        return self.dynamics, self._states

    def _per_env(self, values: Tensor, *, action: bool = False) -> Any:
        return self._shared(values[0] if self._single else values, action=action)

    def _shared(self, values: Tensor, *, action: bool = False) -> Any:
        return self._real._shared(values, action=action)

    def _argument(self, name: str, values: object) -> Tensor:
        return self._real._argument(name, values)


class MarketMakingEnv(_QuotingHelpers, SingleFront):
    """MarketMaking-v0, one env."""


class MarketMakingVecEnv(_QuotingHelpers, VecFront):
    """MarketMaking-v0, a NumPy batch."""

    _shared_results = frozenset({"fill_probability", "optimal_value", "exact_value"})


class MarketMakingTensorEnv(_QuotingHelpers, TensorFront):
    """MarketMaking-v0, a batch of tensors."""


def module_actions(module: nn.Module, observation: Tensor) -> Any:
    """The actions of a module or TorchRL actor, in evaluation mode, on its own device and in its dtype."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    observation = observation.to(next((t for t in tensors if t.is_floating_point()), observation))
    with without_exploring(module):
        if not isinstance(module, TensorDictModuleBase):
            return module(observation)
        return module(TensorDict(observation=observation, batch_size=observation.shape[:1]))["action"]


def checked_quotes(quotes: Tensor, rows: int) -> Tensor:
    """[rows, 2] float64 on the host, from a pair for each row or one pair for all."""
    if quotes.shape not in ((rows, 2), (2,)):
        raise ValueError(f"the policy must return actions of shape ({rows}, 2), got {tuple(quotes.shape)}")
    if not quotes.isfinite().all():
        raise ValueError("the policy must return finite actions that depend on inventory and time alone")
    return quotes.to("cpu", torch.float64).expand(rows, 2)
