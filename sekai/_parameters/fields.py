"""Dataclass fields that say how their values are validated."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from sekai._parameters.values import checked


def parameter(default: object, validate: Callable[..., Any], **limits: Any) -> Any:
    """A field that `validate_fields` cleans with `validate(name, value, **limits)`.

    One whose default is None is optional, and may stay None.
    """
    validate = functools.partial(checked, validate, **limits)
    return dataclasses.field(default=default, metadata={"validate": validate})


def validate_fields(part: object) -> None:
    """Give each `parameter` of the dataclass `part` its clean value, or raise a ValueError that names it."""
    fields: dict[str, dataclasses.Field] = {}
    for base in filter(dataclasses.is_dataclass, reversed(type(part).__mro__)):
        # A subclass that only gives a field another default keeps its check.
        fields |= {field.name: field for field in dataclasses.fields(base) if "validate" in field.metadata}
    for name, field in fields.items():
        value = getattr(part, name)
        if value is not None or field.default is not None:
            vars(part)[name] = field.metadata["validate"](name, value)
