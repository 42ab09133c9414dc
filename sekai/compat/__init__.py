"""Bridges to other libraries. Each loads its library when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sekai.compat._common._spaces import space_from_gymnasium, space_to_gymnasium
    from sekai.compat._gymnasium import to_gymnasium
    from sekai.compat._gymnasium._from_gymnasium import from_gymnasium
    from sekai.compat._pettingzoo import to_pettingzoo
    from sekai.compat._sb3 import to_sb3
    from sekai.compat._torchrl._distributions import MaskedDirichlet, MaskedMultiCategorical
    from sekai.compat._torchrl._env import to_torchrl

__all__ = [
    "MaskedDirichlet",
    "MaskedMultiCategorical",
    "from_gymnasium",
    "space_from_gymnasium",
    "space_to_gymnasium",
    "to_gymnasium",
    "to_pettingzoo",
    "to_sb3",
    "to_torchrl",
]

_HOMES = {
    "MaskedDirichlet": "_torchrl._distributions",
    "MaskedMultiCategorical": "_torchrl._distributions",
    "from_gymnasium": "_gymnasium._from_gymnasium",
    "space_from_gymnasium": "_common._spaces",
    "space_to_gymnasium": "_common._spaces",
    "to_gymnasium": "_gymnasium",
    "to_pettingzoo": "_pettingzoo",
    "to_sb3": "_sb3",
    "to_torchrl": "_torchrl._env",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
