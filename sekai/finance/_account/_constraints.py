"""Rules that change the weights that a policy asks for, before they are traded to."""

import copy
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sekai._parameters.building import TakesVaried, takes_varied
from sekai._parameters.values import lowest
from sekai._tensors.portable import DeclaresPurity, Portable, as_column, constant
from sekai._tensors.trees import Tree
from sekai.finance._account._ledger import is_unchanged, shrinking
from sekai.finance._labels import in_order, labels_of, unlabelled
from sekai.finance._part import Part
from sekai.utils import _checks as check

Inputs = dict[str, Tensor]


class TensorConstraint(Part, DeclaresPurity, TakesVaried, Portable):
    """A rule for the weights of a portfolio. A subclass implements `step`, purely, in torch.

    Tensor attributes follow the env to its device and dtype. A subclass that reads no outside state says
    `pure = True`, and then joins its env's kernel.
    """

    _reads_equity = True

    def start(self, zeros: Tensor) -> Tree:
        """The memory of new episodes, as tensors [N, ...]; `zeros` is [N, A]."""
        return None

    def step(self, memory: Tree, target: Tensor, held: Tensor, inputs: Inputs) -> tuple[Tree, Tensor]:
        """The next memory, and the weights [N, A] to trade to from `held`, in place of `target`.

        `inputs` holds the "prices" [N, A] of the fill, 1 where there is none, and "equity" [N] in currency.
        """
        raise NotImplementedError

    def _for_assets(self, assets: Sequence[str]) -> Self:
        """This rule for a market of those assets, or a ValueError if its values do not fit them."""
        return self


class _WithAValueForEachAsset(TensorConstraint):
    """Its one argument is a positive number, or one for each asset, by position or by name."""

    _argument: ClassVar[str]
    _labelled: Any = None  # the values as a Series or dict, if they were given as one
    _values: Tensor  # [1] or [A]; [N, 1] or [N, A] where the envs differ
    _unused_in_graphs: ClassVar[tuple[str, ...]] = ("_labelled",)

    def _take(self, values: object) -> None:
        array = check.reals(self._argument, unlabelled(values), above=0)
        vars(self)[self._argument] = array if array.ndim else float(array)
        self._values = constant(np.atleast_1d(array))
        self._labelled = copy.copy(values) if labels_of(values) else self._labelled

    def _for_assets(self, assets: Sequence[str]) -> Self:
        matched = copy.copy(self)
        if self._labelled is not None:
            matched._take(np.asarray(in_order(self._argument, self._labelled, assets)))
        check.per_asset(self._argument, lowest(getattr(matched, self._argument)), len(assets))
        return matched


class MaxWeight(_WithAValueForEachAsset):
    """Clips each weight to `±cap`: one number, or one for each asset."""

    pure, _argument, _reads_equity = True, "cap", False

    @takes_varied
    def __init__(self, cap: ArrayLike | Mapping[str, float]) -> None:
        self._take(cap)

    def _derive_constants(self, cap: Tensor) -> dict[str, Tensor]:
        return {"_values": cap}

    def step(self, memory: None, target: Tensor, held: Tensor, inputs: Inputs) -> tuple[None, Tensor]:
        return None, target.clamp(-self._values, self._values)


class MinTrade(_WithAValueForEachAsset):
    """Skips each trade that is smaller than `size`, a fraction of equity; one number, or one an asset."""

    pure, _argument, _reads_equity = True, "size", False

    @takes_varied
    def __init__(self, size: ArrayLike | Mapping[str, float]) -> None:
        self._take(size)

    def _derive_constants(self, size: Tensor) -> dict[str, Tensor]:
        return {"_values": size}

    def step(self, memory: None, target: Tensor, held: Tensor, inputs: Inputs) -> tuple[None, Tensor]:
        # A trade of just that size is made, though rounding may leave it a trace short.
        rounding = 4 * torch.finfo(target.dtype).eps
        return None, torch.where((target - held).abs() < self._values - rounding, held, target)


class WholeShares(_WithAValueForEachAsset):
    """Rounds each position that is traded towards zero, to whole lots of `lot` shares.

    `lot` is one number, or one for each asset.
    """

    pure, _argument = True, "lot"

    def __init__(self, lot: ArrayLike | Mapping[str, float] = 1) -> None:
        self._take(lot)

    def step(self, memory: None, target: Tensor, held: Tensor, inputs: Inputs) -> tuple[None, Tensor]:
        weight_of_a_lot = self._values * inputs["prices"] / inputs["equity"][:, None]
        lots = target / weight_of_a_lot
        # An action in float32 that asks for a whole number of lots may come a trace short of it.
        lots = (lots + (lots * 4 * torch.finfo(torch.float32).eps).clamp(-0.01, 0.01)).trunc()
        # Costs shrink all positions a little, so rounding one that stays would sell a lot on every step.
        return None, torch.where(is_unchanged(target, held), held, lots * weight_of_a_lot)


class MaxTurnover(TensorConstraint):
    """Scales all trades by one factor, so that their sizes add up to at most `limit` times equity."""

    pure, _reads_equity = True, False
    varying = ("limit",)

    @takes_varied
    def __init__(self, limit: float) -> None:
        self.limit = check.real("limit", limit, above=0)

    def step(self, memory: None, target: Tensor, held: Tensor, inputs: Inputs) -> tuple[None, Tensor]:
        trades = target - held
        return None, held + trades * shrinking(trades.abs().sum(-1, keepdim=True), as_column(self.limit))


class GroupCap(TensorConstraint):
    """Scales each group of assets down to a gross weight of `cap`.

    Args:
        groups: each asset's group, such as its sector: a dict or Series by asset, or a list in their order.
        cap: one number, or a dict or Series by group.
    """

    pure, _reads_equity = True, False
    _unused_in_graphs = ("groups", "cap")
    _members: Tensor  # [A] the number of each asset's group
    _caps: Tensor  # [G]

    def __init__(
        self, groups: Mapping[str, Hashable] | Sequence[Hashable], cap: float | Mapping[Hashable, float]
    ) -> None:
        if isinstance(groups, str) or not isinstance(groups, Collection):
            raise ValueError(f"groups must give each asset's group, as a dict or a list, got {groups!r:.80}")
        by_asset = dict(zip(labels_of(groups), unlabelled(groups), strict=False))
        self.groups = by_asset or list(unlabelled(groups))
        if isinstance(cap, Mapping | pd.Series):
            self.cap: Any = {group: check.real("cap", one, above=0) for group, one in cap.items()}
        else:
            self.cap = check.real("cap", cap, above=0)

    def _for_assets(self, assets: Sequence[str]) -> Self:
        if isinstance(self.groups, dict):
            groups = [self.groups.get(asset) for asset in assets]
        elif len(groups := self.groups) != len(assets):
            raise ValueError(f"groups must have an entry for each of {len(assets)} assets, got {len(groups)}")
        members, names = pd.factorize(pd.Series(groups, dtype=object))
        if (members < 0).any():
            raise ValueError(f"the asset {assets[members.argmin()]!r} has no group in groups")
        caps = self.cap if isinstance(self.cap, dict) else dict.fromkeys(names, self.cap)
        if lacking := [name for name in names if name not in caps]:
            raise ValueError(f"cap has no value for the group {lacking[0]!r}")
        matched = copy.copy(self)
        matched._members, matched._caps = constant(members), constant([caps[name] for name in names])
        return matched

    def step(self, memory: None, target: Tensor, held: Tensor, inputs: Inputs) -> tuple[None, Tensor]:
        members = self._members.expand_as(target)
        gross = target.new_zeros(len(target), len(self._caps)).scatter_add(1, members, target.abs())
        return None, target * shrinking(gross, self._caps).gather(1, members)


def matched_constraints(constraints: Any, assets: Sequence[str]) -> tuple[TensorConstraint, ...]:
    """The argument `constraints`, checked, and with its values in the order of `assets`."""
    listed = constraints if isinstance(constraints, list | tuple) else [constraints]
    for one in listed:
        if not isinstance(one, TensorConstraint):
            raise ValueError(f"constraints must be a list of rules such as MaxWeight(0.1), got {one!r:.80}")
    return tuple(one._for_assets(assets) for one in listed)


def within_gross_limit(target: Tensor, held: Tensor, limit: Tensor | float) -> Tensor:
    """`target` [N, A], with what it adds to the positions `held` scaled down to fit a gross `limit`."""
    kept = target.clamp(held.clamp(max=0), held.clamp(min=0))
    room = (limit - kept.abs().sum(-1, keepdim=True)).clamp(min=0)
    added = target - kept
    return kept + added * shrinking(added.abs().sum(-1, keepdim=True), room)
