"""Subclasses of Gymnasium's spaces, with masked sampling."""

from sekai.spaces import space_utils
from sekai.spaces._box import Box
from sekai.spaces._composite import Dict, Sequence, Tuple
from sekai.spaces._discrete import Discrete, MultiBinary, MultiDiscrete
from sekai.spaces._masked_box import MaskedBox
from sekai.spaces._space import Space

__all__ = [
    "Box",
    "Dict",
    "Discrete",
    "MaskedBox",
    "MultiBinary",
    "MultiDiscrete",
    "Sequence",
    "Space",
    "Tuple",
    "space_utils",
]
