"""Running means and variances: the arithmetic in torch, and the object that users hold."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.trees import per_env, tree_map
from sekai.utils import _checks as check


class Moments(NamedTuple):
    """Float64, each of one element's shape. Every entry has its own count, as it skips its own NaNs."""

    mean: Tensor
    var: Any  # None for a single sample
    samples: Tensor


def moments_of(values: Tensor, counted: Tensor) -> Moments:
    """Of the finite `values` [*leading, *shape] where `counted` [*leading] is set."""
    values, axes = values.detach(), tuple(range(counted.ndim))
    if counted.numel() == 1:  # one env has nothing to add up
        value = values.reshape(values.shape[len(axes) :])
        valid = (value.abs() < math.inf) & counted.reshape(())
        return Moments(torch.where(~valid, 0.0, value).double(), None, valid.double())
    valid = per_env(counted, values) & (values.abs() < math.inf)
    samples = valid.sum(axes, dtype=torch.int32).double()
    mean = torch.where(valid, values, 0.0).double().sum(axes) / samples.clamp(min=1)
    var = (torch.where(valid, values - mean.to(values.dtype), 0.0)).double().square().sum(axes)
    return Moments(mean, var / samples.clamp(min=1), samples)


def merged(old: Moments, new: Moments) -> Moments:
    """The moments of both samples together. An empty `new` changes no bit."""
    samples = old.samples + new.samples
    share, gap = new.samples / (samples + 1e-300), new.mean - old.mean
    shift = share * gap
    var = (1 - share) * (old.var + shift * gap)
    return Moments(old.mean + shift, var if new.var is None else var + share * new.var, samples)


def deviation(moments: Moments, epsilon: float, like: Tensor) -> Tensor:
    """sqrt(var + epsilon), in the dtype of `like`."""
    return (moments.var + epsilon).sqrt().to(like.dtype)


def standardized(moments: Moments, values: Tensor, epsilon: float) -> Tensor:
    """`values` [..., *shape] in deviations from the mean."""
    return (values - moments.mean.to(values.dtype)) / deviation(moments, epsilon, values)


class RunningMeanStd:
    """The mean and variance of every entry of the arrays of `shape` seen so far. NaN and inf are skipped.

    It starts at mean 0 and variance 1, with the weight of `epsilon` samples.
    """

    _columns: dict[str, list[str]] = {}  # the names of what it describes, if a normaliser made it

    def __init__(self, shape: Any = (), epsilon: float = 1e-4) -> None:
        self.shape = tuple(check.count("shape", size, at_least=0) for size in np.atleast_1d(shape).tolist())
        check.elements("shape", *self.shape, at_most=check.MAX_ELEMENT_SIZE)
        zero = torch.zeros(self.shape, dtype=torch.float64, device="cpu")
        self._moments = Moments(zero, zero + 1, zero + check.real("epsilon", epsilon, at_least=0))

    @property
    def mean(self) -> Any:
        return self._shown(self._moments.mean)

    @mean.setter
    def mean(self, mean: Any) -> None:
        self._moments = self._moments._replace(mean=self._entries("mean", mean))

    @property
    def var(self) -> Any:
        return self._shown(self._moments.var)

    @var.setter
    def var(self, var: Any) -> None:
        self._moments = self._moments._replace(var=self._entries("var", var, at_least=0))

    @property
    def std(self) -> Any:
        return self._shown(self._moments.var.sqrt())

    @property
    def count(self) -> float:
        """How many samples the best-covered entry has."""
        return round(self._moments.samples.max().item(), 12)

    @count.setter
    def count(self, count: float) -> None:
        self._moments = self._moments._replace(samples=self._entries("count", count, at_least=0))

    def update(self, batch: Any) -> None:
        """Take in `batch` (n, *shape), or one array of `shape`."""
        values = self._tensor(batch)
        values = values[None] if values.shape == self.shape else values
        if values.shape[1:] != self.shape:
            raise ValueError(f"batch must have shape (n, *{self.shape}), got {tuple(values.shape)}")
        everyone = values.new_ones(len(values), dtype=torch.bool)
        self._moments = merged(self._moments, moments_of(values, everyone))

    def update_from_moments(self, batch_mean: Any, batch_var: Any, batch_count: Any) -> None:
        """Take in a sample of which only these are known; the variance has `ddof=0`."""
        self._moments = merged(self._moments, self._checked("batch_", batch_mean, batch_var, batch_count))

    def normalize(self, x: Any, epsilon: float = 1e-8) -> Any:
        """`(x - mean) / sqrt(var + epsilon)`."""
        values, epsilon = self._tensor(x), check.real("epsilon", epsilon, at_least=0)
        if values.shape[max(values.ndim - len(self.shape), 0) :] != self.shape:
            raise ValueError(f"x must have shape (..., *{self.shape}), got {tuple(values.shape)}")
        result = standardized(self._moments, values, epsilon)
        return (
            result.to(x.device, torch.result_type(x, 1.0)) if isinstance(x, Tensor) else result.cpu().numpy()
        )

    def state_dict(self) -> dict[str, Any]:
        """The "mean", "var", "count" and each entry's "counts", as plain numbers that any format holds."""
        mean, var, counts = (part.tolist() for part in self._moments)
        return {"mean": mean, "var": var, "count": self.count, "counts": counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned, in any kind of env."""
        self._moments = self._read(state)

    def __repr__(self) -> str:
        return f"RunningMeanStd(shape={self.shape}, count={self.count:.10g})"

    def _read(self, state: Any) -> Moments:
        if not isinstance(state, Mapping) or not {"mean", "var", "count"} <= set(state):
            raise ValueError(f"saved statistics must hold mean, var and count, got {state!r:.80}")
        if np.shape(state["mean"]) != self.shape:
            raise ValueError(f"the saved statistics have shape {np.shape(state['mean'])}, not {self.shape}")
        return self._checked("the saved ", state["mean"], state["var"], state.get("counts", state["count"]))

    def _checked(self, prefix: str, mean: Any, var: Any, count: Any) -> Moments:
        return Moments(
            self._entries(f"{prefix}mean", mean),
            self._entries(f"{prefix}var", var, at_least=0),
            self._entries(f"{prefix}count", count, at_least=0),
        )

    def _entries(self, name: str, values: object, at_least: float | None = None) -> Tensor:
        values = values.cpu() if isinstance(values, Tensor) else values
        array = check.reals(name, values, at_least=at_least, max_ndim=32)
        if array.shape not in ((), self.shape):
            raise ValueError(f"{name} must have shape {self.shape}, got {array.shape}")
        return self._tensor(np.broadcast_to(array, self.shape)).clone(memory_format=torch.contiguous_format)

    def _tensor(self, values: object) -> Tensor:
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, np.float64))
        return tensor.to(self._moments.mean.device, torch.float64)

    def _shown(self, values: Tensor) -> Any:
        return values.cpu().numpy()

    def _on(self, device: torch.device) -> Moments:
        """The moments, which from now on live on `device`."""
        if self._moments.mean.device != device:
            self._moments = tree_map(lambda part: part.to(device), self._moments)
        return self._moments


class TensorMeanStd(RunningMeanStd):
    """Shows its statistics as tensors on their device."""

    def _shown(self, values: Tensor) -> Tensor:
        return values if values.is_cpu else values.clone()  # a CUDA graph updates them in place
