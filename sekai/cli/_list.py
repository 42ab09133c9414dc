"""The command `list`, which imports no torch for the built-in markets, and its columns of text."""

from argparse import Namespace
from collections.abc import Sequence

from sekai.core import EnvSpec
from sekai.registry._entries import all_specs, obstacle_to_native
from sekai.utils._text import printable


def list_envs(args: Namespace) -> int:
    print_table(
        [
            (
                spec.id,
                "no TimeLimit" if spec.max_episode_steps is None else f"{spec.max_episode_steps} steps",
                as_text(spec.entry_point),
                " ".join(spec.description.split()),
                "[native vec]" if _is_native(spec) else "",
            )
            for spec in sorted(all_specs(), key=lambda spec: spec.id)
            if args.namespace in (None, spec.namespace)
        ]
    )
    return 0


def _is_native(spec: EnvSpec) -> bool:
    try:
        return obstacle_to_native(spec) is None
    except (ImportError, AttributeError):  # one broken entry point must not hide the rest of the list
        return False


def as_text(value: object) -> str:
    """A class or function as "module:Name", and anything else as it prints."""
    return f"{value.__module__}:{value.__qualname__}" if hasattr(value, "__qualname__") else str(value)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print the rows in aligned columns, leaving out a column that is empty."""
    columns = [list(map(printable, column)) for column in zip(*rows, strict=True) if any(column)]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        print("  ".join(map(str.ljust, row, widths)).rstrip())
