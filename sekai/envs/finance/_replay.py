"""BookReplay-v0 and ExecutionReplay-v0."""

from typing import Any

import numpy as np

from sekai.dynamics._replay.book_replay import BookReplay
from sekai.dynamics._replay.execution_replay import ExecutionReplay
from sekai.envs.finance._fronts import MarketFront, SingleFront, TensorFront, VecFront


class _InRecording(MarketFront):
    def recorded_time(self) -> Any:
        """The present time in the recording, as a NumPy datetime64, or an array of one for each env."""
        market, state = self._current()
        times = market._tables.decisions.time[state.row.cpu().numpy()].view("M8[ns]")
        return times[0] if isinstance(self, SingleFront) else np.array(times)


class _Making(_InRecording):
    _market = BookReplay


class _Executing(_InRecording):
    _market = ExecutionReplay


class BookReplayEnv(_Making, SingleFront):
    """BookReplay-v0, one env."""


class BookReplayVecEnv(_Making, VecFront):
    """BookReplay-v0, a NumPy batch."""


class BookReplayTensorEnv(_Making, TensorFront):
    """BookReplay-v0, a batch of tensors."""


class ExecutionReplayEnv(_Executing, SingleFront):
    """ExecutionReplay-v0, one env."""


class ExecutionReplayVecEnv(_Executing, VecFront):
    """ExecutionReplay-v0, a NumPy batch."""


class ExecutionReplayTensorEnv(_Executing, TensorFront):
    """ExecutionReplay-v0, a batch of tensors."""
