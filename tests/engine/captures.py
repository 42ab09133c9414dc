"""A stand-in for capturing a CUDA graph, which refuses what a real capture refuses."""

import itertools

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from sekai._engine.backends import compiled, cuda_graph
from sekai._tensors.internals import copy_all
from sekai._tensors.trees import leaves
from tests.conformance.test_accelerator import Trace

_WATCHED_REPLAYS = (2, 12)  # of each graph; watching takes ten times as long as the step


class Refused(AssertionError):
    """A real CUDA graph would fail here, or silently compute on stale memory."""


class Script(Trace):
    """Also lists each operator with its plain arguments, and the address of all memory made elsewhere."""

    def __init__(self):
        super().__init__()
        self.lines, self._made = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = _flat([args, kwargs])
        self.lines.append((func, repr([self._described(argument) for argument in given])))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        for tensor in _flat(result):
            if isinstance(tensor, torch.Tensor) and not any(tensor is argument for argument in given):
                self._made[id(tensor)] = tensor
        return result

    def _described(self, argument):
        if not isinstance(argument, torch.Tensor):
            return argument
        is_number = argument.ndim == 0 and argument.is_cpu  # such a tensor is passed by value
        return "made here" if id(argument) in self._made or is_number else argument.data_ptr()


def _flat(item):
    if not isinstance(item, (list, tuple, dict)):
        return [item]
    return [leaf for part in (item.values() if isinstance(item, dict) else item) for leaf in _flat(part)]


def with_script(run, device):
    """(what `run` returns, the lines of its script)."""
    with Script() as script:
        outputs = run()
    if script.reads:
        raise Refused(f"a read to the host: {script.reads}")
    if script.on_cpu and device.type != "cpu":
        raise Refused(f"a CPU tensor: {script.on_cpu}")
    return outputs, script.lines


def capture_on_cpu(monkeypatch, watched=True):
    """Have an accelerator's backend capture on the CPU and the meta device. The list gains each replay."""
    replays = []

    def record(run, device):
        state = leaves(run.args[1])
        before = [leaf.clone() for leaf in state]
        outputs, script = with_script(run, device) if watched else (run(), None)
        copy_all(state, before)  # a capture runs nothing
        count = itertools.count(1)

        def replay():
            # A graph reads the same addresses and overwrites the same outputs every time, in one launch.
            is_watched = watched and next(count) in _WATCHED_REPLAYS
            with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
                results, repeated = with_script(run, device) if is_watched else (run(), script)
                if repeated != script:
                    raise Refused("a changed address or argument")
                copy_all(leaves(outputs), leaves(results))
            replays.append(1)

        return replay, outputs

    monkeypatch.setattr(cuda_graph, "record", record)
    monkeypatch.setattr(compiled, "compile_whole", lambda function: function)
    monkeypatch.setattr(compiled, "require_compiler", lambda device: None)
    return replays


class Launches(TorchDispatchMode):
    """Lists the operators that would launch a kernel or a copy on a GPU. A view or an allocation does not."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not func.is_view and "empty" not in name:
            # On a GPU a list of copies is one launch only if each pair is dense and has the same strides.
            pairs = zip(*args[:2], strict=True) if name == "_foreach_copy_" else ()
            is_one = all(_moving_strides(a) == _moving_strides(b) and a.dtype == b.dtype for a, b in pairs)
            self.names += [name] * (1 if is_one else len(args[0]))
        return func(*args, **(kwargs or {}))


def _moving_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
