"""Assigning a market's parameter on a bridge to another library."""

from sekai.core._assignments import PassesAssignments


class PassesParameters(PassesAssignments):
    """Only a market's parameters go inside, as the other library sets names that sekai's envs have too."""

    _held_as = "sekai_env"

    def _inner_has(self, name: str) -> bool:
        is_market = self._held_as in vars(self) and super()._inner_has("_parameter_names")
        return is_market and name in self._get_inner("_parameter_names")
