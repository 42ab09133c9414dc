"""Putting a user's Python objects back as they were, in place.

Playing on copies instead would cut whatever refers to the originals, such as a policy's or a wrapper's
closure, and not everything can be copied.
"""

import copy
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.portable import Portable

Undo = Callable[[], Any]

# Objects of these packages stand for files, threads, loggers and figures, which going back would corrupt, or
# keep their values where Python cannot see them.
_CLOSED_PACKAGES = (sys.stdlib_module_names | {"matplotlib", "pandas"}) - {
    *("__main__", "abc", "builtins", "collections", "types")
}
_OWN_PACKAGES = ("sekai.", "torch.", "torchrl.", "tensordict.")
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})


def rewinder(roots: Iterable[Any], is_beyond: Callable[[Any], bool]) -> Undo:
    """A function that gives `roots`, and all that they hold, the contents that they have now.

    That covers attributes, containers, arrays, tensors and random generators, up to the objects that
    `is_beyond` accepts. What lies out of sight, as in a closure or a compiled library, is restored only if
    its owner has `state_dict` and `load_state_dict`.
    """
    undos: list[Undo] = []
    seen: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if type(value) not in _ATOMS and id(value) not in seen and not is_beyond(value):
            seen[id(value)] = value
            pending += _note(value, undos)
    # These come last, or the attributes that they make anew would give way to the spent ones.
    for owner in filter(_saves_itself, seen.values()):
        with suppress(Exception):  # before its first episode, it may have no memory to describe
            undos.append(partial(owner.load_state_dict, copy.deepcopy(owner.state_dict())))

    def rewind() -> None:
        for undo in undos:
            undo()

    return rewind


def _saves_itself(value: Any) -> bool:
    """Whether a user gave it a `load_state_dict`. Those of sekai and torch restore only what is in sight."""
    load = getattr(type(value), "load_state_dict", None)
    return load is not None and not str(getattr(load, "__module__", "")).startswith(_OWN_PACKAGES)


def _note(value: Any, undos: list[Undo]) -> list[Any]:
    """Add what restores `value` itself to `undos`, and return the objects that it holds."""
    if isinstance(value, np.ndarray):
        if value.flags.writeable and not isinstance(value, np.memmap):
            undos.append(partial(np.copyto, value, value.copy()))
        return list(value.flat) if value.dtype == object else []
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_meta:
            undos.append(partial(_restore_tensor, value, value.detach().to("cpu", copy=True)))
        return []
    if isinstance(value, np.random.Generator):
        return [value.bit_generator]
    if isinstance(value, np.random.BitGenerator):
        undos.append(partial(setattr, value, "state", value.state))
    elif isinstance(value, np.random.RandomState):
        undos.append(partial(value.set_state, value.get_state(legacy=False)))
    elif isinstance(value, torch.Generator):
        undos.append(partial(value.set_state, value.get_state()))
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        undos.append(partial(value.setstate, value.getstate()))
    elif isinstance(value, MethodType):
        return [value.__self__]
    elif (
        not isinstance(value, type | ModuleType)
        and type(value).__module__.split(".")[0] not in _CLOSED_PACKAGES
    ):
        return [*_note_items(value, undos), *_note_attributes(value, undos)]
    return []


def _note_items(value: Any, undos: list[Undo]) -> list[Any]:
    if isinstance(value, dict):
        undos.append(partial(_restore_dict, value, list(value.items())))
        return list(value.values())
    if isinstance(value, list | deque | set):
        undos.append(partial(_restore_collection, value, list(value)))
    return list(value) if isinstance(value, list | deque | set | tuple) else []


def _note_attributes(value: Any, undos: list[Undo]) -> list[Any]:
    held = []
    if isinstance(attributes := getattr(value, "__dict__", None), dict):
        held = _note_items(attributes, undos)
    for kind in type(value).__mro__:
        for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):  # an empty slot
                    held.append(slot.__get__(value))
                    undos.append(partial(slot.__set__, value, held[-1]))
    if isinstance(value, Portable) and value.pure is True:
        # Its constants never change, and may be a whole price history. Only a part inside it can.
        return [one for one in held if not _is_constant(one)]
    return held


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value.values())) if type(value) is dict else isinstance(value, Tensor)


def _restore_tensor(tensor: Tensor, saved: Tensor) -> None:
    with torch.inference_mode():
        # Writing into a tensor that has not changed would still invalidate the gradients that depend on it.
        if tensor.shape == saved.shape and not torch.allclose(tensor.cpu(), saved, 0, 0, equal_nan=True):
            tensor.copy_(saved)


def _restore_dict(mapping: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    now = list(mapping.items())
    if len(now) != len(items) or any(
        a is not c or b is not d for (a, b), (c, d) in zip(now, items, strict=True)
    ):
        mapping.clear()
        for key, item in items:
            mapping[key] = item


def _restore_collection(collection: Any, items: list[Any]) -> None:
    if len(collection) != len(items) or any(a is not b for a, b in zip(collection, items, strict=True)):
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(items)
