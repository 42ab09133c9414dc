"""What trading costs, as a fraction of equity."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sekai._parameters.building import TakesVaried, takes_varied
from sekai._parameters.values import Varied, lowest
from sekai._tensors.conversion import as_floats, in_kind
from sekai._tensors.portable import DeclaresPurity, Portable, as_column, constant
from sekai._tensors.trees import Tree
from sekai.finance._labels import in_order, labels_of, unlabelled
from sekai.finance._part import Part
from sekai.utils import _checks as check

INPUTS = ("equity", "volatility", "volume", "spread")


class CostModel(Part):
    """A subclass implements `__call__` in NumPy, and names the inputs that it takes in `requires`."""

    requires: frozenset[str] = frozenset()

    def __call__(
        self,
        trades: Any,
        *,
        equity: Any = None,
        volatility: Any = None,
        volume: Any = None,
        spread: Any = None,
    ) -> Any:
        """The cost (...) of `trades` (..., A), the signed changes in weight.

        Args:
            equity: (...) in currency.
            volatility: (..., A) the standard deviation of one step's log return.
            volume: (..., A) in currency.
            spread: (..., A) the full spread, as a fraction of the price.
        """
        raise NotImplementedError

    def _for_assets(self, assets: Sequence[str]) -> Self:
        """This cost, with whatever was given by name in the order of `assets`."""
        return self

    def __add__(self, other: object) -> "CostModel":
        return CompositeCost([self, other]) if isinstance(other, CostModel) else NotImplemented

    def __radd__(self, other: object) -> "CostModel":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # for `sum`


class CompositeCost(CostModel):
    """The sum of several costs."""

    def __init__(self, models: Iterable[CostModel]) -> None:
        given = list(models)
        if not given or not all(isinstance(model, CostModel) for model in given):
            raise ValueError(f"models must be one or more CostModels, got {given!r:.80}")
        self.models: tuple[CostModel, ...] = tuple(term for model in given for term in cost_terms(model))
        self.requires = frozenset().union(*(model.requires for model in self.models))

    def __call__(self, trades: Any, **inputs: Any) -> Any:
        return sum(
            model(trades, **{name: inputs.get(name) for name in model.requires}) for model in self.models
        )

    def _for_assets(self, assets: Sequence[str]) -> Self:
        models = tuple(model._for_assets(assets) for model in self.models)
        if all(new is old for new, old in zip(models, self.models, strict=True)):
            return self
        matched = copy.copy(self)
        vars(matched)["models"] = models
        return matched


class TensorCost(CostModel, DeclaresPurity, TakesVaried, Portable):
    """A cost that stays on the device and in the kernel. A subclass implements `step`, purely, in torch.

    Tensor attributes follow the env to its device and dtype. Called directly, it takes arrays or tensors
    and prices the trade as the first of an episode. A subclass that reads no outside state says
    `pure = True`, and an env with it then runs as fast as one with a built-in cost.
    """

    largest_rate = math.inf  # a bound on the cost of a unit of turnover, if there is one

    def start(self, zeros: Tensor) -> Tree:
        """The memory of new episodes, as tensors [N, ...]; `zeros` is [N, A]."""
        return None

    def step(self, memory: Tree, trades: Tensor, inputs: dict[str, Tensor]) -> tuple[Tree, Tensor]:
        """The next memory, and the cost [N] of `trades` [N, A]. `inputs` holds those in `requires`."""
        raise NotImplementedError

    def _check(self, n_assets: int, unknown: frozenset[str]) -> None:
        """Raise if it cannot price `n_assets` assets. The inputs in `unknown` are at times NaN for all."""

    def _widen_bounds(self, corners: list[Self]) -> None:
        self.largest_rate = max(corner.largest_rate for corner in corners)

    def __call__(self, trades: Any, **inputs: Any) -> Any:
        if self._varied_names:
            raise ValueError(f"{self!r} differs between envs, so only an env can price trades with it")
        assets = labels_of(trades)
        given, matched = as_floats("trades", unlabelled(trades)), self._for_assets(assets)
        shaped = torch.atleast_1d(given)
        batch, clean = shaped.reshape(-1, shaped.shape[-1]), {}
        for name in self.requires:
            values = getattr(self, f"fallback_{name}", None) if inputs.get(name) is None else inputs[name]
            if values is None:
                raise ValueError(f"{type(self).__name__} needs {name}")
            values = values if name == "equity" else in_order(name, values, assets)
            clean[name] = _direct_input(name, as_floats(name, values).to(shaped), shaped.shape)
        matched._check(batch.shape[1], frozenset(name for name in clean if clean[name].isnan().any()))
        moved = matched.to(batch.device, batch.dtype)
        cost = moved.step(moved.start(torch.zeros_like(batch)), batch, clean)[1]
        return in_kind(cost.reshape(shaped.shape[:-1]), trades)


class NoCost(TensorCost):
    """Trading is free."""

    pure = True
    largest_rate = 0.0

    def step(self, memory: None, trades: Tensor, inputs: dict[str, Tensor]) -> tuple[None, Tensor]:
        return None, torch.zeros_like(trades[:, 0])


class _AtRates(TensorCost):
    """A cost whose argument `_argument` is one rate, or one for each asset, by position or by name."""

    _argument: ClassVar[str]
    _unused_in_graphs = ("_labelled",)
    _rate: float | None
    _by_asset: Tensor | None
    _labelled: Any = None  # the rates as a Series or dict, if they were given as one

    def _take_rates(self, rates: Any) -> None:
        array = check.reals(self._argument, unlabelled(rates), at_least=0)
        vars(self)[self._argument] = array if array.ndim else float(array)
        self._rate, self._by_asset = (None, constant(array)) if array.ndim else (float(array), None)
        self._labelled = copy.copy(rates) if hasattr(rates, "keys") else None
        self.largest_rate = float(array.max())

    def _for_assets(self, assets: Sequence[str]) -> Self:
        if self._labelled is None or not assets:
            return self
        matched = copy.copy(self)
        matched._take_rates(in_order(self._argument, self._labelled, assets))
        matched._labelled = self._labelled  # the copy may be given to a market with another order
        return matched


class ProportionalCost(_AtRates):
    """`rate` for each unit of turnover: one number, or one for each asset. A Series or dict goes by name."""

    rate: float | np.ndarray | Varied
    _argument = "rate"
    pure = True
    varying = ("_rate",)

    @takes_varied
    def __init__(self, rate: ArrayLike) -> None:
        self._take_rates(rate)

    def _derive_constants(self, rate: Tensor) -> dict[str, Tensor]:
        return {"_by_asset": rate}

    def step(self, memory: None, trades: Tensor, inputs: dict[str, Tensor]) -> tuple[None, Tensor]:
        return None, _at_rate(self._rate, self._by_asset, trades)

    def _check(self, n_assets: int, unknown: frozenset[str]) -> None:
        check.per_asset("rate", lowest(self.rate), n_assets)


class SpreadCost(_AtRates):
    """Half the spread for each unit of turnover: `half_spread` if it is given, else from the data.

    `fallback_spread`, a full spread, stands in on a row where no asset has one.
    """

    half_spread: float | np.ndarray | Varied | None
    _argument = "half_spread"
    pure = True
    varying = ("_rate", "fallback_spread")

    @takes_varied
    def __init__(self, half_spread: ArrayLike | None = None, *, fallback_spread: float | None = None) -> None:
        self.fallback_spread = _optional("fallback_spread", fallback_spread)
        if half_spread is None:
            self.half_spread, self.requires = None, frozenset({"spread"})
        else:
            self._take_rates(half_spread)

    def _derive_constants(self, half_spread: Tensor | None) -> dict[str, Tensor]:
        return {} if half_spread is None else {"_by_asset": half_spread}

    def step(self, memory: None, trades: Tensor, inputs: dict[str, Tensor]) -> tuple[None, Tensor]:
        if self.half_spread is not None:
            return None, _at_rate(self._rate, self._by_asset, trades)
        return None, _at_rate(None, _or(inputs["spread"], self.fallback_spread) / 2, trades)

    def _check(self, n_assets: int, unknown: frozenset[str]) -> None:
        if self.half_spread is not None:
            check.per_asset("half_spread", lowest(self.half_spread), n_assets)
        elif "spread" in unknown and self.fallback_spread is None:
            raise ValueError("SpreadCost meets a row in which no asset has a spread; set fallback_spread")


class SquareRootImpact(TensorCost):
    """A rate of `coefficient * volatility * sqrt(traded / volume)`, at most 1, on what is traded.

    `fallback_volatility`, for one step, stands in on a row where no asset has one; without it, that is 0.
    """

    pure = True
    varying = ("coefficient", "fallback_volatility")
    requires = frozenset({"equity", "volatility", "volume"})
    largest_rate = 1.0

    @takes_varied
    def __init__(self, coefficient: float = 0.5, *, fallback_volatility: float | None = None) -> None:
        self.coefficient = check.real("coefficient", coefficient, at_least=0)
        self.fallback_volatility = _optional("fallback_volatility", fallback_volatility)

    def step(self, memory: None, trades: Tensor, inputs: dict[str, Tensor]) -> tuple[None, Tensor]:
        size = trades.abs()
        # The root's slope is infinite at 0, which would make the gradient of an untraded asset NaN.
        share = torch.where(size > 0, size, 1.0) * inputs["equity"][:, None] / inputs["volume"]
        share = share.clamp(max=torch.finfo(share.dtype).max)  # a volatility of 0 times infinity is NaN
        volatility = _or(inputs["volatility"], self.fallback_volatility)
        rate = as_column(self.coefficient) * volatility * share.sqrt()
        return None, (size * rate.clamp(max=1)).sum(-1)

    def _check(self, n_assets: int, unknown: frozenset[str]) -> None:
        if "volume" in unknown:
            raise ValueError("SquareRootImpact meets a row in which no asset has a positive volume")


class FixedCost(TensorCost):
    """`amount`, in currency, for each asset whose weight changes by more than `threshold`."""

    pure = True
    varying = ("amount", "threshold")
    requires = frozenset({"equity"})

    @takes_varied
    def __init__(self, amount: float, *, threshold: float = 1e-6) -> None:
        self.amount = check.real("amount", amount, at_least=0)
        self.threshold = check.real("threshold", threshold, at_least=0)

    def step(self, memory: None, trades: Tensor, inputs: dict[str, Tensor]) -> tuple[None, Tensor]:
        orders = torch.where(trades.abs() > as_column(self.threshold), torch.ones_like(trades), 0.0).sum(-1)
        return None, self.amount * orders / inputs["equity"]


def cost_terms(model: CostModel) -> tuple[CostModel, ...]:
    """The costs that `model` adds up."""
    return model.models if type(model) is CompositeCost else (model,)


def as_cost_model(cost: object, assets: Sequence[str] = ()) -> CostModel:
    """A cost model for `assets` from one, or from a proportional rate."""
    if isinstance(cost, bool):
        raise ValueError(f"transaction_cost must be a rate or a CostModel, got {cost}")
    if isinstance(cost, Varied):
        as_cost_model(lowest(cost))  # so that an error names the argument that was given
        return ProportionalCost(cost)
    if not isinstance(cost, CostModel):
        rates = in_order("transaction_cost", cost, assets)
        return ProportionalCost(check.reals("transaction_cost", rates, at_least=0))
    if isinstance(cost.requires, str) or not set(cost.requires) <= set(INPUTS):
        raise ValueError(f"{type(cost).__name__}.requires must be a set among {INPUTS}, got {cost.requires}")
    return cost._for_assets(assets)


def filled_with_median(values: Tensor) -> Tensor:
    """`values` [N, A] with each NaN replaced by the median over the assets, if any of them has a value."""
    missing = values.isnan()
    ordered = torch.where(missing, math.inf, values).sort(-1).values
    count = (~missing).sum(-1, keepdim=True)
    median = (ordered.gather(-1, (count - 1).clamp(min=0) // 2) + ordered.gather(-1, count // 2)) / 2
    return torch.where(missing & (count > 0), median, values)


def _direct_input(name: str, values: Tensor, shape: torch.Size) -> Tensor:
    """An input from a caller, as an env would pass it."""
    wanted = shape[:-1] if name == "equity" else shape
    try:
        values = values.expand(wanted)
    except RuntimeError:
        raise ValueError(f"{name} must have shape {tuple(wanted)}, got {tuple(values.shape)}") from None
    if name == "equity":
        if not (values > 0).all():
            raise ValueError("equity must be positive")
        return values.reshape(-1)
    if (values < 0).any():
        raise ValueError(f"{name} must not be negative")
    if name == "volume":
        values = torch.where(values > 0, values, math.nan)
    return filled_with_median(values.reshape(-1, shape[-1]))


def _at_rate(rate: Any, by_asset: Tensor | None, trades: Tensor) -> Tensor:
    return rate * trades.abs().sum(-1) if by_asset is None else (by_asset * trades.abs()).sum(-1)


def _optional(name: str, value: float | None) -> float | None:
    return None if value is None else check.real(name, value, at_least=0)


def _or(values: Tensor, fallback: float | None) -> Tensor:
    return torch.where(values.isnan(), 0.0 if fallback is None else as_column(fallback), values)
