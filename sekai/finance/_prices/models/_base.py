"""Market models: what any of them offers, and the kind that steps in torch."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Self, TypeAlias, TypeGuard

import numpy as np
import torch
from torch import Tensor

from sekai._parameters.building import TakesVaried, constant_arguments
from sekai._parameters.fields import validate_fields
from sekai._parameters.values import varied_arguments
from sekai._parameters.variation import Variation
from sekai._tensors.portable import DeclaresPurity, Portable, constant
from sekai._tensors.random import BITS, Draws, Noise, as_integers, generator_noise
from sekai._tensors.scan import scan
from sekai._tensors.trees import Tree, tree_map
from sekai.finance._data._gaps import already_reported
from sekai.finance._data._market_data import MarketData
from sekai.finance._labels import aligned
from sekai.finance._part import Part
from sekai.finance._prices.models._dates import simulated_dates
from sekai.utils import _checks as check

MAX_ASSETS = 10_000
MAX_PATH = check.MAX_ELEMENT_SIZE  # steps times assets
_MAX_LOOPED_STEPS = 10**7  # of a model that takes them one by one
# A simulated price may move a millionfold in one step and no further, which keeps float32 finite
# and leaves an unlevered long position something.
LARGEST_MOVE = math.log(1e6)

PerAsset: TypeAlias = Any  # one number, or one for each asset by position or by name; kept as a float64 array


class Simulation(NamedTuple):
    """Simulated rows, with a leading axis of paths if several were asked for."""

    prices: np.ndarray  # (n_steps + 1, n_assets)
    mask: np.ndarray | None = None  # as prices; True where listed. None means always.
    state: Mapping[str, np.ndarray] = MappingProxyType({})  # each (n_steps + 1, ...)


class MarketModel(Part):
    """A source of price paths. A subclass sets `n_assets` and `dt`, and implements `simulate`."""

    n_assets: int
    dt: float  # years a step
    _assets: Sequence[str] = ()  # their names, if an argument had labels

    def simulate(self, rng: np.random.Generator, n_steps: int, *, n_paths: int | None = None) -> Simulation:
        """Simulate `n_steps` steps from the initial prices, on draws from `rng`."""
        raise NotImplementedError

    def state_spec(self) -> dict[str, tuple[int, ...]]:
        """The shape of one row of each entry of `Simulation.state`."""
        return {}

    def history(self, n_rows: int, seed: int | None = None) -> MarketData:
        """One simulated path of `n_rows` rows, dated `dt` years apart, with the state as named series."""
        checked_model(type(self).__name__, self)
        n_rows = check.count("n_rows", n_rows, at_least=2)
        check_path("n_rows", n_rows, self.n_assets)
        rng = np.random.default_rng(None if seed is None else check.seed(seed))
        dates = simulated_dates(n_rows, float(self.dt))
        path = checked_simulation(self, rng, n_rows - 1)
        series = {
            name: rows if rows.ndim == 1 else rows.reshape(n_rows, -1)
            for name, rows in path.state.items()
            if rows.dtype.kind in "biuf" and rows.size and not np.isinf(rows).any()
        }
        with already_reported():  # a model's gaps are delistings, however short, and never holidays
            return MarketData(path.prices, timestamps=dates, assets=self._assets or None, exogenous=series)


class Row(NamedTuple):
    """What a model shows of one moment of N paths. Stacked along axis 1, it is a run of rows."""

    moves: Tensor  # [N, A] log returns into the row, also of the assets that are not listed
    listed: Tensor | None  # [N, A] 1.0 or 0.0; None if every asset always is
    latent: dict[str, Tensor]  # as in `state_spec`, each [N, ...]


class TensorModel(MarketModel, DeclaresPurity, TakesVaried, Portable):
    """A model that steps in torch, on the device of its env.

    A subclass sets `n_assets`, `dt`, `step_draws` and `initial_prices`, a float64 tensor [A].
    `start`, `step`, `listed` and `latent` are pure. Its memory is a tree of tensors [N, ...] that keep their
    shapes and dtypes. Its constants are tensor attributes, which follow the env to its device.
    A subclass that reads no outside state says `pure = True`, which lets its env take every fast path.
    """

    start_draws = Draws()
    step_draws: Draws
    initial_prices: Tensor  # [A]
    largest_move = math.inf  # a bound on the size of one log return, if there is one
    # True promises that `step` ignores memory and price, and takes noise with any leading axes.
    memoryless = False
    lists_assets = False  # whether `listed` returns a tensor
    _integer_uniforms = False  # whether uniforms may come as integers, which choose alike in any dtype
    _same_for_all = {"dt": "it is the calendar, which all share"}

    def start(self, noise: Noise) -> Tree:
        """The memory at row 0. `noise.normals` is [N, k] even for k = 0, in the env's dtype."""
        return None

    def step(self, memory: Tree, log_prices: Tensor, noise: Noise) -> tuple[Tree, Tensor]:
        """From a row with `log_prices` [N, A]: the next row's memory, and the log returns [N, A] into it."""
        raise NotImplementedError

    def listed(self, memory: Tree) -> Tensor | None:
        """[N, A] 1.0 where an asset is listed and 0.0 where not."""
        return None

    def latent(self, memory: Tree) -> dict[str, Tensor]:
        """The current row of each entry of `state_spec`."""
        return {}

    def simulate(self, rng: np.random.Generator, n_steps: int, *, n_paths: int | None = None) -> Simulation:
        check.generator(rng)
        _check_initial_prices(self)
        n_steps, paths = simulation_size(self, n_steps, n_paths)
        if not self.memoryless:
            check.size("n_steps, for a model with memory,", n_steps, _MAX_LOOPED_STEPS)
        variation = Variation(self)
        variation.require_envs(paths, "paths")
        values = variation.from_generator(rng, torch.arange(paths, device="cpu"))
        model = variation.applied(self, variation.parameters(self, values))
        whole = model._simulated(rng, n_steps, paths)
        return tree_map(lambda array: array[0], whole) if n_paths is None else whole

    def _simulated(self, rng: np.random.Generator, n_steps: int, paths: int) -> Simulation:
        memory = self.start(generator_noise(rng, self.start_draws, paths))
        rows = tree_map(
            lambda leaf: leaf[:, None], self._row(memory, torch.zeros(paths, self.n_assets).double())
        )
        if n_steps:
            later = self._run(memory, generator_noise(rng, self.step_draws, paths, n_steps))[1]
            rows = tree_map(lambda *parts: torch.cat(parts, 1), rows, later)
        prices = (self.initial_prices[..., None, :] * rows.moves.cumsum(1).exp()).numpy()
        mask = None if rows.listed is None else rows.listed.numpy() > 0
        if mask is not None:
            prices[~mask] = np.nan
        return Simulation(prices, mask, tree_map(Tensor.numpy, rows.latent))

    def _take_fields(self, *by_asset: str, assets: Sequence[str] = ()) -> None:
        """Validate a dataclass's fields, with those named `by_asset` put in one order by their labels."""
        self._assets, *in_order = aligned(assets, **{name: getattr(self, name) for name in by_asset})
        vars(self).update(zip(by_asset, in_order, strict=True))
        validate_fields(self)

    def _assign_constants(self) -> None:
        """Set each result of `_derive_constants` as an attribute, a tensor [A]."""
        for name, values in self._derive_constants(**constant_arguments(self)).items():
            vars(self)[name] = constant(np.broadcast_to(values.numpy(), self.n_assets))

    def _widen_bounds(self, corners: list[Self]) -> None:
        self.largest_move = max(corner.largest_move for corner in corners)

    def _stays_on_device(self) -> bool:
        """False if only `simulate` gives this model's paths."""
        return type(self).simulate is TensorModel.simulate

    def _advance(self, memory: Tree, climb: Tensor, noise: Noise) -> tuple[Tree, Tensor]:
        """`step` with its moves kept finite. `climb` [N, A] is log(price / initial price)."""
        climb = climb.to(noise.normals.dtype)
        memory, moves = self.step(
            memory, climb if self.memoryless else self.initial_prices.log() + climb, noise
        )
        is_bounded = isinstance(self.largest_move, float) and self.largest_move <= LARGEST_MOVE
        return memory, moves if is_bounded else moves.clamp(-LARGEST_MOVE, LARGEST_MOVE)

    def _run(self, memory: Tree, noise: Noise, wanted: Sequence[str] | None = None) -> tuple[Tree, Row]:
        """From row 0, on noise [N, T, count]: the last memory and the rows [N, T, ...] after the first.

        The rows hold the `wanted` entries of the state, or all.
        """
        climb = noise.normals.new_zeros(noise.normals.shape[0], self.n_assets)
        if self.memoryless and self._varied_names:  # its constants [N, A] broadcast over a leading axis
            by_step = tree_map(lambda draws: draws.transpose(0, 1), noise)
            return None, Row(self._advance(None, climb, by_step)[1].transpose(0, 1), None, {})
        if self.memoryless:
            return None, Row(self._advance(None, climb, noise)[1], None, {})

        def advance(carry: Tree, draws: Noise) -> tuple[Tree, Row]:
            after, moves = self._advance(carry[0], carry[1], draws)
            row = self._row(after, moves)
            if wanted is not None:
                row = row._replace(latent={name: row.latent[name] for name in wanted})
            return (after, carry[1] + moves), row

        (memory, _), rows = scan(advance, (memory, climb), noise)
        return memory, rows

    def _row(self, memory: Tree, moves: Tensor) -> Row:
        return Row(moves, self.listed(memory), self.latent(memory))


def stays_on_device(model: MarketModel) -> TypeGuard[TensorModel]:
    """Whether an env can step `model` in torch; otherwise it calls `simulate` on the host."""
    return isinstance(model, TensorModel) and model._stays_on_device()


def refuse_varied_on_host(model: MarketModel) -> None:
    """Such a model draws inside `simulate`, where its env can neither show nor store the values."""
    if names := list(varied_arguments(model)):
        raise ValueError(
            f"{names[0]} cannot differ between envs, as {type(model).__name__} or a part of it runs on the "
            "host, through simulate; Randomized draws parameters for such a model"
        )


def takes_integers(model: MarketModel) -> bool:
    """Whether its own class declares `_integer_uniforms`. A subclass may read them in another way."""
    return vars(type(model)).get("_integer_uniforms", False)


def checked_model(name: str, model: object) -> MarketModel:
    """`model`, once it is known to be one, with a valid `n_assets` and `dt`."""
    if not isinstance(model, MarketModel):
        raise ValueError(f"{name} must be a MarketModel, got {model!r:.80}")
    check.count(f"the n_assets of {name}", getattr(model, "n_assets", None), at_most=MAX_ASSETS)
    check.real(f"the dt of {name}", getattr(model, "dt", None), above=0)
    if stays_on_device(model):
        _check_initial_prices(model)
    return model


def _check_initial_prices(model: MarketModel) -> None:
    prices = getattr(model, "initial_prices", None)
    if not isinstance(prices, Tensor) or prices.shape[-1:] not in ((), (1,), (model.n_assets,)):
        raise ValueError(
            f"{type(model).__name__} must set initial_prices to a tensor with one price for each of its "
            f"{model.n_assets} assets, got {prices!r:.80}"
        )


def simulation_size(model: MarketModel, n_steps: int, n_paths: int | None) -> tuple[int, int]:
    """The numbers of steps and of paths that a call of `simulate` asks for."""
    n_steps = check.count("n_steps", n_steps, at_least=0)
    paths = 1 if n_paths is None else check.count("n_paths", n_paths, at_most=check.MAX_ENVS)
    check_path("n_steps", n_steps, model.n_assets)
    check.elements("n_paths x n_steps x n_assets", paths, n_steps + 1, model.n_assets)
    return n_steps, paths


def check_path(name: str, n_steps: int, n_assets: int) -> None:
    """Refuse one path that is too large to simulate whole; `name` is what the user calls `n_steps`."""
    check.elements(f"{name} x assets", n_steps, n_assets, at_most=MAX_PATH)


def stacked(paths: list[Simulation]) -> Simulation:
    """Single paths, joined along a new leading axis."""
    return tree_map(lambda *arrays: np.stack(arrays), *paths)


def checked_simulation(model: MarketModel, rng: np.random.Generator, n_steps: int) -> Simulation:
    """One path of `model`, with a mask, NaN exactly where that is False, and the state it declares."""
    name, shape = f"{type(model).__name__}.simulate", (n_steps + 1, model.n_assets)
    path = model.simulate(rng, n_steps)
    if not isinstance(path, Simulation):
        raise ValueError(f"{name} must return a Simulation, got {type(path).__name__}")
    prices = np.asarray(path.prices, dtype=np.float64)
    for what, array in (("prices", prices), ("a mask", prices if path.mask is None else path.mask)):
        if np.shape(array) != shape:
            raise ValueError(f"{name} must return {what} of shape {shape}, got {np.shape(array)}")
    if path.mask is not None:
        prices = np.where(path.mask, prices, np.nan)
    if ((prices <= 0) | np.isinf(prices)).any():
        raise ValueError(
            f"{name} must return prices that are positive and finite, or NaN while not listed. If one drifts "
            f"out of the range of a float in {n_steps * model.dt:,.6g} years, ask for fewer rows"
        )
    state = {key: np.asarray((path.state or {}).get(key)) for key in model.state_spec()}
    for key, row in model.state_spec().items():
        if state[key].shape != (n_steps + 1, *row):
            raise ValueError(f"{name} must return the state {key!r} in shape {(n_steps + 1, *row)}")
    return Simulation(prices, ~np.isnan(prices), state)


def asset_count(n_assets: int | None, corr: Any, **parameters: np.ndarray | None) -> int:
    """The number of assets that `n_assets`, a correlation matrix and per-asset parameters agree on."""
    sizes = {name: len(value) for name, value in parameters.items() if value is not None and value.ndim}
    if np.ndim(corr) == 2:
        sizes["corr"] = len(corr)
    if n_assets is not None:
        sizes["n_assets"] = check.count("n_assets", n_assets)
    if len(set(sizes.values())) > 1:
        found = ", ".join(f"{name} gives {size}" for name, size in sizes.items())
        raise ValueError(f"the parameters disagree on the number of assets: {found}")
    return check.count("n_assets", next(iter(sizes.values()), 1), at_most=MAX_ASSETS)


def checked_prices(name: str, values: object) -> np.ndarray:
    """One price or several, whose logs are finite in float32."""
    return check.moderate(name, values, above=0, at_least=1 / check.MAX_SCALE)


def thresholds(cdf: np.ndarray) -> Tensor:
    """For each level of `cdf`, the largest integer draw that stays below it.

    In float32 a level near 1 is only known to 6e-8, which is the whole chance of a jump in a second.
    """
    return constant((np.ceil(cdf.clip(0, 1) * 2.0**BITS) - 1).astype(np.int32))


def outcome(uniforms: Tensor, levels: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., 1] floats from 0 to K, for `uniforms` [..., 1] and `thresholds` [..., K] without the last."""
    passed = (as_integers(uniforms) > levels).to(dtype)
    return passed if levels.shape[-1] == 1 else passed.sum(-1, keepdim=True)
