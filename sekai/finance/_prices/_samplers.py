"""Where in a history episodes begin."""

import copy
from typing import Any

import numpy as np

from sekai.finance._part import Part
from sekai.utils import _checks as check


class EpisodeSampler(Part):
    """A subclass implements `sample`, and `reset` if it keeps memory. Every env has a copy of its own."""

    def sample(self, rng: np.random.Generator, n_starts: int, episode_length: int) -> int:
        """The next episode's window, as an offset in [0, n_starts)."""
        raise NotImplementedError

    def reset(self) -> None:
        """Go back to the first episode. No env calls this, not even when it is seeded."""

    def spawn(self) -> "EpisodeSampler":
        """An independent copy that begins at the first episode."""
        spawned = copy.deepcopy(self)
        spawned.reset()
        return spawned


class RandomStart(EpisodeSampler):
    """Every window is equally likely."""

    def sample(self, rng: np.random.Generator, n_starts: int, episode_length: int) -> int:
        return int(rng.integers(check.count("n_starts", n_starts)))


class FixedStart(EpisodeSampler):
    """Always the window at offset `start`."""

    def __init__(self, start: int) -> None:
        self.start = check.count("start", start, at_least=0)

    def sample(self, rng: np.random.Generator, n_starts: int, episode_length: int) -> int:
        return checked_offset(self, self.start, n_starts)


class SequentialStart(EpisodeSampler):
    """Windows from offset `start` on, `stride` apart (by default an episode), wrapping to offset 0."""

    def __init__(self, start: int = 0, stride: int | None = None) -> None:
        self.start = check.count("start", start, at_least=0)
        self.stride = None if stride is None else check.count("stride", stride, at_most=check.MAX_STEPS)
        self._next = self.start

    def sample(self, rng: np.random.Generator, n_starts: int, episode_length: int) -> int:
        offset, self._next = in_sequence(self._next, n_starts, self.stride or episode_length)
        return offset

    def reset(self) -> None:
        self._next = self.start

    def state_dict(self) -> dict[str, int]:
        return {"next": self._next}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._next = check.count("next", state["next"], at_least=0)


def in_sequence(upcoming: Any, n_starts: Any, stride: Any) -> tuple[Any, Any]:
    """(this episode's offset, the next one's) of a `SequentialStart`, for ints or tensors."""
    offset = upcoming * (upcoming < n_starts)
    return offset, offset + stride


def as_sampler(sampler: EpisodeSampler | str | int) -> EpisodeSampler:
    """A sampler from one, from its name, or from a fixed offset."""
    if isinstance(sampler, EpisodeSampler):
        return sampler
    if isinstance(sampler, str):
        named = {"random": RandomStart, "sequential": SequentialStart}
        return named[check.choice("sampler", sampler, named)]()
    return FixedStart(check.count("sampler", sampler, at_least=0))


def checked_offset(sampler: EpisodeSampler, offset: object, n_starts: int) -> int:
    """`offset`, which `sampler` chose, once it is known to be a window."""
    name = f"the offset from the sampler {type(sampler).__name__}"
    offset = check.count(name, offset, at_least=0)
    if offset >= n_starts:
        raise ValueError(
            f"{name} is {offset}, but the data hold only {n_starts} windows; an offset counts valid starts "
            "from 0, and is not a time"
        )
    return offset
