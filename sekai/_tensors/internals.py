"""Every use of a private name of torch or TensorDict.

Such a name may go in any release. What needs a missing one raises `Unavailable`, and the engine then warns
and takes a slower way to the same results.
"""

import ctypes
import functools
import os
import pkgutil
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor


class Unavailable(Exception):
    """A fast way cannot be taken here. The message says why."""


def first_line(error: Exception) -> str:
    """The start of an error's message; torch's run to pages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@functools.cache
def warn_once(message: str) -> None:
    """A RuntimeWarning that this process gives only the first time."""
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def say_once(message: str) -> None:
    """A line on stderr that this process prints only the first time."""
    print(message, file=sys.stderr, flush=True)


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
DispatchMode: Any = _find_or(_DISPATCH_MODE, object)
active_dispatch_modes: Callable[[], int] = _find_or("torch._C:_len_torch_dispatch_stack", int)


def require_tracing() -> None:
    """Raise `Unavailable` unless a `DispatchMode` can record operators."""
    find(_DISPATCH_MODE)
    find("torch:ops.aten.add.Tensor._schema")


def schema(operator: Any) -> Any:
    """The names and defaults of an operator's arguments, and whether it writes to one."""
    return operator._schema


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


# These only shorten a build, by a third in all, so a torch that lacks one does without.
_QUICK_BUILD = {
    "cpp.vec_isa_ok": True,  # do not compile a test program for each instruction set that the processor has
    "aot_inductor.precompile_headers": False,  # that repays only from the third build on
    "aot_inductor.enable_line_tables": False,
}

_WHOLE_VECTOR_COPIES = ("-mmove-max=256", "-mstore-max=256")


def _processor_settings() -> dict[str, str]:
    """Make the compiler copy an AVX2 vector in one piece, if it has an option for that.

    torch loads integers through a copy. GCC 12 makes that in two halves, and the load that follows has to
    wait for both, which takes up to a fifth of a large step.
    """
    if torch.backends.cpu.get_cpu_capability() != "AVX2" or "TORCHINDUCTOR_CPP_MARCH" in os.environ:
        return {}
    compiler = find("torch._inductor.cpp_builder:get_cpp_compiler")()
    trial = [compiler, "-Werror", *_WHOLE_VECTOR_COPIES, "-E", "-x", "c++", os.devnull]
    if subprocess.run(trial, capture_output=True, check=False).returncode:
        return {}
    # torch has no setting for more options, but it puts this one into the command line as it is.
    return {"cpp.march": " ".join(("native", *_WHOLE_VECTOR_COPIES))}


class Style(NamedTuple):
    """What kind of code to build."""

    threaded: bool  # whether it uses torch's threads
    vectorised: bool = True  # which makes look-ups in tables slower, as each lane is read on its own


def build_package(program: Any, path: Path, style: Style) -> None:
    """Compile an exported program into the file `path`."""
    build = find("torch._inductor:aoti_compile_and_package")
    settings: dict[str, Any] = {"cpp.dynamic_threads": True} if style.threaded else {"cpp.threads": 1}
    settings |= {} if style.vectorised else {"cpp.simdlen": 1}
    known, optional = find("torch._inductor:list_options")(), _QUICK_BUILD | _processor_settings()
    settings |= {name: value for name, value in optional.items() if name in known}
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own code
            build(program, package_path=str(path), inductor_configs=settings)
    except Exception as error:
        raise Unavailable(f"torch cannot build this market ({first_line(error)})") from error


def load_package(path: Path) -> Callable[[list[Tensor]], list[Tensor]]:
    """The function in a built package. torch's public loader takes seconds to import, and flattens trees."""
    try:
        return find("torch._C._aoti:AOTIModelPackageLoader")(str(path), "model", False, 1, -1).boxed_run
    except (TypeError, AttributeError, RuntimeError) as error:
        raise Unavailable(f"torch cannot load a built market ({first_line(error)})") from error


def on_one_thread(run: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`run`, with OpenMP held to the calling thread. `torch.set_num_threads` is far too slow for that."""
    set_threads = getattr(ctypes.PyDLL(torch._C.__file__), "omp_set_num_threads", None)
    if set_threads is None:
        return run

    def alone(inputs: Any) -> Any:
        threads = torch.get_num_threads()
        try:
            set_threads(1)
            return run(inputs)
        finally:
            set_threads(threads)

    return alone


# The loop that stays one loop in a graph. Without it a loop is unrolled, and takes longer to compile.
graph_scan: Any = _find_or("torch._higher_order_ops.scan:scan", None)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, with one launch for each dtype."""
    for dtype in dict.fromkeys(target.dtype for target in targets):
        pairs = [pair for pair in zip(targets, sources, strict=True) if pair[0].dtype == dtype]
        if len(pairs) > 1 and hasattr(torch, "_foreach_copy_"):
            torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
        else:
            for target, source in pairs:
                target.copy_(source)


# Takes (entries, batch_size, device). The checked constructor costs more than a small compiled step.
new_tensordict: Callable[..., TensorDict] = getattr(TensorDict, "_new_unsafe", TensorDict)
# The same for entries among which there is no dict.
new_flat_tensordict = (
    TensorDict if new_tensordict is TensorDict else functools.partial(new_tensordict, nested=False)
)
