"""What models, costs, rewards and samplers have in common."""

from typing import Any

from sekai._parameters.values import brief, own_arguments
from sekai._tensors.portable import is_built_in


class Part:
    """A piece of a market. The attributes that are named after its constructor's arguments describe it."""

    _holds_parameters = True

    def _identity(self) -> dict[str, Any]:
        return own_arguments(self)

    def __setattr__(self, name: str, value: object) -> None:
        # Envs run on what was derived from the arguments, so a change would be ignored or half obeyed.
        is_set = not name.startswith("_") and name in vars(self)
        if is_set and is_built_in(type(self)) and name in self._identity():
            raise AttributeError(f"{name} is read-only; make a new {type(self).__name__} to change it")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={brief(value)}" for name, value in self._identity().items())
        return f"{type(self).__name__}({shown})"
