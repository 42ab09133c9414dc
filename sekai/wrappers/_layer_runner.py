"""Calling one layer by itself, as a kernel, where it has no market's step to join."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from sekai._engine.backends import as_tensors
from sekai._engine.backends.kernels import KernelFunction
from sekai._engine.kernel.call import Kernel
from sekai._engine.kernel.memory import Declined
from sekai._engine.layer import Layer
from sekai._engine.limit import Limit
from sekai._engine.state import Frame
from sekai._tensors.portable import constant
from sekai._tensors.trees import Tree, where_envs

_Results = tuple[None, Tree, Tree, Frame]  # no state for the kernel to keep, then own, shared and the frame


class LayerRunner:
    """Keeps a layer's state between calls, under the names that a `Runner` has for it."""

    def __init__(self, layer: Layer, num_envs: int) -> None:
        self.layers, self.started = (layer,), False
        self.own_state: Tree = None
        self._everyone = constant(np.ones(num_envs, bool))
        self._kernels: dict[Callable[..., _Results], KernelFunction] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_kernels": {}}

    def start(self, frame: Frame, chosen: Tensor | None = None) -> Frame:
        """Begin episodes in the envs `chosen` [N], or in all. Only their part of the result is valid."""
        own, frame = self._call(_start, frame, self._everyone if chosen is None else chosen)
        self.own_state = own if chosen is None else where_envs(chosen, own, self.own_state)
        self.started = True
        return frame

    def step(self, frame: Frame, held: Tensor | None = None) -> Frame:
        """Take in a step of the envs that are not `held` [N]."""
        counted = self._everyone if held is None else ~held
        self.own_state, frame = self._call(_step, frame, counted, self.own_state)
        return frame

    def set_limit(self, layer: Limit, limit: int) -> None:
        """Have `layer` end episodes on another step."""
        layer.max_episode_steps, self._kernels = limit, {}

    def _call(self, function: Callable[..., _Results], *given: Tree) -> tuple[Tree, Frame]:
        (layer,) = self.layers
        if function not in self._kernels:
            build = partial(Kernel, function, (layer,), envs=len(self._everyone), forms=[as_tensors] * 3)
            self._kernels[function] = KernelFunction(build)
        shared = layer.store and layer.store.value
        try:
            kernel = self._kernels[function].kernel(None, shared, given)
            own, shared, frame = kernel(shared, given)
        except Declined:
            _, own, shared, frame = function(layer, None, shared, *given)
        if layer.store:
            layer.store.value = shared
        return own, frame


def _start(layer: Layer, _: None, shared: Tree, frame: Frame, counted: Tensor) -> _Results:
    own, shared, frame = layer.start(shared, frame, counted)
    return None, own, shared, layer.view(own, shared, frame)


def _step(layer: Layer, _: None, shared: Tree, frame: Frame, counted: Tensor, before: Tree) -> _Results:
    own, shared, frame = layer.step(before, shared, frame, counted)
    own = where_envs(counted, own, before)
    return None, own, shared, layer.view(own, shared, frame)
