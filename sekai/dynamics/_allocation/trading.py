"""One asset, held at a position chosen from a grid."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from sekai._parameters.fields import parameter
from sekai._tensors.portable import constant
from sekai.dynamics._allocation.base import Allocation, Holdings, Rebalance
from sekai.dynamics._allocation.setup import side_spaces, side_windows
from sekai.finance._prices.models._gbm import GBM
from sekai.spaces import Box, Discrete
from sekai.utils import _checks as check


@dataclass(frozen=True, eq=False)
class Trading(Allocation):
    """Each step picks a target position, a fraction of equity, by its index in `positions`.

    The observation is flat: a lookback of returns, one of each column of the features and of the exogenous
    series, with stops the position's return since its entry, and last the position.
    """

    prices: Any = None
    _: KW_ONLY
    positions: Sequence[float] = (-1.0, 0.0, 1.0)
    mu: float = parameter(0.05, check.real)
    sigma: float = parameter(0.2, check.real, at_least=0)
    s0: float = parameter(100.0, check.real, above=0)

    _grid: ClassVar[Tensor]  # [len(positions), 1]
    _bounds: ClassVar[tuple[float, float]]  # of the drifted position
    read_only = (*Allocation.read_only, "positions")
    _default_model_takes = ("mu", "sigma", "s0")
    _passed_on = (*Allocation._passed_on, *_default_model_takes)
    pure = True
    varying = (*Allocation.varying, "_bounds")

    def __post_init__(self) -> None:
        grid = check.reals("positions", self.positions, at_least=-1e6, at_most=1e6)
        if grid.ndim != 1:
            raise ValueError(f"positions must be a list of target positions, got {self.positions!r}")
        self.assign(positions=tuple(grid.tolist()))
        self.assign_parameters(one_asset=True)
        self.assign_parts(n_assets=1)
        self.assign_exposure(long=max(*self.positions, 0.0), short=-min(*self.positions, 0.0))

        low, high = 0.0 if grid.min() >= 0 else -math.inf, 1.0 if grid.max() <= 1 else math.inf
        side_data = sum(math.prod(space.shape) for space in side_spaces(self.feed).values())
        unbounded = np.full(self.lookback + side_data + self._has_stops, np.inf)
        self.assign(
            observation_space=Box(np.append(-unbounded, low), np.append(unbounded, high)),
            action_space=Discrete(len(grid)),
            idle_action=int(np.abs(grid).argmin()),
            _grid=constant(grid[:, None]),
            _bounds=(low, high),
        )

    def default_model(self) -> GBM:
        return GBM(self.mu, self.sigma, s0=self.s0, dt=self.dt)

    def targets(self, action: Tensor) -> Tensor:
        return self._grid[action]

    def observe(self, state: Holdings) -> Tensor:
        returns = self.feed.window(state.feed)[:, :, 0]
        # [N, lookback, ...] becomes [N, columns x lookback], in which each column's rows are together.
        side_data = [
            window.movedim(1, -1).flatten(1).to(returns.dtype)
            for window in side_windows(self.feed, state.feed).values()
        ]
        stops = [self.entry_returns(state)] if self._has_stops else []
        position = state.account.weights.clamp(*self._bounds)
        return torch.cat([returns, *side_data, *(part.to(returns.dtype) for part in (*stops, position))], 1)

    def own_info(self, state: Holdings, details: Rebalance) -> dict[str, Any]:
        return {
            "position": state.account.weights[:, 0],
            "price": self.feed.prices(state.feed)[:, 0],
            "asset_return": details.returns[:, 0],
            **({} if details.stopped is None else {"stopped": details.stopped[:, 0]}),
        }
