"""Python source that takes trees apart and builds them, for calls too frequent to walk a tree each time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from sekai._tensors.trees import Tree


@functools.lru_cache(4096)
def _compiled(text: str, filename: str) -> Any:
    return compile(text, filename, "exec")


class PythonSource:
    """A function under construction, and the objects that it refers to.

    A dict's key may be a user's text, so it is such an object too, and never becomes source.
    """

    def __init__(self, **names: Any) -> None:
        self.names, self.lines = names, list[str]()
        self._known: dict[int, str] = {}

    def constant(self, value: object) -> str:
        """The name for `value`."""
        name = self._known.setdefault(id(value), f"c{len(self.names)}")
        self.names[name] = value
        return name

    def tree(self, tree: Tree, leaf: Callable[[Any], str]) -> str:
        """An expression for a tree like `tree`, from the expression that `leaf` gives for each leaf."""
        if isinstance(tree, dict):
            entries = (f"{self.constant(key)}: {self.tree(part, leaf)}" for key, part in tree.items())
            return "{" + ", ".join(entries) + "}"
        if isinstance(tree, tuple):
            items = "(" + "".join(f"{self.tree(part, leaf)}, " for part in tree) + ")"
            if type(tree) is tuple:
                return items
            return f"{self.constant(tuple.__new__)}({self.constant(type(tree))}, {items})"
        return "None" if tree is None else leaf(tree)

    def function(
        self, parameters: str, result: str, filename: str = "<sekai generated>"
    ) -> Callable[..., Any]:
        """The lines so far as a function that returns `result`."""
        body = "".join(f"    {line}\n" for line in (*self.lines, f"return {result}"))
        exec(_compiled(f"def generated({parameters}):\n{body}", filename), self.names)
        return self.names.pop("generated")

    def leaves(self, tree: Tree, name: str) -> Iterator[tuple[str, Any]]:
        """Yield (the expression that reaches it from `name`, leaf) for each leaf."""
        if isinstance(tree, dict):
            for key, part in tree.items():
                yield from self.leaves(part, f"{name}[{self.constant(key)}]")
        elif isinstance(tree, tuple):
            for index, part in enumerate(tree):
                yield from self.leaves(part, f"{name}[{index}]")
        elif tree is not None:
            yield name, tree
