"""The plan for a function. That of built-in parts is made once for each structure, and then remembered."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sekai._engine.kernel.stages import Plan
from sekai._engine.kernel.trace import traced
from sekai._tensors.graph_inputs import structure, tensors_in, with_tensors
from sekai._tensors.internals import Unavailable, first_line
from sekai._tensors.trees import Tree, tree_map

BLOCK = 16  # envs; a smaller batch has blocks of one
_MOST_PLANS = 1024  # of about 150 kB each
_MOST_TRACED = 4096  # envs; a trace holds every tensor of its run
_plans: dict[Any, Plan] = {}  # the oldest first


def plan_for(function: Any, parts: Any, example: Tree, envs: int) -> tuple[Plan, list[Tensor]]:
    """(the plan, its parameters) for `function(*parts, state, shared, *given)` and an example of those."""
    state, shared, given = example

    def planned(parameters: list[Tensor], rebuilt: Callable[[Any], Any]) -> Plan:
        def inputs_for(size: int) -> Tree:
            rows = torch.arange(size, device="cpu") % envs
            own_state, own_given = tree_map(lambda leaf: leaf.detach()[rows], (state, given))
            own = tuple(x.clone() if x.is_inference() else x.detach() for x in parameters)
            return own, own_state, tree_map(lambda leaf: leaf.detach().clone(), shared), own_given

        def on_inputs(own: Any, state: Tree, shared: Tree, given: Tree) -> Tree:
            return function(*rebuilt(own), state, shared, *given)

        return Plan(traced(on_inputs, inputs_for, sizes), block_size)

    block_size, outline = BLOCK if envs >= BLOCK else 1, structure(parts) if parts else None
    # A user's code may branch on the number of envs, so it is traced at the real one too, within reason.
    sizes = (1,) if envs == 1 else (2, 3 if outline or envs == 2 else min(envs, _MOST_TRACED))
    try:
        parameters = tensors_in(parts)
        forms = tree_map(lambda x: (x.dtype, x.shape[1:]), (state, given)), tree_map(Tensor.size, shared)
        shapes = [x.shape for x in parameters], block_size, sizes, torch.get_default_dtype()
        key = (function, outline, repr((forms, shapes)))
        plan = _plans.get(key) or planned(parameters, partial(with_tensors, parts))
    except Exception:
        try:  # a user's formula may need a built-in part's numbers, which then become part of the code
            return planned([], lambda _: parts), []
        except Unavailable:
            raise
        except Exception as error:
            function(*parts, state, shared, *given)  # an error that torch has too is raised as it is
            raise Unavailable(
                f"a part that is declared pure cannot be traced ({first_line(error)})"
            ) from error
    if outline is not None:
        _plans[key] = plan
        for oldest in list(_plans)[:-_MOST_PLANS]:
            _plans.pop(oldest, None)
    return plan, parameters
