"""Exporting a function of tensors as one graph that serves any number of rows."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._tensors.internals import Unavailable, first_line
from sekai._tensors.kernels import written_as_bytes
from sekai._tensors.tracing import exporting

# A graph is traced at sizes of its own, so that it does not depend on which batch first asked for it. They
# differ, so that torch takes no two of them to be equal.
_TRACED_SIZES = {"envs": 1021, "some": 251, "table": 509}
_MOST_NUMBERS = 2**24  # in one tensor that is traced with

Flat = Callable[[list[Tensor]], list[Tensor]]


class Input(NamedTuple):
    """One input of a graph."""

    dtype: torch.dtype
    shape: tuple[int, ...]  # after the first axis, if that has any length
    rows: str | None  # what a first axis of any length runs over: "envs", "some" of them, or a "table"
    env_innermost: bool = False

    def example(self, shrink: int) -> Tensor:
        """A tensor to trace with, which has `shrink` times fewer rows than usual."""
        if self.rows is None:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        count = 2 + list(_TRACED_SIZES).index(self.rows) + _TRACED_SIZES[self.rows] // shrink
        if self.env_innermost:
            return torch.empty(*self.shape, count, dtype=self.dtype, device="cpu").movedim(-1, 0).detach()
        return torch.empty(count, *self.shape, dtype=self.dtype, device="cpu")


class _Module(torch.nn.Module):
    def __init__(self, function: Flat) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return [written_as_bytes(tensor) for tensor in self.function(inputs)]


def exported(function: Flat, inputs: Sequence[Input]) -> Any:
    """The graph of `function`."""
    widest = max(math.prod(one.shape) for one in inputs if one.rows is not None)
    shrink = 1 + widest * _TRACED_SIZES["envs"] // _MOST_NUMBERS
    dynamic = [None if one.rows is None else {0: torch.export.Dim.DYNAMIC} for one in inputs]
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), exporting():
            examples = [one.example(shrink) for one in inputs]
            program = torch.export.export(
                _Module(function), (examples,), dynamic_shapes=(dynamic,), strict=False
            )
            _tell_loops_their_rows(program.graph_module)
    except Exception as error:
        raise Unavailable(f"torch cannot export this market ({first_line(error)})") from error
    # torch takes any size to be at least 2. A narrower range is one side of a branch on that size.
    if any(sizes.lower > 2 or sizes.upper < 2**40 for sizes in program.range_constraints.values()):
        raise Unavailable("a pure part branches on the number of rows, which one build cannot follow")
    if any(torch.Tag.nondeterministic_seeded in getattr(n.target, "tags", ()) for n in program.graph.nodes):
        raise Unavailable("a part that says pure = True draws from torch's generator")
    return program


def _tell_loops_their_rows(module: torch.fx.GraphModule) -> None:
    """Pass each `scan` the number of its rows. The compiler needs that to size the loop's outputs."""
    for node in module.graph.nodes:
        if node.op != "call_function" or getattr(node.target, "__name__", None) != "scan":
            continue
        loop, carry, inputs, extras = node.args
        body: Any = module.get_submodule(loop.target)
        with module.graph.inserting_before(node):
            rows = module.graph.call_function(torch.ops.aten.sym_size.int, (carry[0], 0))
        with body.graph.inserting_after(body.graph.find_nodes(op="placeholder")[-1]):
            received = body.graph.placeholder("rows")
        rows.meta["val"] = received.meta["val"] = carry[0].meta["val"].shape[0]
        node.args = (loop, carry, inputs, (*extras, rows))
        body.recompile()
    module.recompile()


def graph_text(program: Any) -> str:
    """The operators of an exported graph, and a digest of the constants in it."""
    digest = hashlib.sha256()
    for tensor in (*program.constants.values(), *program.state_dict.values()):
        content = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        digest.update(f"{tensor.dtype}{tensor.shape}".encode() + content)
    graphs = [one.code for one in program.graph_module.modules() if isinstance(one, torch.fx.GraphModule)]
    return "\n".join([*graphs, digest.hexdigest()])
