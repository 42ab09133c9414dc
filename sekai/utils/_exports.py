"""A package's public names, listed once in its `__init__.pyi` and imported on first use."""

import ast
import importlib
import sys
from collections.abc import Callable
from pathlib import Path


def lazy_exports(package: str) -> tuple[Callable[[str], object], Callable[[], list[str]], list[str]]:
    """The `__getattr__`, `__dir__` and `__all__` of `package`. `__all__` leaves out its submodules."""
    namespace = vars(sys.modules[package])
    homes = _homes_in(Path(namespace["__file__"]).with_suffix(".pyi"))

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module, attribute = homes[name]
        if module == package:
            return importlib.import_module(f"{package}.{name}")
        namespace[name] = getattr(importlib.import_module(module), attribute)
        return namespace[name]

    public = sorted(name for name, (module, _) in homes.items() if module != package)
    return find, lambda: sorted({*namespace, *homes}), public


def _homes_in(stub: Path) -> dict[str, tuple[str, str]]:
    """(module, name in it) for each `from module import name as name` and each `name = module.Other`."""
    homes: dict[str, tuple[str, str]] = {}
    for line in ast.parse(stub.read_bytes()).body:
        if isinstance(line, ast.ImportFrom):
            homes |= {alias.name: (str(line.module), alias.name) for alias in line.names}
        elif isinstance(line, ast.Assign):
            module, _, attribute = ast.unparse(line.value).rpartition(".")
            homes[ast.unparse(line.targets[0])] = module, attribute
    return homes
