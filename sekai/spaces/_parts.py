"""The parts of a nested space or observation, by path."""

from collections.abc import Callable, Iterator
from typing import Any

from gymnasium import spaces as gym

from sekai._tensors.trees import Tree
from sekai.spaces._composite import Dict, Tuple
from sekai.spaces._masked_box import MaskedBox

ARRAYS = (gym.Box, gym.Discrete, gym.MultiDiscrete, gym.MultiBinary)
Path = tuple[str | int, ...]


def parts_of(space: gym.Space, *, sets: bool = False, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield (path, space) for each innermost part. With `sets`, a MaskedBox counts as one."""
    if isinstance(space, gym.Dict | gym.Tuple) and not (sets and isinstance(space, MaskedBox)):
        for key, part in space.items() if isinstance(space, gym.Dict) else enumerate(space):
            yield from parts_of(part, sets=sets, path=(*path, key))
    else:
        yield path, space


def map_parts(function: Callable[[Any], gym.Space], space: gym.Space, *, sets: bool = False) -> Any:
    """`space` with each innermost part replaced. Without `sets`, a MaskedBox becomes a plain Dict."""
    if isinstance(space, gym.Tuple):
        return Tuple(map_parts(function, part, sets=sets) for part in space)
    if isinstance(space, gym.Dict) and not (sets and isinstance(space, MaskedBox)):
        return Dict({key: map_parts(function, part, sets=sets) for key, part in space.items()})
    return function(space)


def map_space(function: Callable[..., Any], space: gym.Space, *trees: Tree) -> Tree:
    """`function(part, *leaves)` for each array in `space`, nested as it is. A ragged part gives None."""
    if isinstance(space, ARRAYS):
        return function(space, *trees)
    if isinstance(space, gym.Dict):
        return {key: map_space(function, part, *[tree[key] for tree in trees]) for key, part in space.items()}
    if isinstance(space, gym.Tuple):
        return tuple(map_space(function, *branches) for branches in zip(space, *trees, strict=True))
    return None


def require_arrays(wrapper: str, space: gym.Space) -> None:
    """Refuse a space that has a part of no fixed size."""
    for _, part in parts_of(space):
        if not isinstance(part, ARRAYS):
            raise ValueError(
                f"{wrapper} needs fixed shapes, got {part}; put PadSequenceObservation inside it"
            )


def part_at(tree: Any, path: Path) -> Any:
    """The part of `tree` at `path`."""
    for key in path:
        tree = tree[key]
    return tree


def with_part(tree: Any, path: Path, part: Any) -> Any:
    """A copy of `tree` that has `part` at `path`. Levels that are missing become dicts."""
    if not path:
        return part
    if isinstance(tree, tuple):
        return tuple(with_part(item, path[1:], part) if i == path[0] else item for i, item in enumerate(tree))
    tree = {} if tree is None else tree
    return {**tree, path[0]: with_part(tree.get(path[0]), path[1:], part)}


def with_entry(space: gym.Space, key: str, entry: gym.Space) -> tuple[Dict, bool]:
    """(a Dict of the observation and `entry`, whether the observation moved under "observation")."""
    nests = not isinstance(space, gym.Dict) or isinstance(space, MaskedBox)
    parts = {"observation": space} if nests else dict(space.spaces)  # type: ignore[attr-defined]
    if not isinstance(key, str) or key in parts:
        raise ValueError(f"the key must be a name that the observation does not have yet, got {key!r}")
    return Dict({**parts, key: entry}), nests
