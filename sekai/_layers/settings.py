"""The arguments of a wrapper, shown as attributes."""

from typing import Any


class Setting:
    """Reads the attribute of that name from the wrapper's layer, whose spaces and graphs depend on it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        return self if wrapper is None else getattr(wrapper._layer, self._name)

    def __set__(self, wrapper: Any, value: Any) -> None:
        raise AttributeError(f"{self._name} is read-only; make a new {type(wrapper).__name__} to change it")


class FrameStackSettings:
    num_stack = Setting()
    padding = Setting()


class TimeAwareSettings:
    normalize_time = Setting()
    dict_key = Setting()


class MaskSettings:
    key = Setting()


class ParameterSettings:
    parameter_names = Setting()
    dict_key = Setting()
