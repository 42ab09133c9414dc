"""How an attribute that is set or read on a wrapper reaches the env inside that has it."""

import difflib
import functools
import inspect
from collections.abc import Iterable
from typing import Any

from sekai._tensors.built_in import is_built_in
from sekai.core._env import attribute_of, owns

# Setting one of these on an instance replaces that layer's method.
_METHODS = ("action_mask", "action_masks", "render")


def is_new_name(env: object, name: str) -> bool:
    """Whether `env` is of one of sekai's own classes, and `name` is public and none of its attributes."""
    kind: type = type(env)
    return (
        name[:1] != "_" and is_built_in(kind) and name not in _declared_names(kind) and name not in vars(env)
    )


def unknown_name(env: object, name: str, parameters: Iterable[str]) -> AttributeError:
    """The error for setting `name` on a market, or on a wrapper or a batch of markets, that lacks it."""
    kind: type = type(env)
    public = [known for known in _declared_names(kind) if not known.startswith("_")]
    close = difflib.get_close_matches(name, [*parameters, *public], 1)
    hint = f"; did you mean {close[0]!r}?" if close else ""
    return AttributeError(f"{kind.__name__} has no parameter {name!r}{hint}")


@functools.cache
def _declared_names(kind: type) -> frozenset[str]:
    """The attributes that a class defines or annotates, with those of its bases."""
    annotated = [name for base in kind.__mro__ for name in inspect.get_annotations(base)]
    return frozenset([*dir(kind), *annotated, *_METHODS])


class PassesAssignments:
    """For sekai's own wrappers and batches of envs, which must declare their public attributes in the class.

    A user's subclass keeps whatever is assigned to it, as its constructor may set any name.
    """

    _held_as = "env"  # the attribute that holds the env inside
    _passed_on: frozenset[str] = frozenset()  # these read back from inside too

    def _inner_env(self) -> Any:
        return getattr(self, self._held_as)

    def _inner_has(self, name: str) -> bool:
        env = self._inner_env()
        return not (env._kind == "vec" and env.closed) and env.has_attr(name)

    def _get_inner(self, name: str) -> Any:
        return attribute_of(self._inner_env(), name, None)

    def _set_inner(self, name: str, value: object) -> None:
        """Every sub-env of a batch gets the whole value, even if that is a list."""
        env = self._inner_env()
        env.set_attr(name, [value] * env.num_envs if env._kind == "vec" else value)

    def __setattr__(self, name: str, value: object) -> None:
        if is_new_name(self, name):
            if self._inner_has(name):
                self._set_inner(name, value)
                self._passed_on = self._passed_on | {name}
                return
            # Only a market is certain to make nothing of a name that it does not have.
            if self._inner_has("_parameter_names"):
                raise unknown_name(self, name, self._get_inner("_parameter_names"))
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in self._passed_on:
            return self._get_inner(name)
        # Without another base's fallback, the look-up is repeated for the error that it raised.
        return getattr(super(), "__getattr__", super().__getattribute__)(name)


class LooksInside(PassesAssignments):
    """Its attributes by name are its own, and else those of the env inside."""

    def has_attr(self, name: str) -> bool:
        return owns(self, name) or self._inner_env().has_attr(name)

    def get_attr(self, name: str) -> Any:
        return getattr(self, name) if owns(self, name) else self._inner_env().get_attr(name)

    def set_attr(self, name: str, value: object) -> None:
        if (name in self._passed_on or not owns(self, name)) and self._inner_has(name):
            self._set_inner(name, value)
        else:
            setattr(self, name, value)
