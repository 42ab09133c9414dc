"""The form that a wrapper takes inside the engine."""

from typing import Any

from torch import Tensor

from sekai._engine.state import Frame
from sekai._tensors.portable import Portable
from sekai._tensors.trees import Tree

# In an env with info=False, the entry of a frame's info that holds the market's for the layers that read it.
MARKET_INFO = "_market"


class Store:
    """Keeps a layer's shared state between steps, where its wrapper shows it to the user."""

    def __init__(self, value: Tree) -> None:
        self.value = value


class Layer(Portable):
    """The arithmetic of a wrapper, as pure functions.

    `own` is a tree of tensors [N, ...] that a restart replaces env by env. `shared` is a tree that all
    envs share and that outlives episodes. Only the envs in `counted` [N] may enter `shared`.
    """

    store: Any = None  # a Store, if the layer has shared state
    horizon: Any = None  # the step on which this layer ends every episode
    space: Any = None  # of the observation that it shows, if it changes that
    changes_mask = False
    reads_mask = False
    reads_reward = False
    reads_info = False
    ends_early = False  # whether it may end an episode on any step
    parameter_names: tuple[str, ...] = ()  # the entries of `info["parameters"]` that it reads
    _nests = False  # whether it moves the observation under the key "observation"

    def _identity(self) -> dict[str, Any]:
        """The settings by which a snapshot recognises this layer."""
        return {
            k: v for k, v in vars(self).items() if k[0] != "_" and isinstance(v, int | float | str | None)
        }

    def action(self, action: Tensor) -> Tensor:
        """The action for the layer below."""
        return action

    def action_with(self, own: Tree, action: Tensor) -> Tensor:
        """`action`, for a layer that needs its own state for that."""
        return self.action(action)

    def start(self, shared: Tree, frame: Frame, counted: Tensor) -> tuple[Tree, Tree, Frame]:
        """(own, shared, frame) for new episodes. What it shows is left to `view`."""
        return None, shared, frame

    def step(self, own: Tree, shared: Tree, frame: Frame, counted: Tensor) -> tuple[Tree, Tree, Frame]:
        """(own, shared, frame) after the layer below has stepped."""
        return own, shared, frame

    def view(self, own: Tree, shared: Tree, frame: Frame) -> Frame:
        """The frame with this layer's observation, mask and info."""
        return frame
