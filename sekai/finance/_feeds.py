"""Where an episode's prices come from: a history, or a model that steps along with the env."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sekai.finance._data import MarketData
from sekai.finance._models._base import TensorModel
from sekai.utils._kernels import along_envs, expm1
from sekai.utils._portable import Portable, constant
from sekai.utils._random import Draws, Noise
from sekai.utils._trees import join

# A simulated price may move a millionfold in one step and no further, which keeps float32 finite
# and leaves an unlevered long position something.
_LARGEST_MOVE = math.log(1e6)


class Feed(Portable):
    """Prices of A assets for N envs. Nothing it returns depends on a row after the current one."""

    n_assets: int
    lookback: int
    return_range: tuple[float, float]  # bounds on one step's simple return
    start_draws = Draws()
    step_draws = Draws()

    def start(self, noise: Noise, opening: Any) -> Any:
        """The state at the first decision, a whole lookback into the prices."""
        raise NotImplementedError

    def step(self, state: Any, noise: Noise) -> tuple[Any, Tensor]:
        """The state one row on, and the simple returns [N, A] into that row."""
        raise NotImplementedError

    def window(self, state: Any) -> Tensor:
        """[N, lookback, A] log returns, oldest first."""
        raise NotImplementedError

    def prices(self, state: Any) -> Tensor:
        """[N, A] at the current row."""
        raise NotImplementedError

    def row(self, state: Any, elapsed: Tensor) -> Tensor:
        """[N] the row of a history, or the step of a simulation."""
        return elapsed


class HistoryFeed(Feed):
    """One table for all envs. The state is each env's current row, [N]."""

    def __init__(self, data: MarketData, lookback: int) -> None:
        self.n_assets, self.lookback = data.n_assets, lookback
        simple = np.zeros(data.prices.shape)
        simple[1:] = data.prices[1:] / data.prices[:-1] - 1
        self.return_range = (float(simple.min()), float(simple.max()))
        self._prices, self._simple = constant(data.prices), constant(simple)
        self._log = constant(data.log_returns())
        self._lags = constant(np.arange(1 - lookback, 1))

    def start(self, noise: Noise, opening: Tensor) -> Tensor:
        return opening

    def step(self, state: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        # Rows that wait for a reset are computed too, and must stay inside the table.
        row = (state + 1).clamp(max=len(self._prices) - 1)
        return row, self._simple[row]

    def window(self, state: Tensor) -> Tensor:
        return self._log[state[:, None] + self._lags]

    def prices(self, state: Tensor) -> Tensor:
        return self._prices[state]

    def row(self, state: Tensor, elapsed: Tensor) -> Tensor:
        return state


class Path(NamedTuple):
    """What an env keeps of its simulated prices."""

    window: Tensor  # [N, lookback, A] log returns
    climb: Tensor  # [N, A] log of the price over s0


class ModelFeed(Feed):
    """A model that steps on the device. Only the lookback is kept, however long the episode."""

    def __init__(self, model: TensorModel, lookback: int) -> None:
        self.model, self.n_assets, self.lookback = model, model.n_assets, lookback
        self.step_draws = model.step_draws
        self.start_draws = Draws(*(lookback * count for count in model.step_draws))
        largest = min(model.largest_move, _LARGEST_MOVE)
        self.return_range = (math.expm1(-largest), math.expm1(largest))

    def start(self, noise: Noise, opening: None) -> Path:
        uniforms, normals = self.step_draws
        by_step = Noise(
            noise.uniforms.unflatten(1, (self.lookback, uniforms)),
            noise.normals.unflatten(1, (self.lookback, normals)),
        )
        window = self._moves(by_step)
        return Path(window, window.sum(1))

    def step(self, state: Path, noise: Noise) -> tuple[Path, Tensor]:
        moves = self._moves(noise)
        return Path(join([state.window[:, 1:], moves[:, None]]), state.climb + moves), expm1(moves)

    def window(self, state: Path) -> Tensor:
        return state.window

    def prices(self, state: Path) -> Tensor:
        return self.model.initial_prices * state.climb.exp()

    def _moves(self, noise: Noise) -> Tensor:
        moves = along_envs(self.model.step(None, noise.normals, noise)[1])
        return (
            moves.clamp(-_LARGEST_MOVE, _LARGEST_MOVE) if self.model.largest_move > _LARGEST_MOVE else moves
        )
