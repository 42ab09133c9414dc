"""What a step is worth to the agent."""

import math
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple, SupportsFloat

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sekai._tensors.conversion import as_floats, in_kind
from sekai._tensors.portable import DeclaresPurity, Portable
from sekai._tensors.trees import Tree, tree_map, where_envs
from sekai.finance._account._ledger import GROWTH_FLOOR
from sekai.finance._part import Part
from sekai.utils import _checks as check

_LARGEST_SHARPE_STEP = 100.0


class StepOutcome(NamedTuple):
    """What one step did to an account: numbers, or one for each env. Equity starts at 1."""

    log_return: Any
    simple_return: Any
    equity: Any  # after the step
    turnover: Any
    cost: Any  # a fraction of equity
    pnl: Any = None  # the change in equity
    weights: Any = None  # [..., A] that were traded to
    asset_returns: Any = None  # [..., A] simple, from close to close; 0 for an asset that was not listed
    benchmark_return: Any = None  # simple; only an `ActiveReturn` is given it

    @classmethod
    def from_growth(
        cls, growth: Any, *, equity: Any, turnover: Any, cost: Any, previous_equity: Any = None
    ) -> "StepOutcome":
        """From `growth`, the factor by which equity changed. A wipe-out counts as a factor of 1e-12."""
        floored = as_floats("growth", growth).clamp(min=GROWTH_FLOOR)
        pnl = None if previous_equity is None else equity - previous_equity
        return cls(in_kind(floored.log(), growth), in_kind(floored - 1, growth), equity, turnover, cost, pnl)


class RewardFunction(Part):
    """A subclass implements `__call__` in NumPy, and `reset` if it keeps memory.

    Rewards add, subtract and scale by numbers.
    """

    __array_ufunc__ = None  # so that a NumPy number on the left defers to `__rmul__`

    def __call__(self, outcome: StepOutcome) -> Any:
        """The reward, shaped like the fields of `outcome`."""
        raise NotImplementedError

    def reset(self, mask: ArrayLike | None = None) -> None:
        """Forget the episodes of the envs in `mask` (n,), or of all."""

    def __add__(self, other: object) -> "RewardFunction":
        return (
            CompositeReward([(1, self), (1, other)]) if isinstance(other, RewardFunction) else NotImplemented
        )

    def __radd__(self, other: object) -> "RewardFunction":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # for `sum`

    def __sub__(self, other: object) -> "RewardFunction":
        return self + -other if isinstance(other, RewardFunction) else NotImplemented

    def __mul__(self, weight: Any) -> "RewardFunction":
        return CompositeReward([(weight, self)]) if isinstance(weight, numbers.Real) else NotImplemented

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "RewardFunction":
        return self * (1 / divisor) if isinstance(divisor, numbers.Real) else NotImplemented

    def __neg__(self) -> "RewardFunction":
        return self * -1


class CompositeReward(RewardFunction):
    """A weighted sum; `terms` holds (weight, reward) pairs."""

    def __init__(self, terms: Iterable[tuple[SupportsFloat, RewardFunction]]) -> None:
        # One object that appears twice is still called once a step, as it may keep memory.
        merged: dict[int, tuple[float, RewardFunction]] = {}
        for outer, reward in terms:
            for weight, term in reward_terms(checked_reward(reward)):
                before = merged.get(id(term), (0.0,))[0]
                merged[id(term)] = (before + check.real("a reward's weight", outer) * weight, term)
        if not merged:
            raise ValueError("terms must hold at least one (weight, reward) pair")
        self.terms = tuple(merged.values())

    def __call__(self, outcome: StepOutcome) -> Any:
        return sum(weight * term(outcome) for weight, term in self.terms)

    def reset(self, mask: ArrayLike | None = None) -> None:
        for _, term in self.terms:
            term.reset(*(() if mask is None else (mask,)))


class TensorReward(RewardFunction, DeclaresPurity, Portable):
    """A reward that stays on the device and in the kernel. A subclass implements `step`, purely, in torch.

    In an env, its memory is part of the env's state. Called directly, it keeps that memory itself.
    A subclass that reads no outside state says `pure = True`, which lets its env take every fast path.
    """

    _memory: Tree = None

    def start(self, zeros: Tensor) -> Tree:
        """The memory of new episodes, as tensors [N, ...]; `zeros` is [N]."""
        return None

    def step(self, memory: Tree, outcome: StepOutcome) -> tuple[Tree, Tensor]:
        """The next memory and the reward [N], from an outcome of tensors [N]."""
        raise NotImplementedError

    def __call__(self, outcome: StepOutcome) -> Any:
        if outcome.pnl is None:
            growth = (1 + as_floats("simple_return", outcome.simple_return)).clamp(min=GROWTH_FLOOR)
            outcome = outcome._replace(pnl=as_floats("equity", outcome.equity) * (1 - 1 / growth))
        given = {name: as_floats(name, x) for name, x in outcome._asdict().items() if x is not None}
        by_asset = {name: given.pop(name) for name in ("weights", "asset_returns") if name in given}
        fields = torch.broadcast_tensors(*given.values())
        flat = {name: field.reshape(-1) for name, field in zip(given, fields, strict=True)}
        flat |= {
            name: x.expand(*fields[0].shape, -1).reshape(-1, x.shape[-1]) for name, x in by_asset.items()
        }
        batch = StepOutcome(**{name: field.to(fields[0]) for name, field in flat.items()})
        moved = self.to(batch.equity.device, batch.equity.dtype)
        self._zeros = torch.zeros_like(batch.equity)
        memory, reward = moved.step(moved.start(self._zeros) if self._memory is None else self._memory, batch)
        self._memory = tree_map(torch.clone, memory)
        return in_kind(reward.reshape(fields[0].shape), outcome.log_return)

    def reset(self, mask: ArrayLike | None = None) -> None:
        if mask is None or self._memory is None:
            self._memory = None
        else:
            envs = torch.as_tensor(mask, dtype=torch.bool, device=self._zeros.device).reshape(-1)
            self._memory = where_envs(envs, self.start(self._zeros), self._memory)


class LogReturn(TensorReward):
    """The log growth of equity, so that an episode's rewards add up to the log of its final equity."""

    pure = True

    def step(self, memory: None, outcome: StepOutcome) -> tuple[None, Tensor]:
        return None, outcome.log_return


class SimpleReturn(TensorReward):
    """The relative change in equity."""

    pure = True

    def step(self, memory: None, outcome: StepOutcome) -> tuple[None, Tensor]:
        return None, outcome.simple_return


class ProfitAndLoss(TensorReward):
    """The change in equity."""

    pure = True

    def step(self, memory: None, outcome: StepOutcome) -> tuple[None, Tensor]:
        return None, outcome.pnl


class ActiveReturn(TensorReward):
    """The log return, less that of a benchmark.

    `benchmark` names an asset, or an exogenous series of simple returns. By default it is equal weights in
    the assets that could be traded at the decision, free of costs.
    """

    pure = True

    def __init__(self, benchmark: str | None = None) -> None:
        if not isinstance(benchmark, str | None):
            raise ValueError(f"benchmark must be the name of an asset or a series, got {benchmark!r:.80}")
        self.benchmark = benchmark

    def step(self, memory: None, outcome: StepOutcome) -> tuple[None, Tensor]:
        simple = outcome.benchmark_return
        if simple is None:
            if self.benchmark is not None or outcome.asset_returns is None:
                raise ValueError("outside an env, ActiveReturn needs the outcome's benchmark_return")
            simple = outcome.asset_returns.mean(-1)
        is_lost = simple <= -1
        log = torch.where(is_lost, math.log(GROWTH_FLOOR), torch.where(is_lost, 0.0, simple).log1p())
        return None, outcome.log_return - log


class MeanVariance(TensorReward):
    """The log return, less `risk_aversion / 2` times its square."""

    pure = True
    varying = ("risk_aversion",)

    def __init__(self, risk_aversion: float = 1.0) -> None:
        self.risk_aversion = check.real("risk_aversion", risk_aversion, at_least=0)

    def step(self, memory: None, outcome: StepOutcome) -> tuple[None, Tensor]:
        return None, outcome.log_return - self.risk_aversion / 2 * outcome.log_return * outcome.log_return


class TurnoverPenalty(TensorReward):
    """The turnover, to be subtracted."""

    pure = True

    def step(self, memory: None, outcome: StepOutcome) -> tuple[None, Tensor]:
        return None, outcome.turnover


class Drawdown(NamedTuple):
    """Each [N]."""

    peak: Tensor
    depth: Tensor  # a fraction of the peak


class DrawdownPenalty(TensorReward):
    """How much deeper the drawdown got, as a fraction of peak equity, to be subtracted."""

    pure = True

    def start(self, zeros: Tensor) -> Drawdown:
        return Drawdown(zeros + 1, zeros)

    def step(self, memory: Drawdown, outcome: StepOutcome) -> tuple[Drawdown, Tensor]:
        peak = torch.maximum(memory.peak, outcome.equity)
        depth = 1 - outcome.equity / peak
        return Drawdown(peak, depth), (depth - memory.depth).clamp(min=0)


class ReturnAverages(NamedTuple):
    """Moving averages of the simple return and of its square; each [N]."""

    first: Tensor
    second: Tensor


class WarmingAverages(NamedTuple):
    """The memory of a `DifferentialSharpe` with a warm-up."""

    averages: ReturnAverages
    steps: Tensor  # [N] int64, in this episode


class DifferentialSharpe(TensorReward):
    """The step's effect on a Sharpe ratio of moving averages with weight `eta` (Moody and Saffell, 1998).

    It is 0 while the variance is. The formula is a derivative, and fails for a return far larger than the
    earlier ones. Where it gives more than ±100, a return above the moving mean pays 100, and any other -100.
    Even below that limit it rewards more variance after a loss, which a policy with tiny positions can
    exploit. The first `warmup` steps of an episode pay 0 and only feed the averages.
    """

    pure = True
    varying = ("eta",)

    def __init__(self, eta: float = 0.01, *, warmup: int = 0) -> None:
        self.eta = check.real("eta", eta, above=0, at_most=1)
        self.warmup = check.count("warmup", warmup, at_least=0, at_most=check.MAX_STEPS)

    def start(self, zeros: Tensor) -> ReturnAverages | WarmingAverages:
        averages = ReturnAverages(zeros, zeros)
        # Without a warm-up there is no counter, which is the state that stored snapshots hold.
        return WarmingAverages(averages, zeros.long()) if self.warmup else averages

    def step(
        self, memory: ReturnAverages | WarmingAverages, outcome: StepOutcome
    ) -> tuple[ReturnAverages | WarmingAverages, Tensor]:
        if not isinstance(memory, WarmingAverages):
            return self._averaged(memory, outcome)
        averages, reward = self._averaged(memory.averages, outcome)
        reward = torch.where(memory.steps >= self.warmup, reward, 0.0)
        return WarmingAverages(averages, memory.steps + 1), reward

    def _averaged(self, memory: ReturnAverages, outcome: StepOutcome) -> tuple[ReturnAverages, Tensor]:
        first, second = memory
        to_first = outcome.simple_return - first
        to_second = outcome.simple_return * outcome.simple_return - second
        variance = second - first * first
        known = variance > 1e-16 + 16 * torch.finfo(second.dtype).eps * second  # more than rounding leaves
        variance = torch.where(known, variance, 1.0)
        change = (second * to_first - first * to_second / 2) / variance / variance.sqrt()
        # Beyond the limit, the formula's sign follows the mean before the step, and not this return.
        change = torch.where(
            change.abs() > _LARGEST_SHARPE_STEP, _LARGEST_SHARPE_STEP * to_first.sign(), change
        )
        reward = torch.where(known, change, 0.0)
        return ReturnAverages(first + self.eta * to_first, second + self.eta * to_second), reward


def reward_terms(reward: RewardFunction) -> tuple[tuple[float, RewardFunction], ...]:
    """The (weight, reward) pairs that `reward` adds up."""
    return reward.terms if type(reward) is CompositeReward else ((1.0, reward),)


def checked_reward(reward: object) -> RewardFunction:
    """`reward`, once it is known to be one."""
    if not isinstance(reward, RewardFunction):
        raise ValueError(f"reward must be a RewardFunction such as LogReturn(), got {reward!r:.80}")
    return reward
