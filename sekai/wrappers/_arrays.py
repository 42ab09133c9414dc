"""NumPy observations as the tensors that layers take, and back."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym

from sekai._layers.parts import ARRAYS
from sekai._tensors.trees import Tree
from sekai.spaces import space_utils


def working_dtype(space: gym.Space) -> type:
    """The dtype in which layers see an array of `space`."""
    if isinstance(space, gym.MultiBinary):
        return np.bool_
    return np.float64 if np.dtype(space.dtype).kind == "f" else np.int64


class Converter:
    """Serves one step. A part that is no array, such as a Sequence, travels as an index into `objects`."""

    def __init__(self) -> None:
        self.objects: list[Any] = []

    def batch(self, space: gym.Space, batch: Any) -> Tree:
        """Tensors [n, ...] from a batch of observations."""
        if isinstance(space, gym.Dict):
            return {key: self.batch(part, batch[key]) for key, part in space.items()}
        if isinstance(space, gym.Tuple):
            return tuple(self.batch(part, item) for part, item in zip(space, batch, strict=True))
        if isinstance(space, ARRAYS):
            return torch.from_numpy(np.array(batch, dtype=working_dtype(space)))
        self.objects += batch
        return torch.arange(len(self.objects) - len(batch), len(self.objects), device="cpu")

    def rows(self, space: gym.Space, observations: list[Any]) -> Tree:
        """Tensors [n, ...] from n single observations."""
        return self.batch(space, space_utils.concatenate(space, observations))

    def arrays(self, space: gym.Space, tensors: Tree, rows: Any = slice(None)) -> Any:
        """New arrays in the dtypes of `space`: the batch, or one observation if `rows` is an int."""
        if isinstance(space, gym.Dict):
            return {key: self.arrays(part, tensors[key], rows) for key, part in space.items()}
        if isinstance(space, gym.Tuple):
            return tuple(self.arrays(part, item, rows) for part, item in zip(space, tensors, strict=True))
        values = tensors.numpy()[rows]
        if isinstance(space, ARRAYS):
            return values.astype(space.dtype, order="C")
        return tuple(self.objects[index] for index in values) if values.ndim else self.objects[values]
