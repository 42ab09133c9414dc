"""Merging the statistics of normalisers across the ranks of torch.distributed."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from sekai._engine.layer import Layer
from sekai._layers.statistics import StatisticsStore
from sekai.utils._moments import Moments


def sync(layers: Sequence[Layer], group: Any) -> None:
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
