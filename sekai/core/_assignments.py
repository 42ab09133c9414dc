"""Assigning to a wrapper sets the attribute of the env inside that has it."""

import functools
import inspect
from typing import Any

from sekai._tensors.built_in import is_built_in
from sekai.utils._warnings import warn

# Setting one of these on an instance replaces that layer's method.
_METHODS = ("action_mask", "action_masks", "render")


def is_new_name(env: Any, name: str) -> bool:
    """Whether `env` is of one of sekai's own classes, and `name` is public and none of that class's."""
    kind: type = type(env)
    return name[:1] != "_" and is_built_in(kind) and name not in _declared_names(kind)


@functools.cache
def _declared_names(kind: type) -> frozenset[str]:
    """The attributes that a class defines or annotates, with those of its bases."""
    annotated = [name for base in kind.__mro__ for name in inspect.get_annotations(base)]
    return frozenset([*dir(kind), *annotated, *_METHODS])


class PassesAssignments:
    """For sekai's own wrappers and batches of envs, which must declare their public attributes in the class.

    A user's subclass keeps whatever is assigned to it, as its constructor may set any name.
    """

    _passed_on: frozenset[str] = frozenset()  # these read back from inside too

    def _inner_has(self, name: str) -> bool:
        raise NotImplementedError

    def _get_inner(self, name: str) -> Any:
        raise NotImplementedError

    def _set_inner(self, name: str, value: Any) -> None:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if is_new_name(self, name):
            if not self._inner_has(name):
                self._warn_of_unknown(name)
            elif self._passes_on(name, value):
                return
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in self._passed_on:
            return self._get_inner(name)
        # Without another base's fallback, the look-up is repeated for the error that it raised.
        return getattr(super(), "__getattr__", super().__getattribute__)(name)

    def _warn_of_unknown(self, name: str) -> None:
        """Say that `name` changes nothing, if that is certain."""
        if name not in vars(self):
            self.unwrapped._warn_of_unknown(name)

    def _passes_on(self, name: str, value: Any) -> bool:
        """Whether the env inside took the value. If not, it stays a plain attribute of this layer."""
        try:
            self._set_inner(name, value)
        except (AttributeError, TypeError, ValueError) as error:
            warn(f"setting {name} on {type(self).__name__} has no effect on the env inside: {error}")
            return False
        vars(self).pop(name, None)
        self._passed_on = self._passed_on | {name}
        return True
