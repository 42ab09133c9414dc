"""Python source that takes trees apart and builds them, for calls too frequent to walk a tree each time."""

from collections.abc import Callable, Iterator
from typing import Any

from sekai.utils._trees import Tree


class Source:
    """A function under construction, and the objects that it refers to."""

    def __init__(self, **names: Any) -> None:
        self.names, self.lines = names, list[str]()

    def constant(self, value: Any) -> str:
        """A name for `value`."""
        name = f"c{len(self.names)}"
        self.names[name] = value
        return name

    def tree(self, tree: Tree, leaf: Callable[[Any], str]) -> str:
        """An expression for a tree like `tree`, from the expression that `leaf` gives for each leaf."""
        if isinstance(tree, dict):
            return "{" + "".join(f"{key!r}: {self.tree(part, leaf)}, " for key, part in tree.items()) + "}"
        if isinstance(tree, tuple):
            items = "(" + "".join(f"{self.tree(part, leaf)}, " for part in tree) + ")"
            if type(tree) is tuple:
                return items
            return f"{self.constant(tuple.__new__)}({self.constant(type(tree))}, {items})"
        return "None" if tree is None else leaf(tree)

    def function(self, parameters: str, result: str) -> Callable[..., Any]:
        """The lines so far as a function that returns `result`."""
        body = "".join(f"    {line}\n" for line in (*self.lines, f"return {result}"))
        exec(compile(f"def generated({parameters}):\n{body}", "<sekai generated>", "exec"), self.names)
        return self.names.pop("generated")


def leaf_expressions(tree: Tree, name: str) -> Iterator[tuple[str, Any]]:
    """Yield (the expression that reaches it from `name`, leaf) for each leaf."""
    if isinstance(tree, dict | tuple):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaf_expressions(part, f"{name}[{key!r}]")
    elif tree is not None:
        yield name, tree
