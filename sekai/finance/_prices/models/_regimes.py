"""A hidden Markov chain that picks which model moves the prices."""

import math
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sekai._tensors.random import Draws, Noise
from sekai._tensors.trees import Tree
from sekai.finance._data._market_data import MarketData
from sekai.finance._prices.models._base import MarketModel, TensorModel, checked_model, outcome, thresholds
from sekai.finance._prices.models._composite import Composite, noise_for
from sekai.finance._prices.models._gbm import GBM
from sekai.utils import _checks as check


class RegimeSwitching(Composite):
    """Each step takes its returns from one of `regimes`, starting at the first one's prices.

    `transition[i][j]` is the probability that regime j follows regime i, in one step. `initial` is a regime
    or a distribution over them, by default the stationary one. The state "regime" at a row names the model
    that moves the prices from that row to the next.
    """

    pure = True
    _integer_uniforms = True
    _unused_in_graphs = ("initial",)

    def __init__(
        self, regimes: Iterable[MarketModel], transition: ArrayLike, *, initial: ArrayLike | None = None
    ) -> None:
        self.regimes: tuple[Any, ...] = _checked_regimes(regimes)
        self.n_assets, self.dt = int(self.regimes[0].n_assets), float(self.regimes[0].dt)
        self._assets = _shared_names(self.regimes)
        count = len(self.regimes)
        self.transition = _probabilities("transition", transition, (count, count))
        self.initial: int | np.ndarray | None
        if initial is None:
            self.initial, first = None, _stationary(self.transition)
        elif np.ndim(initial) == 0:
            self.initial = check.count("initial", initial, at_least=0, at_most=count - 1)
            first = np.eye(count)[self.initial]
        else:
            self.initial = first = _probabilities("initial", initial, (count,))
        self._first_cdf, self._next_cdfs = _cdf(first), tuple(map(_cdf, self.transition))
        self._assemble_if_steppable()

    @classmethod
    def fit(cls, data: MarketData | ArrayLike, n_regimes: int = 2, *, dt: float | None = None) -> Self:
        """The most likely chain of `n_regimes` GBMs, the calmest first, starting at the data's last prices.

        `data` and `dt` are as in `GBM.fit`.
        """
        from sekai.finance._prices.models.fitting._regimes import regime_arguments  # slow to import

        regimes, transition = regime_arguments(data, n_regimes, dt)
        return cls([GBM(**arguments) for arguments in regimes], transition)

    def _parts(self) -> tuple[MarketModel, ...]:
        return self.regimes

    def _assemble(self, *parts: TensorModel) -> None:
        vars(self)["regimes"] = _without_listings(parts)
        self.largest_move = max(part.largest_move for part in parts)
        self.start_draws = _shared_draws([part.start_draws for part in parts])
        self.step_draws = _shared_draws([part.step_draws for part in parts])

    def state_spec(self) -> dict[str, tuple[int, ...]]:
        return {"regime": ()}

    def start(self, noise: Noise) -> Tree:
        """The memory is the regime, a float [N, 1], and every regime's own memory."""
        inner = tuple(
            model.start(noise_for(noise, model, model.start_draws, skip=1)) for model in self.regimes
        )
        return outcome(noise.uniforms[:, :1], self._first_cdf, noise.normals.dtype), inner

    def step(self, memory: Tree, log_prices: Tensor, noise: Noise) -> tuple[Tree, Tensor]:
        regime, inner = memory
        stepped = [
            model.step(own, log_prices, noise_for(noise, model, model.step_draws, skip=1))
            for model, own in zip(self.regimes, inner, strict=True)
        ]
        moves, cdf = stepped[0][1], self._next_cdfs[0]
        for index in range(1, len(stepped)):
            current = regime == index
            moves = torch.where(current, stepped[index][1], moves)
            cdf = torch.where(current, self._next_cdfs[index], cdf)
        return (outcome(noise.uniforms[:, :1], cdf, regime.dtype), tuple(own for own, _ in stepped)), moves

    def latent(self, memory: Tree) -> dict[str, Tensor]:
        return {"regime": memory[0][:, 0].to(torch.int64)}


def _checked_regimes(regimes: Iterable[MarketModel]) -> tuple[MarketModel, ...]:
    models = tuple(regimes) if isinstance(regimes, Iterable) else ()
    if not models:
        raise ValueError(f"regimes must be a non-empty sequence of market models, got {regimes!r:.80}")
    for index, model in enumerate(models):
        checked_model(f"regimes[{index}]", model)
        if model.n_assets != models[0].n_assets:
            raise ValueError(f"regimes must agree on n_assets, got {models[0].n_assets} and {model.n_assets}")
        if not math.isclose(model.dt, models[0].dt):
            raise ValueError(f"regimes must agree on dt, got {models[0].dt} and {model.dt}")
    return _without_listings(models)


def _shared_names(regimes: tuple[MarketModel, ...]) -> list[str]:
    named = [list(model._assets) for model in regimes if model._assets]
    if other := next((names for names in named if names != named[0]), None):
        raise ValueError(f"regimes must have the same assets in one order: {named[0]!r:.80}, {other!r:.80}")
    return named[0] if named else []


def _without_listings(regimes: tuple[MarketModel, ...]) -> tuple[MarketModel, ...]:
    for index, model in enumerate(regimes):
        if getattr(model, "lists_assets", False):
            raise ValueError(
                f"regimes[{index}] lists and delists assets; put a ListingProcess around the RegimeSwitching"
            )
    return regimes


def _shared_draws(draws: list[Draws]) -> Draws:
    """One uniform for the chain, then enough for any regime: only one of them counts at a time."""
    return Draws(1 + max(each.uniforms for each in draws), max(each.normals for each in draws))


def _probabilities(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    array = check.reals(name, values, at_least=0, max_ndim=2)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape} for {shape[0]} regimes, got {array.shape}")
    if not np.allclose(array.sum(-1), 1, rtol=0, atol=1e-6):
        what = f"each row of {name}" if array.ndim == 2 else name
        raise ValueError(f"{what} must sum to 1, got {array.sum(-1).tolist()}")
    return array


def _cdf(probabilities: np.ndarray) -> Tensor:
    totals = probabilities.cumsum()
    return thresholds(totals[:-1] / totals[-1])


def _stationary(transition: np.ndarray) -> np.ndarray:
    """The long-run shares from a uniform start, which exist for periodic and reducible chains too."""
    # Standing still half of the time breaks any cycle and leaves the shares alone.
    power = (transition + np.eye(len(transition))) / 2
    for _ in range(64):
        power = power @ power
        power /= power.sum(1, keepdims=True)
    return power.mean(0)
