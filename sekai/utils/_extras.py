"""Optional packages."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an ImportError that names the extra of sekai's that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{module} is needed for this and could not be imported ({error}); "
            f"install the extra sekai[{extra}] with `pip install '.[{extra}]'` in sekai's source folder",
            name=module,
        ) from error
