"""The ways to run a market's pure functions, and which is used when."""

from typing import Any

from sekai._engine.backends.accelerator import Accelerator
from sekai._engine.backends.eager import Backend, Settings, as_arrays, as_numbers, as_tensors
from sekai._engine.backends.kernels import Kernels
from sekai._engine.stack import Stack
from sekai._tensors.portable import is_pure

__all__ = ["Backend", "Settings", "as_arrays", "as_numbers", "as_tensors", "choose"]


def choose(runner: Any, stack: Stack) -> Backend:
    """The backend for `stack`. Only torch keeps gradients, and follows a part that is not pure."""
    if not runner.can_read_device:
        return Accelerator(runner, stack)
    is_traceable = is_pure(stack) and not (runner.settings.differentiable or stack.dynamics.on_host)
    fits_a_kernel = runner.on_cpu and is_traceable and runner.settings.compile is not False
    return (Kernels if fits_a_kernel else Backend)(runner, stack)
