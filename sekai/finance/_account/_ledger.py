"""The one ledger of every market that holds weights: trade, charge, earn."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._tensors.portable import is_number

GROWTH_FLOOR = 1e-12


class Account(NamedTuple):
    """What N envs own."""

    weights: Tensor  # [N, A] fractions of equity; the rest is cash
    equity: Tensor  # [N] float64, 1 at the start; a minute's interest is below the resolution of float32

    def shown_equity(self) -> Tensor:
        """[N] in the dtype of the weights, as near as that can hold it. Only a ruined account shows 0."""
        dtype = self.weights.dtype
        if dtype == self.equity.dtype:
            return self.equity
        limits = torch.finfo(dtype)
        return torch.where(self.equity > 0, self.equity.to(dtype).clamp(limits.tiny, limits.max), 0.0)


class Growth(NamedTuple):
    """What one period did to equity; each [N]."""

    log: Tensor
    simple: Tensor
    ruined: Tensor


class Rates(NamedTuple):
    """Interest for one step: each a number, or a tensor [N] where the envs differ."""

    cash: Any  # earned on cash
    margin: Any  # paid on borrowed cash
    borrow: Any  # paid on short positions; [N, A] where each asset has its own

    def financing(self, weights: Tensor) -> Tensor | None:
        """[N] what holding `weights` [N, A] earns, as a fraction of equity; None if every rate is zero."""
        if all(is_number(rate, 0) for rate in self):
            return None
        cash = 1 - weights.sum(-1)
        interest = torch.where(cash >= 0, cash * self.cash, cash * self.margin)
        if isinstance(self.borrow, Tensor) and self.borrow.ndim == 2:
            return interest + (self.borrow * weights.clamp(max=0)).sum(-1)
        return interest + self.borrow * weights.clamp(max=0).sum(-1)

    def largest_drag(self, long: float, short: float) -> float:
        """The most that financing can take, holding at most `long` or `short` times equity."""
        return max(-self.cash, 0) * (1 + short) + max(self.margin, 0) * max(long - 1, 0) + self.borrow * short


def settle(
    equity: Tensor,
    target: Tensor,
    returns: Tensor,
    cost: Tensor,
    financing: Tensor | None = None,
    can_lose_all: bool = True,
) -> tuple[Account, Growth]:
    """Pay `cost` [N], then hold `target` [N, A] over simple `returns` [N, A] and earn `financing` [N].

    Cost and financing are fractions of equity.
    """
    earned = (target * returns).sum(-1)
    if financing is not None:
        earned = earned + financing
    left = torch.minimum(1 - cost, 1 + earned)
    # Weights add up only to within rounding, and so a total loss can leave a trace.
    trace = (4 + math.sqrt(target.shape[-1])) * torch.finfo(left.dtype).eps if can_lose_all else 0.0
    ruined = left <= trace
    # Ruined envs compute on zeros, so that neither values nor gradients turn to NaN.
    earned, cost = torch.where(ruined, 0.0, earned), torch.where(ruined, 0.0, cost)
    gross = 1 + earned
    growth = Growth(
        log=torch.where(ruined, math.log(GROWTH_FLOOR), torch.log1p(earned) + torch.log1p(-cost)),
        simple=torch.where(ruined, GROWTH_FLOOR - 1, earned - cost * gross),
        ruined=ruined,
    )
    drifted = torch.where(left[:, None] <= trace, 0.0, target * (1 + returns) / gross[:, None])
    grown = equity * (1 - cost.to(equity.dtype)) * (1 + earned.to(equity.dtype))
    return Account(drifted, torch.where(ruined, 0.0, grown)), growth


def pay(account: Account, cost: Tensor) -> tuple[Account, Growth]:
    """Take `cost` [N], a fraction of equity, from all positions alike. A cost of 1 wipes the account out."""
    ruined = cost >= 1
    cost = torch.where(ruined, 0.0, cost)
    equity = torch.where(ruined, 0.0, account.equity * (1 - cost.to(account.equity.dtype)))
    log = torch.where(ruined, math.log(GROWTH_FLOOR), torch.log1p(-cost))
    growth = Growth(log, torch.where(ruined, GROWTH_FLOOR - 1, -cost), ruined)
    return Account(torch.where(ruined[:, None], 0.0, account.weights), equity), growth


def compounded(first: Growth, second: Growth) -> Growth:
    """The growth over two periods in a row."""
    ruined = first.ruined | second.ruined
    simple = first.simple + second.simple * (1 + first.simple)
    return Growth(
        log=torch.where(ruined, math.log(GROWTH_FLOOR), first.log + second.log),
        simple=torch.where(ruined, GROWTH_FLOOR - 1, simple),
        ruined=ruined,
    )


def weights_from_scores(scores: Tensor) -> Tensor:
    """Asset weights [..., A] in proportion to `scores` [..., A + 1], cash last; zeros mean all cash."""
    scores = scores.clamp(min=0)
    largest = scores.amax(-1, keepdim=True).detach()
    # Scaling by the largest keeps the sum from overflowing, and makes it at least 1 unless all are zero.
    scores = scores / torch.where(largest > 0, largest, 1.0)
    return scores[..., :-1] / scores.sum(-1, keepdim=True).clamp(min=0.5)


def weights_from_exposures(exposures: Tensor, max_leverage: float = 1.0, max_position: float = 1.0) -> Tensor:
    """Signed weights [..., A], each within `max_position`, and together within a gross `max_leverage`."""
    exposures = exposures.clamp(-max_position, max_position)
    return exposures / (exposures.abs().sum(-1, keepdim=True) / max_leverage).clamp(min=1)


def shrinking(size: Tensor, limit: Tensor | float) -> Tensor:
    """The factor, at most 1, that brings `size` within `limit`, which may be 0."""
    is_over = size > limit
    return torch.where(is_over, limit / torch.where(is_over, size, 1.0), 1.0)


def is_unchanged(target: Tensor, held: Tensor) -> Tensor:
    """Bool, for each weight. One that comes back as an action has been rounded a few times in float32."""
    return (target - held).abs() <= 4 * torch.finfo(torch.float32).eps * held.abs().clamp(min=1)
