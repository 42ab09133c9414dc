"""What the single, vector and tensor envs of a market share: parameters as attributes, and helpers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gymnasium import spaces as gym
from torch import Tensor

from sekai._engine.runner import Runner
from sekai._parameters.settings import PlainMarkets
from sekai._parameters.variation import Variation
from sekai._tensors.conversion import as_floats
from sekai._tensors.trees import tree_map
from sekai.core._assignments import is_new_name, unknown_name
from sekai.dynamics import Dynamics
from sekai.finance._data._market_data import first_rows


class Front:
    """The base of a market's single, vector and tensor env, which shows its parameters as attributes.

    Setting one swaps in a new, validated set.
    """

    _runner: Runner
    _known_rows: int | None = None  # in a pass over a history, those up to the present decision

    @property
    def dynamics(self) -> Dynamics:
        """The market's parameters and pure functions."""
        return self._runner.common.original

    def _adopt(self, dynamics: Dynamics, changed: str) -> None:
        """Run `dynamics`, which differs in the parameter `changed`, on the current state."""
        runner = self._runner
        runner.commit(
            runner.common.adopt(dynamics, changed, runner.state, self.rng if runner.is_single else None)
        )
        self._take_spaces(dynamics)

    def _take_spaces(self, dynamics: Dynamics) -> None:
        """Show the spaces of `dynamics`. One that has not changed is kept, and so is its seed."""
        for name in ("observation_space", "action_space"):
            if vars(self).get(name) != getattr(dynamics, name):
                vars(self)[name] = getattr(dynamics, name)
                vars(self).pop(f"batch_{name}", None)

    def _current(self) -> tuple[Any, Any]:
        """The market with each env's own parameters, and the state [N, ...]. Needs a reset first."""
        return self._runner.current()

    def _settings(self) -> PlainMarkets | None:
        """A market with plain parameters for each env. None if no parameter differs between them."""
        return self._runner.plain_markets()

    def _query_market(self, question: Callable[[Any], Any], *, action: bool = False) -> Any:
        """`question(market)` as this env's users take it: for all envs, or for each if they differ."""
        if (settings := self._settings()) is not None:
            return tree_map(partial(self._per_env, action=action), settings.for_each_env(question))
        answer = question(self.dynamics)
        return answer if isinstance(answer, float) else tree_map(partial(self._shared, action=action), answer)

    def _per_env(self, values: Tensor, *, action: bool = False) -> Any:
        """A helper's result [N, ...] as this env's users take it."""
        return self._shared(values, action=action)

    def _shared(self, values: Tensor, *, action: bool = False) -> Any:
        """A helper's result that has no env axis. An action gets the action space's dtype."""
        array = values.numpy().astype(
            self.dynamics.action_space.dtype if action else values.numpy().dtype, "C"
        )
        return array.item() if array.ndim == 0 else array

    def _argument(self, name: str, values: object) -> Tensor:
        """A helper's argument as a floating tensor."""
        return as_floats(name, values).double()

    def _action_mask(self) -> Any:
        """int8 in the form that the action space samples with: 1 where an action is allowed.

        It is the `action_mask` of single and vector envs. A market that masks nothing has none.
        """
        dynamics, state = self._current()
        flat, space = dynamics.mask(state).to(torch.int8), dynamics.action_space
        if isinstance(space, gym.MultiDiscrete):
            return tuple(map(self._per_env, flat.split(space.nvec.ravel().tolist(), 1)))
        return self._per_env(flat.reshape(len(flat), *space.shape or (-1,)))

    def _shows(self, name: str) -> bool:
        if name.startswith("_") or name == "dynamics":
            return False
        dynamics = getattr(self, "dynamics", None)  # absent while the env is being built
        return dynamics is not None and (
            name in dynamics.parameters or name in dynamics.exposed or name in dynamics.aliases
        )

    def __getattr__(self, name: str) -> Any:
        if self._shows(name):
            value = getattr(self.dynamics, name)
            if self._known_rows is not None and name in ("data", "prices") and value is not None:
                return first_rows(value, self._known_rows)
            return value
        if name == "action_mask" and self.dynamics.masks_actions:
            return self._action_mask
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__dict__ and self._shows(name):
            self._adopt(self.dynamics.replace(name, value), self.dynamics.aliases.get(name, name))
            return
        if is_new_name(self, name):
            raise unknown_name(self, name, self._parameter_names)
        object.__setattr__(self, name, value)

    @property
    def _parameter_names(self) -> frozenset[str]:
        return frozenset([*self.dynamics.parameters, *self.dynamics.aliases])

    @property
    def _parameter_sizes(self) -> dict[str, int]:
        """How many numbers each varied parameter has in one env."""
        return {name: one.low.size for name, one in Variation(self.dynamics).varied.items()}

    @property
    def _column_names(self) -> dict[str, list[str]]:
        """What the columns of an observation stand for."""
        return self.dynamics._column_names()
