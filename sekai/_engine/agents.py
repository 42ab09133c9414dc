"""Wrappers around a market of several agents. A layer sees each agent as an env of its own."""

from typing import Any

from torch import Tensor

from sekai._engine.layer import Layer
from sekai._engine.state import Frame
from sekai._tensors.trees import Tree, tree_map


def agent_names(count: int) -> list[str]:
    """What the agents of one env are called, in the order of the agent axis."""
    return [f"trader_{agent}" for agent in range(count)]


class ForEachAgent(Layer):
    """Runs `layer` as if each agent were an env. Its state is [N, A, ...]. An episode ends for all."""

    def __init__(self, layer: Layer, agents: int) -> None:
        self.layer, self.agents = layer, agents

    def action_with(self, own: Tree, action: Tensor) -> Tensor:
        return self._apart(self.layer.action_with(_as_envs(own), _as_envs(action)))

    def start(self, shared: Tree, frame: Frame, counted: Tensor) -> tuple[Tree, Tree, Frame]:
        own, shared, frame = self.layer.start(shared, self._agents_as_envs(frame), self._repeated(counted))
        return self._apart(own), shared, self._by_env(frame)

    def step(self, own: Tree, shared: Tree, frame: Frame, counted: Tensor) -> tuple[Tree, Tree, Frame]:
        own, shared, frame = self.layer.step(
            _as_envs(own), shared, self._agents_as_envs(frame), self._repeated(counted)
        )
        return self._apart(own), shared, self._by_env(frame)

    def view(self, own: Tree, shared: Tree, frame: Frame) -> Frame:
        return self._by_env(self.layer.view(_as_envs(own), shared, self._agents_as_envs(frame)))

    def _agents_as_envs(self, frame: Frame) -> Frame:
        flags = tree_map(self._repeated, (frame.terminated, frame.truncated))
        return Frame(*_as_envs((frame.observation, frame.mask, frame.info, frame.reward)), *flags)

    def _by_env(self, frame: Frame) -> Frame:
        flags = tree_map(lambda envs: self._apart(envs).any(1), (frame.terminated, frame.truncated))
        return Frame(*self._apart((frame.observation, frame.mask, frame.info, frame.reward)), *flags)

    def _repeated(self, flags: Tensor) -> Tensor:
        return _as_envs(flags[:, None].expand(-1, self.agents))

    def _apart(self, tree: Tree) -> Any:
        return tree_map(lambda leaf: leaf.unflatten(0, (-1, self.agents)), tree)


def _as_envs(tree: Tree) -> Any:
    return tree_map(lambda leaf: leaf.flatten(0, 1), tree)
