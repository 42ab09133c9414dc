"""Assigning a market's parameter on a bridge to another library."""

from typing import Any

from sekai.core._assignments import PassesAssignments


class PassesParameters(PassesAssignments):
    """Only a market's parameters go inside, as the other library sets names that sekai's envs have too."""

    _held_as = "sekai_env"  # the attribute that holds the env

    def _inner_has(self, name: str) -> bool:
        env = vars(self).get(self._held_as)
        if env is None or getattr(env, "closed", False) or not env.has_attr("_parameter_names"):
            return False
        return name in self._get_inner("_parameter_names")

    def _get_inner(self, name: str) -> Any:
        env = vars(self)[self._held_as]
        return env.get_attr(name)[0] if env._kind == "vec" else env.get_attr(name)

    def _set_inner(self, name: str, value: Any) -> None:
        env = vars(self)[self._held_as]
        env.set_attr(name, [value] * env.num_envs if env._kind == "vec" else value)

    def _warn_of_unknown(self, name: str) -> None:
        """The other library may give any name a meaning."""
