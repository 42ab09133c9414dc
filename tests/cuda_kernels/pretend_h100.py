"""Has inductor generate its code for an H100 on a machine without one.

This leans on private parts of torch, which is why the versions of torch and Triton are pinned.
"""

import ctypes
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch
from torch._functorch import config as autograd_config
from torch._inductor import compile_fx, config, scheduler
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._inductor.runtime.hints import DeviceProperties
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

GPU = torch.device("cuda", 0)
H100 = DeviceProperties(
    type="cuda",
    index=0,
    multi_processor_count=132,
    cc=90,
    major=9,
    regs_per_multiprocessor=65_536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
)


def install(patch, folder):
    """Make torch believe in the card, through the MonkeyPatch `patch`."""
    if not torch.version.cuda:
        _register_device_guard(folder)
    card = SimpleNamespace(**H100._asdict(), minor=0, name="H100", total_memory=2**36, L2_cache_size=2**25)
    patch.setattr(DeviceProperties, "create", classmethod(lambda cls, device: H100))
    patch.setattr(torch.cuda, "get_device_properties", lambda *_: card)
    patch.setattr(torch.cuda, "get_device_capability", lambda *_: (card.major, card.minor))
    patch.setattr(torch.cuda, "current_device", lambda: GPU.index)
    patch.setattr(torch.cuda, "_lazy_init", lambda: None)
    patch.setattr(scheduler, "has_triton", lambda: True)
    patch.setattr(torch.utils._triton, "triton_hash_with_backend", lambda: "no driver")
    patch.setattr(config, "compile_threads", 1)
    patch.setattr(config, "fx_graph_cache", False)
    patch.setattr(autograd_config, "enable_autograd_cache", False)
    for name in ("__init__", "run"):  # folding constants is the one pass that makes real tensors
        patch.setattr(
            UniformValueConstantFolder, name, _kept_on_cpu(getattr(UniformValueConstantFolder, name))
        )


def lower_for_gpu(graph, _inputs):
    """A backend for `torch.compile`: inductor, as if every tensor of `graph` were on the card."""
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), _to_gpu)
            module.recompile()
    examples = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    with torch._guards.TracingContext.get().fake_mode:
        on_gpu = tree_map_only(torch.Tensor, _fake_on_gpu, examples)
    return compile_fx.compile_fx(graph, on_gpu)


def _to_gpu(argument):
    return GPU if isinstance(argument, torch.device) else argument


def _fake_on_gpu(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=GPU)


def _register_device_guard(folder):
    root, library = Path(torch.__file__).parent, folder / "device_guard.so"
    source = Path(__file__).with_name("device_guard.cpp")
    paths = [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10"]
    subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", source, *paths, "-o", library], check=True)
    ctypes.CDLL(str(library))


class _EveryDeviceIsTheCpu(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs or {}))
        return func(*args, **kwargs)


def _kept_on_cpu(method):
    def on_cpu(*args, **kwargs):
        with _EveryDeviceIsTheCpu():
            return method(*args, **kwargs)

    return on_cpu
