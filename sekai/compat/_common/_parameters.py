"""Assigning a market's parameter on a bridge to another library."""

from typing import Any

from sekai.core._assignments import PassesAssignments
from sekai.core._env import attribute_of


class PassesParameters(PassesAssignments):
    """Only a market's parameters go inside, as the other library sets names that sekai's envs have too."""

    _held_as = "sekai_env"  # the attribute that holds the env

    def _inner_has(self, name: str) -> bool:
        env = vars(self).get(self._held_as)
        is_open = env is not None and not getattr(env, "closed", False)
        return is_open and name in attribute_of(env, "_parameter_names", ())

    def _get_inner(self, name: str) -> Any:
        return attribute_of(vars(self)[self._held_as], name, None)

    def _set_inner(self, name: str, value: object) -> None:
        env = vars(self)[self._held_as]
        env.set_attr(name, [value] * env.num_envs if env._kind == "vec" else value)
