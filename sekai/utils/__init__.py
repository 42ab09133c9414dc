"""Small tools that know nothing of markets."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    # `masking` imports torch, so `sekai.utils.masking` is loaded on first use.
    if name == "masking":
        return importlib.import_module("sekai.utils.masking")
    raise AttributeError(f"module 'sekai.utils' has no attribute {name!r}")
