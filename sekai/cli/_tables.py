"""Columns of text."""

from collections.abc import Sequence
from typing import Any

from sekai.utils._text import printable


def as_text(value: Any) -> str:
    """A class or function as "module:Name", and anything else as it prints."""
    return f"{value.__module__}:{value.__qualname__}" if hasattr(value, "__qualname__") else str(value)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print the rows in aligned columns, leaving out a column that is empty."""
    columns = [list(map(printable, column)) for column in zip(*rows, strict=True) if any(column)]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        print("  ".join(map(str.ljust, row, widths)).rstrip())
