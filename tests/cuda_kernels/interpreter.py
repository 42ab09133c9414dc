"""Runs inductor's code for a GPU on CPU tensors, with the kernels in Triton's interpreter."""

import hashlib
import importlib.util
import inspect
import re
import sys

import numpy as np
import scipy.special
import triton
import triton.language as tl
from torch._inductor.runtime.triton_heuristics import GridExpr
from triton.runtime.interpreter import TensorHandle

# What a generated wrapper says to a GPU, and what does the same on the CPU.
_WRAPPER_ON_CPU = {
    "async_compile.triton(": "interpreted_kernel(",
    "empty_strided_cuda((": "empty_strided_cpu((",
    "torch._C._dynamo.guards._empty_strided_cuda": "None",
    "torch.cuda._DeviceGuard(0)": "torch.no_grad()",
    "torch.cuda.set_device(0)": "pass",
    "from torch._C import _cuda_getCurrentRawStream as get_raw_stream": "get_raw_stream = int",
    "device(type='cuda', index=0), ": "device('cpu'), ",
}


class Interpreter:
    """Keeps the source of each wrapper and kernel that it is given, and the name of each kernel that runs."""

    def __init__(self, folder):
        self.folder, self.wrappers, self.kernels, self.launched = folder, [], [], []

    def load_wrapper(self, lowering, code):
        """Takes the place of the method with which inductor imports what it generated."""
        source = code.value
        self.wrappers.append(source)
        for on_gpu, on_cpu in _WRAPPER_ON_CPU.items():
            source = source.replace(on_gpu, on_cpu)
        module = imported(source, self.folder, interpreted_kernel=self._kernel, **lowering.constants)
        lowering.cache_key, lowering.cache_path, lowering.cache_linemap = module.__name__, module.__file__, []
        return module

    def _kernel(self, name, source, device_str=None):
        self.kernels.append(source)
        source = source.replace("triton_helpers.set_driver_to_gpu()", "libdevice = numpy_libdevice")
        # The interpreter would call these once for each number. Its own differ only where there is a NaN.
        source = re.sub(r"triton_helpers\.(max|min)2\(", r"tl.\1(", source)
        source = re.sub(r"@triton_heuristics\.\w+\(", "@with_settings(", source)
        names = {"numpy_libdevice": _Libdevice(), "with_settings": _with_settings}
        return _Kernel(name, *getattr(imported(source, self.folder, **names), name), self.launched)


def imported(source, folder, **names):
    """`source` as a module that also sees `names`. Triton reads a kernel's text from its file."""
    path = folder / f"generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    vars(module).update(names)
    spec.loader.exec_module(module)
    return module


def _with_settings(inductor_meta, **_):
    """Takes the place of the decorator that would tune a kernel on the card."""
    return lambda function: (function, inductor_meta)


class _Kernel:
    def __init__(self, name, function, settings, launched):
        self._name, self._function, self._settings, self._launched = name, function, settings, launched

    def run(self, *arguments, stream):
        """One block covers each axis, as the interpreter takes blocks one by one."""
        self._launched.append(self._name)
        names = list(inspect.signature(self._function.fn).parameters)
        sizes = {name: x for name, x in zip(names, arguments, strict=False) if isinstance(x, int)}
        blocks = {}
        for block in names[len(arguments) :]:  # such as XBLOCK, which goes with xnumel
            count = sizes[block.removesuffix("BLOCK").lower() + "numel"]
            blocks[block] = triton.next_power_of_2(max(count, 2))
        grid = GridExpr.from_meta(self._settings, {"XBLOCK": 1} | blocks).eval_slow(sizes | blocks)
        with np.errstate(all="ignore"):  # the lanes past the end compute on anything
            self._function[grid](*arguments, **blocks)


class _Libdevice:
    """CUDA's library of mathematical functions, which the interpreter lacks, from NumPy and SciPy."""

    _NUMPY_NAMES = {"pow": "power", "nearbyint": "rint"}

    def __getattr__(self, name):
        name = self._NUMPY_NAMES.get(name, name)
        function = getattr(np, name, None) or getattr(scipy.special, name)

        def call(*arguments):
            tensors = [x for x in arguments if isinstance(x, tl.tensor)]
            widest = max(tensors, key=lambda tensor: tensor.handle.data.size)
            values = function(*(x.handle.data if isinstance(x, tl.tensor) else x for x in arguments))
            dtype = tl.int1
            if values.dtype != bool:
                values, dtype = values.astype(widest.handle.data.dtype), widest.dtype
            kind = tl.block_type(dtype, list(values.shape)) if widest.type.is_block() else dtype
            return tl.tensor(TensorHandle(values, dtype), kind)

        return call
