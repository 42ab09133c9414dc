"""A collector's policy, step and writes as one CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from sekai._engine.backends.accelerator import Accelerator
from sekai._engine.runner import Runner
from sekai._engine.state import EnvState, Frame
from sekai._tensors.internals import Unavailable
from sekai.compat._torchrl._batches import Step, gathered, outline_of
from sekai.compat._torchrl._env import EnvStep

# From the carrier to (the whole step, the next carrier)
CollectorStep = Callable[[TensorDictBase, EnvStep], tuple[Step, TensorDictBase]]


class CapturedSteps:
    """Collects batches like `batch` by replaying `collector_step`, on carriers with the keys of `carrier`.

    The carrier is the TensorDict that goes from one step to the policy of the next.
    """

    def __init__(
        self, runner: Runner, collector_step: CollectorStep, carrier: TensorDictBase, batch: TensorDictBase
    ) -> None:
        backend = runner.backend
        if not isinstance(backend, Accelerator):
            raise Unavailable("cudagraph_policy needs an env on a GPU whose step reads nothing from it")
        if not all(isinstance(leaf, Tensor) for leaf in gathered(outline_of(batch), batch, [])):
            raise Unavailable("cudagraph_policy needs a policy whose entries are all tensors")
        self._runner, self._backend, self._collector_step = runner, backend, collector_step
        self._replay = backend.captured_around(self._step)
        self._carrier, self._keys = carrier.copy(), list(carrier.keys(True, True))
        self._outline = outline_of(batch)
        with torch.inference_mode(False):  # later batches write to these, in whichever mode
            self._batch = batch.apply(torch.zeros_like)
            self._first_time = torch.zeros(1, dtype=torch.int64, device=runner.device)

    def fits(self, carrier: TensorDictBase) -> bool:
        """Whether the env's parameters and the carrier's keys are still those that were captured."""
        is_same_env = self._runner.backend is self._backend and self._runner.state.waiting is None
        return is_same_env and set(carrier.keys(True, True)) == set(self._keys)

    def collect(self, carrier: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """(a new batch, the carrier after it)."""
        state, carried = self._runner.running_state(), (self._first_time, *map(carrier.get, self._keys))
        for _ in range(self._batch.batch_size[1]):
            state, carried = self._replay(state, carried)
            self._runner.commit(state)
        self._backend.report_invalid()
        return self._batch.clone(), self._carrier_of(carried[1:])

    def _step(
        self, env_step: Any, state: EnvState, carried: tuple[Tensor, ...]
    ) -> tuple[EnvState, tuple[Tensor, ...]]:
        """`carried` is the time [1] in the batch, and then the carrier's tensors."""
        runner, time = self._runner, carried[0]

        def step_and_commit(given: tuple[Tensor], *_: Any) -> tuple[Frame, Frame | None]:
            after, frame, first = env_step(runner.state, *given)
            runner.commit(after)
            return frame, first

        runner.commit(state)  # a baseline reads the env's state, which must be the graph's
        step, carrier = self._collector_step(self._carrier_of(carried[1:]), step_and_commit)
        for entry, value in zip(
            *(gathered(self._outline, one, []) for one in (self._batch, step)), strict=True
        ):
            if value is not None:
                entry.index_copy_(1, time, value.reshape(entry[:, :1].shape).to(entry.dtype))
        return runner.state, (time + 1, *map(carrier.get, self._keys))

    def _carrier_of(self, tensors: tuple[Tensor, ...]) -> TensorDictBase:
        return self._carrier.copy().update(dict(zip(self._keys, tensors, strict=True)))
