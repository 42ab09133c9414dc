"""One env of a batch of single envs. This runs wherever the env lives, here or in a worker process."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from sekai.core import Env
from sekai.errors import InvalidAction, ResetRequired
from sekai.vector._infos import Info


class Transition(NamedTuple):
    """One sub-env's part of a batch's step."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Info
    final_mask: Any = None


class SubEnv:
    """An env that restarts, or freezes, when its episode ends."""

    def __init__(self, env_fn: Callable[[], Env], *, autoreset: bool, copy: bool) -> None:
        self.env = env_fn()
        if not isinstance(self.env, Env):
            raise TypeError(f"env_fns must each return a single env of sekai's, got {self.env!r:.80}")
        self._autoreset, self._copy = autoreset, copy
        self._frozen: Transition | None = None
        self._first_observation: Any = None  # for a paused step to repeat
        self._overwritten: tuple[int, str, Any] | None = None

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Info]:
        observation, info = self.env.reset(seed=seed, options=snapshot(options))
        self._frozen, self._first_observation = None, snapshot(observation)
        return self._handed_out(observation), self._handed_out(info)

    def step(self, action: Any, needs_mask: bool, paused: bool) -> Transition:
        if paused:
            return Transition(snapshot(self._first_observation), 0.0, False, False, {})
        if self._frozen is not None:
            return self._frozen._replace(observation=snapshot(self._frozen.observation), info={})
        observation, reward, terminated, truncated, info = self.env.step(action)
        outcome = float(reward), bool(terminated), bool(truncated)
        if not (terminated or truncated):
            return Transition(self._handed_out(observation), *outcome, self._handed_out(info))

        # A reset may write over whatever the step returned.
        observation, info = snapshot(observation), snapshot(info)
        if not self._autoreset:
            self._frozen = Transition(snapshot(observation), 0.0, *outcome[1:], {})
            return Transition(observation, *outcome, info)
        has_mask = needs_mask and self.has_attr("action_mask")
        mask = snapshot(self.call("action_mask", (), {})) if has_mask else None
        first, reset_info = self.reset(None, None)
        ending = {"final_observation": observation, "final_info": snapshot(info), "reset_info": reset_info}
        return Transition(first, *outcome, {**info, **ending}, mask)

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(env, *arguments)`: the way to reach every wrapper of an env that lives in a worker."""
        return function(self.env, *arguments)

    def has_attr(self, name: str) -> bool:
        return self.env.has_attr(name)

    def get_attr(self, name: str) -> Any:
        return self._handed_out(self.env.get_attr(name))

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value = self.env.get_attr(name)
        return self._handed_out(value(*args, **kwargs) if callable(value) else value)

    def set_attr(self, name: str, value: object, ticket: int) -> None:
        """Set the attribute, so that `undo(ticket)` can put its value back."""
        overwritten = None
        with suppress(AttributeError, ResetRequired):
            overwritten = ticket, name, self.env.get_attr(name)
        self.env.set_attr(name, value)
        self._overwritten = overwritten

    def undo(self, ticket: int) -> None:
        if self._overwritten is not None and self._overwritten[0] == ticket:
            self.env.set_attr(*self._overwritten[1:])

    def refuses(self, method: str, args: tuple[Any, ...], error: BaseException) -> bool:
        """Whether `error`, from a call of `method`, answers bad input, as opposed to being a failure."""
        if isinstance(error, InvalidAction | ResetRequired):
            return True
        if method == "reset":
            return isinstance(error, ValueError) and args[1] is not None
        if method == "set_attr":
            return isinstance(error, ValueError | TypeError | AttributeError)
        if method in ("call", "get_attr"):
            unknown = isinstance(error, AttributeError) and not self.env.has_attr(args[0])
            return unknown or (isinstance(error, ValueError) and any(args[1:]))
        return False

    def _handed_out(self, value: object) -> Any:
        return snapshot(value) if self._copy else value


def snapshot(value: Any) -> Any:
    """`value` with its arrays, and the plain containers around them, copied. Other objects are shared."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        copied = value.copy()
        for key, part in value.items():
            copied[key] = snapshot(part)
        return copied
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    return value
