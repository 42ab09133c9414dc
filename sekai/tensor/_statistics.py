"""How a normaliser's running statistics are kept between steps, and merged across the ranks of a job."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from sekai._engine.layer import Layer
from sekai._tensors.trees import tree_map
from sekai.spaces._parts import Path, part_at, with_part
from sekai.utils._moments import Moments, RunningMeanStd


class Statistics(NamedTuple):
    """What all envs share."""

    moments: tuple[Moments, ...]  # one for each entry of `StatisticsStore.shapes`
    learning: Tensor  # [] bool; a tensor, so that freezing builds no new graph


class StatisticsStore:
    """A normaliser's `Store`. It keeps RunningMeanStd objects, which users can read, share and replace."""

    def __init__(self, shapes: dict[Path, tuple[int, ...]], device: torch.device, holder: type) -> None:
        self.shapes, self.device = shapes, device
        self.holders: Any = None  # nested as the observation is
        for path, shape in shapes.items():
            self.holders = with_part(self.holders, path, holder(shape))
        self.learn(True)
        self.settle()

    @property
    def learning(self) -> Tensor:
        """[] bool."""
        return self._value.learning

    def learn(self, learning: bool) -> None:
        """Have steps update the statistics, or leave them frozen."""
        self._value = self._gathered(torch.tensor(learning, device=self.device))

    def settle(self) -> None:
        """Take the present moments as the baseline: what every rank knows, and a sync must not add again."""
        self.baseline: tuple[Moments, ...] = tuple(
            tree_map(torch.clone, holder._moments) for holder in self.each()
        )

    def each(self) -> list[RunningMeanStd]:
        """The holders, in the layer's order."""
        return [part_at(self.holders, path) for path in self.shapes]

    @property
    def value(self) -> Statistics:
        """The same object as was last set, unless a user has changed a holder since."""
        for path, moments in zip(self.shapes, self._value.moments, strict=True):
            if part_at(self.holders, path)._moments is not moments:
                self._value = self._gathered(self.learning)
                break
        return self._value

    @value.setter
    def value(self, statistics: Statistics) -> None:
        for path, moments in zip(self.shapes, statistics.moments, strict=True):
            part_at(self.holders, path)._moments = moments
        self._value = statistics

    def _gathered(self, learning: Tensor) -> Statistics:
        return Statistics(tuple(one._on(self.device) for one in self.each()), learning)


def sync(layers: Sequence[Layer], group: "distributed.ProcessGroup | None") -> None:
    """Leave every rank with the baseline plus what all ranks have seen since."""
    normalisers = _normalisers(layers)
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    parts = [
        (holder, holder._on(store.device), Moments(*(part.to(store.device) for part in baseline)))
        for store in normalisers
        for holder, baseline in zip(store.each(), store.baseline, strict=True)
    ]
    if not parts:
        return
    sums = [_sums_since(baseline, now) for _, now, baseline in parts]
    totals = torch.cat([one.flatten() for one in sums])
    distributed.all_reduce(totals, group=group)
    pieces = totals.split([one.numel() for one in sums])
    for (holder, _, baseline), own, total in zip(parts, sums, pieces, strict=True):
        holder._moments = _with_sums(baseline, total.view(own.shape))
    for store in normalisers:
        store.settle()


def saved_baselines(layers: Sequence[Layer]) -> dict[str, Any]:
    """The snapshot's entry for the baselines, each [3, *shape]; nothing if there is no normaliser."""
    saved = {
        f"{depth}.{part}": torch.stack(baseline)
        for depth, store in enumerate(_normalisers(layers))
        for part, baseline in enumerate(store.baseline)
    }
    return {"baselines": saved} if saved else {}


@contextlib.contextmanager
def loading_baselines(layers: Sequence[Layer], snapshot: Any) -> Iterator[None]:
    """Check the snapshot's baselines, and take them once the rest has loaded."""
    own = saved_baselines(layers).get("baselines", {})
    saved = snapshot.get("baselines") if isinstance(snapshot, Mapping) else None
    if saved is not None and not (
        isinstance(saved, Mapping)
        and saved.keys() == own.keys()
        and all(isinstance(saved[k], Tensor) and saved[k].shape == own[k].shape for k in own)
    ):
        raise ValueError("the snapshot is damaged or of another env: its normalisers do not fit the wrappers")
    yield
    for depth, store in enumerate(_normalisers(layers)):
        store.settle()
        if saved is not None:
            store.baseline = tuple(
                Moments(*saved[f"{depth}.{part}"].to(store.device, torch.float64, copy=True))
                for part in range(len(store.baseline))
            )


def _normalisers(layers: Sequence[Layer]) -> list[StatisticsStore]:
    return [layer.store for layer in layers if isinstance(layer.store, StatisticsStore)]


def _sums_since(baseline: Moments, now: Moments) -> Tensor:
    """[3, *shape] the new samples' count, sum and sum of squares about the baseline's mean. Ranks' add up."""
    gap = now.mean - baseline.mean
    squares = now.samples * (now.var + gap * gap) - baseline.samples * baseline.var
    return torch.stack([now.samples - baseline.samples, now.samples * gap, squares])


def _with_sums(baseline: Moments, sums: Tensor) -> Moments:
    added, total, squares = sums
    samples = baseline.samples + added
    weight = samples.clamp(min=1e-300)
    gap = total / weight
    var = baseline.var + (squares - added * baseline.var) / weight - gap * gap
    return Moments(baseline.mean + gap, var.clamp(min=0), samples)
