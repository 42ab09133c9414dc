"""A vector env's infos, taken apart and laid out as other libraries want them.

A native env's infos are arrays, and stay so: only those that a wrapper has read are handled as dicts.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sekai._tensors.source import PythonSource
from sekai._tensors.trees import tree_map
from sekai.core import VecStepResult
from sekai.spaces.space_utils import concatenate, iterate
from sekai.vector._batches import entry_of, select_envs
from sekai.vector._infos import Info, LazyInfos, stack_infos

_RESTART_KEYS = ("final_observation", "final_info", "reset_info")


class InfoGroup(NamedTuple):
    """The infos of some sub-envs."""

    indices: np.ndarray
    infos: Info | list[Info]  # a dict of arrays with one entry each, or one dict each


def own_infos(infos: Sequence[Info], chosen: np.ndarray) -> list[InfoGroup]:
    """The infos of the sub-envs in `chosen` `(n,)`, less what a restart added to them."""
    built = _built(infos)
    envs = np.flatnonzero(chosen & built)
    dicts = [{key: x for key, x in infos[i].items() if key not in _RESTART_KEYS} for i in envs.tolist()]
    parts = [InfoGroup(envs, dicts)]
    if isinstance(infos, LazyInfos):
        envs = np.flatnonzero(chosen & ~built & (True if infos._blank is None else ~infos._blank))
        parts.append(InfoGroup(envs, tree_map(lambda column: column[envs], infos._columns)))
    return [part for part in parts if len(part.indices)]


def plain_columns(infos: Sequence[Info]) -> Info | None:
    """The arrays behind `infos`, unless an info was read or is blank, or an env restarted."""
    is_plain = isinstance(infos, LazyInfos) and not infos._read and infos._blank is infos._restart is None
    return infos._columns if is_plain else None  # type: ignore[attr-defined]


def with_full_masks(columns: Info, n: int) -> Info:
    """`as_masked_arrays` of `columns` that cover all `n` envs, without a copy."""
    laid_out, masks = {}, np.ones((len(columns), n), dtype=bool)
    for (key, column), mask in zip(columns.items(), masks, strict=True):
        laid_out[key] = with_full_masks(column, n) if isinstance(column, dict) else column
        laid_out[f"_{key}"] = mask
    return laid_out


def reset_infos(infos: Sequence[Info], done: np.ndarray) -> list[InfoGroup]:
    """The first infos of the episodes that began in the sub-envs in `done` `(n,)`."""
    built = _built(infos)
    envs = np.flatnonzero(done & built)
    parts = [InfoGroup(envs, [infos[i]["reset_info"] for i in envs.tolist()])]
    if isinstance(infos, LazyInfos) and infos._restart is not None:
        indices = infos._restart.indices
        unread = own_infos(infos._restart.reset_infos, ~built[indices])
        parts += [InfoGroup(indices[part.indices], part.infos) for part in unread]
    return parts


def final_observations(infos: Sequence[Info], done: np.ndarray) -> dict[int, Any]:
    """The last observation of each sub-env in `done` `(n,)`, by its index."""
    built = _built(infos)
    finals = {i: infos[i]["final_observation"] for i in np.flatnonzero(done & built).tolist()}
    if isinstance(infos, LazyInfos) and infos._restart is not None:
        batch = infos._restart.final_observations
        finals |= {i: entry_of(batch, i) for i in np.flatnonzero(done & ~built).tolist()}
    return finals


def before_restart(space: Any, result: VecStepResult) -> Any:
    """The step's batch of observations, with the final observation in each sub-env that finished."""
    observations, infos, done = result.observations, result.infos, result.dones
    if not done.any():
        return observations
    # Observation wrappers edit the infos that they read, and leave the batch underneath as it was.
    if isinstance(infos, LazyInfos) and infos._restart is not None and not _built(infos)[done].any():
        last = infos._restart.final_observations
        return last if done.all() else select_envs(done, last, observations)
    finals = final_observations(infos, done)
    if not space.is_np_flattenable:
        return concatenate(space, [finals.get(i, one) for i, one in enumerate(iterate(space, observations))])
    merged = tree_map(np.array, observations)
    tree_map(
        lambda batch, last: batch.__setitem__(list(finals), last), merged, concatenate(space, finals.values())
    )
    return merged


def as_masked_arrays(parts: Sequence[InfoGroup], n: int) -> Info:
    """Gymnasium's layout: `n` entries under each key, and under `_key` a mask of the envs that have it."""
    found: dict[str, list[tuple[np.ndarray, Any]]] = {}
    for envs, infos in parts:
        if isinstance(infos, dict):
            for key, column in infos.items():
                found.setdefault(key, []).append((envs, column))
            continue
        for key in dict.fromkeys(key for info in infos for key in info):
            having = [i for i, info in enumerate(infos) if key in info]
            found.setdefault(key, []).append((envs[having], _column([infos[i][key] for i in having])))
    laid_out: Info = {}
    for key, pieces in found.items():
        mask = np.zeros(n, dtype=bool)
        for envs, _ in pieces:
            mask[envs] = True
        if all(isinstance(column, dict | list) for _, column in pieces):
            laid_out[key] = as_masked_arrays([InfoGroup(*piece) for piece in pieces], n)
        else:
            laid_out[key] = _scattered(pieces, n)
        laid_out[f"_{key}"] = mask
    return laid_out


def as_dicts(parts: Sequence[InfoGroup]) -> dict[int, Info]:
    """One dict for each sub-env of `parts`, by its index."""
    dicts: dict[int, Info] = {}
    for envs, infos in parts:
        dicts.update(zip(envs.tolist(), entries_of(infos, len(envs)), strict=True))
    return dicts


def _built(infos: Sequence[Info]) -> np.ndarray:
    """Which infos exist as dicts, which their reader may have edited."""
    if not isinstance(infos, LazyInfos):
        return np.ones(len(infos), dtype=bool)
    built = np.zeros(len(infos), dtype=bool)
    built[list(infos._read)] = True
    return built


def _column(values: list[Any]) -> Any:
    """Dicts stay a list, since their keys may differ; anything else is stacked."""
    if all(isinstance(value, Mapping) for value in values):
        return values
    if any(isinstance(value, tuple | list) for value in values):
        return np.fromiter(values, dtype=object, count=len(values))
    return stack_infos({"": value} for value in values)[""]


def _scattered(pieces: list[tuple[np.ndarray, Any]], n: int) -> np.ndarray:
    """One array of `n` entries. Absent ones are zero or, where values differ in dtype or shape, None."""
    columns = [column for _, column in pieces]
    if all(isinstance(column, np.ndarray) for column in columns):
        kinds, shapes = {c.dtype.kind for c in columns}, {c.shape[1:] for c in columns}
        if len(shapes) == 1 and (kinds <= set("biufc") or kinds in ({"M"}, {"m"})):
            array = np.zeros((n, *shapes.pop()), np.result_type(*columns))
            for envs, column in pieces:
                array[envs] = column
            return array
    array = np.full(n, None, dtype=object)
    for envs, column in pieces:
        array[envs] = np.fromiter(entries_of(column, len(envs)), dtype=object, count=len(envs))
    return array


def entries_of(column: Any, n: int) -> Iterable[Any]:
    """The `n` entries of a column. Scalars become Python's own, except times, which would become integers.

    They are made as they are asked for, so that each goes into its dict while it is still in the cache.
    """
    if isinstance(column, dict):
        return _dicts_with(tuple(column))(entries_of(tuple(column.values()), n))
    if isinstance(column, tuple):
        return zip(*(entries_of(part, n) for part in column), strict=True) if column else [()] * n
    if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind not in "mM":
        return column.data if column.dtype in (np.float64, np.int64) else column.tolist()
    return column


@functools.lru_cache(256)
def _dicts_with(keys: tuple[str, ...]) -> Callable[[Iterable[tuple[Any, ...]]], list[Info]]:
    """What makes a dict of each tuple of values. Spelled out, it is twice as quick as `dict(zip())`."""
    source, names = PythonSource(), [f"x{place}" for place in range(len(keys))]
    one = source.tree(dict(zip(keys, names, strict=True)), str)
    return source.function("rows", f"[{one} for [{', '.join(names)}] in rows]")
