"""Every use of a private name of torch or TensorDict.

Such a name may go in any release. What needs a missing one raises `Unavailable`, and the engine then warns
and takes a slower way to the same results.
"""

import collections
import functools
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.compiler import is_dynamo_compiling


class Unavailable(Exception):
    """A fast way cannot be taken here. The message says why."""


def first_line(error: Exception) -> str:
    """The start of an error's message; torch's run to pages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@functools.cache
def warn_once(message: str) -> None:
    """A RuntimeWarning that this process gives only the first time."""
    warnings.warn(message, RuntimeWarning, stacklevel=2)


# By reason, how often a faster way was given up for a slower one in this process. Tests read it.
fallbacks: collections.Counter[str] = collections.Counter()


def fall_back(reason: Unavailable) -> None:
    """Count a fallback, and tell the user of it once."""
    fallbacks[str(reason)] += 1
    warn_once(f"{reason}, so sekai takes a slower way to the same results")


def find(path: str) -> Any:
    """The object at "module:name"."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        raise Unavailable(f"torch {torch.__version__} has no {path.replace(':', '.')}") from None


def _find_or(path: str, default: Any) -> Any:
    try:
        return find(path)
    except Unavailable:
        return default


_DISPATCH_MODE = "torch.utils._python_dispatch:TorchDispatchMode"
active_dispatch_modes: Callable[[], int] = _find_or("torch._C:_len_torch_dispatch_stack", int)


class DispatchMode(_find_or(_DISPATCH_MODE, object)):  # type: ignore[misc]
    """The base of what sees every operator that torch runs."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use imports torch's compiler, which takes seconds


def require_tracing() -> None:
    """Raise `Unavailable` unless a `DispatchMode` can record operators."""
    find(_DISPATCH_MODE)
    find("torch:ops.aten.add.Tensor._schema")


def writes_to_arguments(operator: Any) -> bool:
    """Whether it works in place."""
    return operator._schema.is_mutable


def require_compiler(device: torch.device) -> None:
    """Raise `Unavailable` unless inductor has the tools to build kernels for `device`."""
    if device.type == "cpu":
        try:
            find("torch._inductor.cpp_builder:get_cpp_compiler")()
        except RuntimeError:
            raise Unavailable("compile=True needs a C++ compiler and none was found") from None
        return
    try:
        # Triton builds its driver with a C compiler when it is first asked for a target.
        pkgutil.resolve_name("triton.runtime:driver").active.get_current_target()
    except Exception as error:
        raise Unavailable(f"compile=True on a GPU needs Triton and a C compiler ({error})") from None


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, with one launch for each dtype."""
    for dtype in dict.fromkeys(target.dtype for target in targets):
        pairs = [pair for pair in zip(targets, sources, strict=True) if pair[0].dtype == dtype]
        if len(pairs) > 1 and hasattr(torch, "_foreach_copy_"):
            torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
        else:
            for target, source in pairs:
                target.copy_(source)


def _unchecked_tensordict(
    entries: dict[str, Any], batch_size: torch.Size, device: torch.device | None
) -> TensorDict:
    """It takes over the dict `entries`, but none that is nested in that."""
    if is_dynamo_compiling():
        return TensorDict(entries, batch_size, device)
    for key, entry in entries.items():
        if type(entry) is dict:
            entries[key] = _unchecked_tensordict(entry.copy(), batch_size, device)
    made = TensorDict.__new__(TensorDict)
    made._tensordict, made._device, made._batch_size, made._td_dim_names = entries, device, batch_size, None
    return made


def _contents(make: Callable[..., TensorDict]) -> dict[str, Any]:
    return {name: (type(x), x) for name, x in vars(make({}, torch.Size([1]), torch.device("cpu"))).items()}


# Takes (entries, batch_size, device). TensorDict's own constructor takes as long as a small step, and is used
# if it makes anything else than the one above.
new_tensordict = (
    _unchecked_tensordict if _contents(_unchecked_tensordict) == _contents(TensorDict) else TensorDict
)


def set_unchecked(tensordict: Any, key: str, value: object) -> None:
    """`tensordict.set`, for a value that has its batch size and device. The checks take as long as a step."""
    is_plain = type(tensordict) is TensorDict and new_tensordict is not TensorDict
    if is_plain and not tensordict.is_locked and tensordict._td_dim_names is None:
        tensordict._tensordict[key] = value
    else:
        tensordict.set(key, value)
