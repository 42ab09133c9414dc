"""An env's cost and reward as sums of pure terms, where a NumPy term goes through the host."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from sekai._tensors.portable import Portable, is_built_in, is_number
from sekai._tensors.trees import Tree, tree_map
from sekai.finance._account._costs import CostModel, TensorCost, cost_terms
from sekai.finance._account._rewards import (
    ActiveReturn,
    RewardFunction,
    StepOutcome,
    TensorReward,
    reward_terms,
)
from sekai.utils._host import HostPart


class _HostCost(TensorCost):
    def __init__(self, model: CostModel) -> None:
        self.host, self.requires = HostPart(model), frozenset(model.requires)

    def step(self, memory: None, trades: Tensor, inputs: dict[str, Tensor]) -> tuple[None, Tensor]:
        host = self.host
        cost = host.part(host.argument(trades), **{name: host.argument(inputs[name]) for name in inputs})
        return None, host.result(cost, trades[:, 0])


class _HostReward(TensorReward):
    def __init__(self, reward: RewardFunction) -> None:
        self.host = HostPart(reward, resets=True, remembers=type(reward).reset is not RewardFunction.reset)

    def step(self, memory: None, outcome: StepOutcome) -> tuple[None, Tensor]:
        reward = self.host.part(tree_map(self.host.argument, outcome))
        return None, self.host.result(reward, outcome.equity)


class Terms(Portable):
    """The terms of a sum. One that is not an `in_torch` with its `__call__` is wrapped in `adapter`.

    A user's term is checked: `step` also returns, for each message in `faults`, where it applies, bool [N].
    """

    def __init__(self, parts: tuple[Any, ...], in_torch: type, adapter: Any, fault: str) -> None:
        self.terms = tuple(
            part if type(part).__call__ is in_torch.__call__ else adapter(part) for part in parts
        )
        self.hosts = tuple(term.host for term in self.terms if isinstance(term, adapter))
        self.checked = tuple(not is_built_in(type(part)) for part in parts)
        self.faults = tuple(
            f"{type(part).__name__} returned {fault}"
            for part, checked in zip(parts, self.checked, strict=True)
            if checked
        )

    def start(self, zeros: Tensor) -> tuple[Tree, ...]:
        """Each term's memory."""
        return tuple(term.start(zeros) for term in self.terms)


class CostTerms(Terms):
    """What an env charges."""

    def __init__(self, model: CostModel) -> None:
        super().__init__(cost_terms(model), TensorCost, _HostCost, "a cost that is NaN or negative")
        self.requires = frozenset(model.requires)
        self.largest_rate = sum(term.largest_rate for term in self.terms)

    def check(self, n_assets: int, unknown: frozenset[str]) -> None:
        """Raise if a term cannot price this market."""
        for term in self.terms:
            term._check(n_assets, unknown)

    def step(
        self, memory: Tree, trades: Tensor, inputs: dict[str, Tensor]
    ) -> tuple[Tree, Tensor, list[Tensor]]:
        after, costs, faults = [], [], []
        for term, before, checked in zip(self.terms, memory, self.checked, strict=True):
            kept, cost = term.step(before, trades, {name: inputs[name] for name in sorted(term.requires)})
            if checked:
                faults.append(~(_one_each(term, cost, trades) >= 0))
                cost = torch.where(faults[-1], 0.0, cost)
            after.append(kept)
            costs.append(cost)
        return tuple(after), sum(costs[1:], costs[0]), faults


class RewardTerms(Terms):
    """What an env pays, from `reward`, its own copy of the function."""

    varying = ("weights",)

    def __init__(self, reward: RewardFunction) -> None:
        self.functions = [copy.deepcopy(reward)]  # in a list, which `to` leaves alone
        self.weights, parts = zip(*reward_terms(self.functions[0]), strict=True)
        super().__init__(parts, TensorReward, _HostReward, "a reward that is not finite")
        self.benchmarks = tuple(term.benchmark for term in self.terms if isinstance(term, ActiveReturn))

    def step(
        self, memory: Tree, outcome: StepOutcome, benchmarks: dict[str | None, Tensor]
    ) -> tuple[Tree, Tensor, list[Tensor]]:
        """`benchmarks` holds the simple return [N] of each of `self.benchmarks`."""
        after, rewards, faults = [], [], []
        for term, weight, before, checked in zip(self.terms, self.weights, memory, self.checked, strict=True):
            benchmark = benchmarks[term.benchmark] if isinstance(term, ActiveReturn) else None
            kept, reward = term.step(before, outcome._replace(benchmark_return=benchmark))
            if checked:
                faults.append(~(_one_each(term, reward, outcome.equity).abs() < math.inf))
            after.append(kept)
            rewards.append(reward if is_number(weight, 1) else weight * reward)
        return tuple(after), sum(rewards[1:], rewards[0]), faults


def _one_each(term: TensorCost | TensorReward, values: object, like: Tensor) -> Tensor:
    if not isinstance(values, Tensor) or values.shape != like.shape[:1]:
        raise ValueError(
            f"{type(term).__name__}.step must return its memory and a tensor of one value an env"
        )
    return values
