"""The values that the engine passes around: the state of a batch, and what a step shows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._tensors.trees import Tree, first_leaf, tree_map


class Flags(NamedTuple):
    """How episodes ended; each [N] bool."""

    terminated: Tensor
    truncated: Tensor
    done: Tensor


class Waiting(NamedTuple):
    """The envs that have finished and wait for a restart."""

    flags: Flags
    # What they showed last, where statistics that go on changing would alter it. The key is the number of
    # layers that it passed through, as each wrapper of an env shows something else.
    observations: dict[int, Tree] = {}


class EnvState(NamedTuple):
    """Everything that the next steps of N envs depend on, apart from the parameters.

    A backend reuses the memory of a state that it has stepped, so copy one that you want to keep.
    """

    # Trees of tensors [N, ...], which a restart replaces env by env.
    market: Any = None  # None before the first reset
    wrappers: dict[int, Tree] = {}  # each wrapper's own state, under its key
    opener: Tree = None  # what outlives an episode, such as the place of a sequential sampler
    streams: Any = None
    parameters: Any = None  # a `Parameters`, if any differ between envs
    # What belongs to the batch as a whole.
    shared: tuple[Tree, ...] = ()  # for each wrapper, such as a normaliser's statistics
    samples: Any = None  # [1] int64: the random actions drawn since the last seeding
    invalid: Any = None  # [1] int64: the invalid actions that were replaced and are yet to be reported
    # A `Waiting`, or None if no env can be waiting. A single env that has finished has a bool here: whether
    # the market ended its episode, and not just a time limit.
    waiting: Any = None

    def with_waiting(self, waiting: Waiting | bool | None) -> "EnvState":
        """As `_replace` gives it, in a third of the time. A single env needs it twice in each episode."""
        return tuple.__new__(EnvState, (*self[:-1], waiting))


PER_ENV = 5  # the leading fields of EnvState that have an env axis


def map_envs(function: Callable[..., Any], state: EnvState, *others: EnvState) -> EnvState:
    """`state` with `function` applied to its tensors [N, ...] and to those of `others`, as by `tree_map`."""
    mapped = tree_map(function, state[:PER_ENV], *[other[:PER_ENV] for other in others])
    return EnvState(*mapped, *state[PER_ENV:])


def without_episodes(state: EnvState) -> EnvState:
    """What a restart needs of `state`."""
    return state._replace(market=None, wrappers=dict.fromkeys(state.wrappers), parameters=None, waiting=None)


def common_step(state: EnvState) -> int | None:
    """The steps that every env has taken, or None if they differ. This reads from the device."""
    steps = [] if state.market.elapsed.is_meta else state.market.elapsed.unique().tolist()
    return steps[0] if len(steps) == 1 else None


class Status(NamedTuple):
    """What the host must know of a step. Each count is a tensor without axes until a backend has read it."""

    finished: Any  # envs
    invalid: Any = None  # actions
    faults: tuple[Any, ...] = ()  # in how many envs each of the market's faults arose
    market_ended: Any = None  # for a single env: whether no step may follow, whatever its wrappers say
    restarted: Any = None  # a `Frame`, from a backend that has restarted the finished envs within the step


QUIET = Status(0)  # a backend may give this one if the step is valid, ends no episode and is the caller's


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
    carries_on: Any = None  # [N] bool, from `restart_where` alone: see `envs_that_carry_on`


def envs_that_carry_on(restarted: Tensor) -> Tensor:
    """[N] bool: where TorchRL keeps a policy's entries. It zeroes a restarted env's, unless all restart."""
    return ~restarted | restarted.all()


def with_info_keys(frame: Frame, like: Frame) -> Frame:
    """`frame` with the info keys of `like`, as a market may have others for a start than for a step.

    A key that `frame` lacks is zero.
    """
    if frame.info is None or frame.info.keys() == like.info.keys():
        return frame
    count = first_leaf(frame).shape[0]
    blank = tree_map(lambda leaf: torch.as_tensor(leaf).new_zeros(count, *leaf.shape[1:]), like.info)
    return frame._replace(info={key: frame.info.get(key, zeros) for key, zeros in blank.items()})
