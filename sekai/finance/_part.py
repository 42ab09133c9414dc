"""What models, costs, rewards and samplers have in common."""

import inspect
from typing import Any

import numpy as np


class Part:
    """A piece of a market. The attributes that are named after its constructor's arguments describe it."""

    def _identity(self) -> dict[str, Any]:
        arguments = inspect.signature(type(self).__init__).parameters
        return {name: vars(self)[name] for name in arguments if name in vars(self)}

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={_brief(value)}" for name, value in self._identity().items())
        return f"{type(self).__name__}({shown})"


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.size <= 12 else f"<array {value.shape}>"
    return repr(value)
