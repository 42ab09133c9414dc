"""The values that the engine passes around: the state of a batch, and what a step shows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._tensors.kernels import along_envs
from sekai._tensors.layout import columns
from sekai._tensors.tracing import is_traced
from sekai._tensors.trees import Tree, first_leaf, tree_map


class Flags(NamedTuple):
    """How episodes ended; each [N] bool."""

    terminated: Tensor
    truncated: Tensor
    done: Tensor


class Waiting(NamedTuple):
    """The rows that have finished and wait for a restart."""

    flags: Flags
    # What they showed last, where statistics that go on changing would alter it. The key is the number of
    # layers that it passed through, as each wrapper of an env shows something else.
    observations: dict[int, Tree] = {}


class EnvState(NamedTuple):
    """Everything that the next steps of N envs depend on, apart from the parameters.

    A backend may reuse the memory of a state that it has stepped, so copy one that you want to keep.
    """

    # Trees of tensors [N, ...], whose rows a restart replaces.
    market: Any = None  # None before the first reset
    wrappers: dict[int, Tree] = {}  # each wrapper's own state, under its key
    opener: Tree = None  # what outlives an episode, such as the place of a sequential sampler
    streams: Any = None
    parameters: Any = None  # a `Parameters`, if any differ between envs
    # What belongs to the batch as a whole.
    shared: tuple[Tree, ...] = ()  # for each wrapper, such as a normaliser's statistics
    samples: Any = None  # [1] int64: the random actions drawn since the last seeding
    invalid: Any = None  # [1] int64: the invalid actions that were replaced and are yet to be reported
    waiting: Any = None  # a `Waiting`; None if no row can be waiting


_PER_ENV = 5  # the leading fields of EnvState that have an env axis


def map_rows(function: Callable[..., Any], state: EnvState, *others: EnvState) -> EnvState:
    """`state` with `function` applied to its tensors [N, ...] and to those of `others`, as by `tree_map`."""
    rows = tree_map(function, state[:_PER_ENV], *[other[:_PER_ENV] for other in others])
    return EnvState(*rows, *state[_PER_ENV:])


def stored(state: EnvState, before: EnvState) -> EnvState:
    """Has a compiled graph write `state` in the layout in which the next one reads it."""
    if not is_traced():
        return state
    return map_rows(lambda new, old: new if new is old or new.ndim == 1 else along_envs(new), state, before)


def without_episodes(state: EnvState) -> EnvState:
    """What a restart needs of `state`."""
    return EnvState(None, dict.fromkeys(state.wrappers), state.opener, state.streams, None, *state[5:-1])


class Frame(NamedTuple):
    """What N envs show after a step. A start shows only the first three fields."""

    observation: Tree
    mask: Tensor | None  # [N, k] bool: the allowed actions
    info: Any  # tensors by name; None when the env was made with info=False
    reward: Any = None
    terminated: Any = None
    truncated: Any = None
    done: Any = None
    episodes: tuple[Any, ...] = ()  # the running totals, from each wrapper that records them for NumPy
    carries_on: Any = None  # [N] bool, from `restart_where` alone: see `rows_that_carry_on`


def rows_that_carry_on(restarted: Tensor) -> Tensor:
    """[N] bool: where TorchRL keeps a policy's entries. It zeroes a restarted row's, unless all restart."""
    return ~restarted | restarted.all()


def packed(info: dict[str, Any]) -> dict[Any, Any]:
    """A copy in which the floating entries [N] of one dtype are the columns of one tensor.

    Its key pairs each of their names with its place in `info`. Any other entry has one such pair as its key.
    """
    alike: dict[torch.dtype, list[tuple[int, str]]] = {}
    others = {}
    for place, (name, value) in enumerate(info.items()):
        if isinstance(value, Tensor) and value.ndim == 1 and value.is_floating_point():
            alike.setdefault(value.dtype, []).append((place, name))
        else:
            others[place, name] = tree_map(torch.clone, value)
    return others | {tuple(pairs): columns(*(info[name] for _, name in pairs)) for pairs in alike.values()}


def unpacked(info: dict[Any, Any]) -> dict[str, Any]:
    """The entries of a `packed` info, of tensors or of arrays, in their first order."""
    entries: dict[Any, Any] = {}
    for key, value in info.items():
        is_one = isinstance(key[0], int)
        entries |= {key: value} if is_one else dict(zip(key, value.T, strict=True))
    return {name: entries[place, name] for place, name in sorted(entries)}


def with_info_keys(frame: Frame, like: Frame) -> Frame:
    """`frame` with the info keys of `like`, as a market may have others for a start than for a step.

    A key that `frame` lacks is zero.
    """
    if frame.info is None or frame.info.keys() == like.info.keys():
        return frame
    count = first_leaf(frame).shape[0]
    blank = tree_map(lambda leaf: leaf.new_zeros(count, *leaf.shape[1:]), like.info)
    return frame._replace(info={key: frame.info.get(key, zeros) for key, zeros in blank.items()})
