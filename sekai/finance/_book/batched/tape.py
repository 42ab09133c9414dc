"""The random events of the background flow. Event number `i` of a tape is a hash of its key and `i`."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.portable import constant
from sekai._tensors.random import BITS, integer_pairs
from sekai.finance._book.exact._flow import ZeroIntelligenceFlow


class RandomEvents(NamedTuple):
    """Entries of each book's tape; each [..., N]."""

    wait: Tensor  # float64, exponential with mean 1
    kind: Tensor  # float64 in [0, 1)
    side: Tensor
    offset: Tensor
    size: Tensor
    pick: Tensor  # float64 in [0, 1)


def events(key: Tensor, numbers: Tensor, offsets: Tensor, sizes: Tensor) -> RandomEvents:
    """The events `numbers` [..., N] on the tapes `key` [N], with the two tables of `thresholds`."""
    (wait, kind), (side, offset), (size, pick) = (integer_pairs(key, 3 * numbers + k) for k in range(3))
    unit = 2.0**-BITS
    return RandomEvents(
        wait=-torch.log((wait.double() + 0.5) * unit),
        kind=kind.double() * unit,
        side=2 * (side & 1).long() - 1,
        offset=torch.bucketize(offset, offsets, right=True),
        size=torch.bucketize(size, sizes, right=True),
        pick=pick.double() * unit,
    )


def thresholds(flow: ZeroIntelligenceFlow) -> tuple[Tensor, Tensor]:
    """For a limit order's offset and for an order's size: the outcome is the number of entries <= a draw."""
    ticks, extra = np.arange(1, flow.max_offset + 1), flow.mean_size - 1
    lots = np.arange(int(extra + 8 * math.sqrt(extra)) + 16 if extra else 1)
    log_factorials = np.cumsum(np.log(lots.clip(min=1)))
    return _table(-flow.offset_decay * ticks), _table(lots * math.log(extra or 1) - log_factorials)


def _table(log_weights: np.ndarray) -> Tensor:
    """int32, for outcomes from 1 up."""
    weights = np.exp(log_weights - log_weights.max())
    edges = np.rint(np.cumsum(weights / weights.sum())[:-1] * 2**BITS)
    return constant(np.append(0, edges[edges < 2**BITS]).astype(np.int32))
