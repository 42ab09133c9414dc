"""Feeds that read rows from tables: a history, or paths that were simulated on the host."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sekai._tensors.random import Noise
from sekai._tensors.trees import per_env, tree_map
from sekai.finance._data._gaps import halted_rows
from sekai.finance._data._market_data import MarketData
from sekai.finance._prices._feeds import Feed, state_columns
from sekai.finance._prices.models._base import MarketModel, checked_simulation
from sekai.utils._host import HostPart

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class HistoryFeed(Feed):
    """One set of tables for all envs. The state is each env's current row, [N].

    `extra` holds further tables by name, and the table "features" is [T, A, F]. If `extra` splits the returns
    at the open, into "gap" and "rest", `return_range` covers those too.
    """

    varying = ("n_rows", "_tables")

    def __init__(
        self,
        data: MarketData,
        lookback: int,
        exogenous: Iterable[str] = (),
        features: Iterable[str] = (),
        extra: Mapping[str, np.ndarray] | None = None,
        flags: bool = False,
    ) -> None:
        self.n_assets, self.lookback, self.n_rows = data.n_assets, lookback, len(data)
        tables = _tables(data.prices, [data.exogenous_series(name) for name in exogenous], flags)
        if "series" in tables:
            self.series_columns = tables["series"].shape[-1]
        if fields := [data.field(name) for name in features]:
            tables["features"] = _observable(np.stack(fields, -1), flags)
            self.feature_columns = tables["features"].shape[-1]
        self.has_gaps = not data.mask.all()
        self._tables = {name: torch.from_numpy(table) for name, table in {**tables, **(extra or {})}.items()}
        ranges = [self.range_of(name) for name in ("simple", "gap", "rest") if name in self._tables]
        self.return_range = (min(low for low, _ in ranges), max(high for _, high in ranges))

    def range_of(self, table: str) -> tuple[float, float]:
        """The lowest and the highest value in a table."""
        values = self._tables[table].numpy()
        return float(values.min()), float(values.max())

    def start(self, noise: Noise, opening: Tensor) -> Tensor:
        return opening

    def step(self, state: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        row = _next_row(state, self.n_rows)
        return row, self.current(row, "simple")

    def row(self, state: Tensor, elapsed: Tensor) -> Tensor:
        return state

    def current(self, state: Tensor, table: str) -> Tensor:
        return self._tables[table][state]

    def recent(self, state: Tensor, table: str, assets: Tensor | None = None) -> Tensor:
        windows, first = self._tables[table].unfold(0, self.lookback, 1), state + (1 - self.lookback)
        return (windows[first] if assets is None else windows[first[:, None], assets]).movedim(-1, 1)


class WholePath(NamedTuple):
    """Each env's whole path."""

    cursor: Tensor  # [N]
    tables: dict[str, Tensor]  # each [N, T, ...]


class HostModelFeed(Feed):
    """A model that has only `simulate`. Each restart runs it on the host, for one whole path an env."""

    varying = ("n_rows",)
    return_range = (-1.0, math.inf)

    def __init__(
        self,
        model: MarketModel,
        lookback: int,
        steps: int,
        exogenous: tuple[str, ...],
        gaps: bool,
        flags: bool,
    ) -> None:
        self.n_assets, self.lookback, self.n_rows = model.n_assets, lookback, lookback + steps + 1
        self.host, self.exogenous, self.has_gaps = HostPart(model), exogenous, gaps
        self.flags, self.series_columns = flags, state_columns(model, exogenous, flags)
        self._latent_names = tuple(model.state_spec())

    def simulate(self, generators: Iterable[np.random.Generator]) -> dict[str, Tensor]:
        """What `start` takes: tables [M, T, ...], with a path from each generator."""
        paths = [self._path(rng) for rng in generators]
        return tree_map(lambda *tables: torch.from_numpy(np.stack(tables)), *paths)

    def start(self, noise: Noise, opening: dict[str, Tensor]) -> WholePath:
        cursor = noise.normals.new_full(noise.normals.shape[:1], self.lookback, dtype=torch.int64)
        return WholePath(cursor, opening)

    def step(self, state: WholePath, noise: Noise) -> tuple[WholePath, Tensor]:
        after = WholePath(_next_row(state.cursor, self.n_rows), state.tables)
        return after, self.current(after, "simple")

    def latent(self, state: WholePath) -> dict[str, Tensor]:
        return {name: self.current(state, f"state {name}") for name in self._latent_names}

    def _path(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        path = checked_simulation(self.host.part, rng, self.n_rows - 1)
        if not self.has_gaps and np.isnan(path.prices).any():
            raise ValueError(f"{self.host.name} left an asset unlisted; only Market-v0 takes such a model")
        tables = _tables(path.prices, [path.state[name] for name in self.exogenous], self.flags)
        return tables | {f"state {name}": path.state[name] for name in self._latent_names}

    def current(self, state: WholePath, table: str) -> Tensor:
        return _picked(state.tables[table], 1, state.cursor[:, None])[:, 0]

    def recent(self, state: WholePath, table: str, assets: Tensor | None = None) -> Tensor:
        lags = torch.arange(1 - self.lookback, 1, device=state.cursor.device)
        rows = _picked(state.tables[table], 1, state.cursor[:, None] + lags)
        return rows if assets is None else _picked(rows, 2, assets[:, None])


def _next_row(row: Tensor, n_rows: int) -> Tensor:
    """Envs that wait for a reset are computed too, and must stay inside the table."""
    return (row + 1).clamp(max=n_rows - 1)


def _picked(values: Tensor, axis: int, places: Tensor) -> Tensor:
    """Each env's own `places` [N, ..., k] along `axis` of `values`, which is their last axis too."""
    shape = (*values.shape[:axis], places.shape[-1], *values.shape[axis + 1 :])
    return values.gather(axis, per_env(places, values).expand(shape))


def _tables(prices: np.ndarray, series: list[np.ndarray], flags: bool) -> dict[str, np.ndarray]:
    simple = np.zeros(prices.shape)
    simple[1:] = prices[1:] / prices[:-1] - 1
    tables = {
        "prices": np.array(prices, order="C"),
        "listed": np.ascontiguousarray(~np.isnan(prices)),
        "simple": np.nan_to_num(simple, copy=False),
        "log": np.ascontiguousarray(np.diff(np.log(prices), axis=0, prepend=np.nan)),
    }
    if series:
        tables["series"] = _observable(np.hstack([one.reshape(len(prices), -1) for one in series]), flags)
    return tables


def _observable(values: np.ndarray, flags: bool) -> np.ndarray:
    """What is missing counts as 0, and nothing overflows a float32 observation.

    With `flags`, the last axis goes on with a 1 for each value that is defined and a 0 for each that is not.
    """
    values = values.astype(np.float64, order="C")
    shown = np.nan_to_num(values).clip(-_LARGEST_FLOAT32, _LARGEST_FLOAT32)
    return np.concatenate([shown, ~np.isnan(values)], -1) if flags else shown


def with_halts_bridged(data: MarketData) -> MarketData:
    """`data` as a holder is marked: during a halt, all prices of a bar are the last close before it."""
    halted = halted_rows(data.mask)
    last_close = pd.DataFrame(data.prices).ffill().to_numpy()
    bridged = {
        name: np.where(halted, last_close, data.field(name))
        for name in (data._price_field, "open", "high", "low")
        if name in data.fields
    }
    return data._replace(fields=data._fields | bridged)


def halt_tables(data: MarketData, bridged: MarketData) -> dict[str, np.ndarray]:
    """[T, A] tables for a feed: "halted", and returns in which the row after a halt has the whole jump."""
    halted, log_returns = halted_rows(data.mask), bridged.log_returns()
    simple = np.zeros(halted.shape)
    simple[1:] = np.nan_to_num(bridged.prices[1:] / bridged.prices[:-1] - 1)
    tables = {"halted": halted, "simple": simple, "log": np.where(halted, np.nan, log_returns)}
    return {name: np.ascontiguousarray(table) for name, table in tables.items()}
