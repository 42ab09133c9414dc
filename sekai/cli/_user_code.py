"""Importing the modules and files that a command line names."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from sekai.cli._arguments import UsageError


def import_module(source: str) -> ModuleType:
    """A module by its name, or by the path of its file if that ends in ".py"."""
    is_path = source.endswith(".py")
    if is_path and not Path(source).is_file():
        raise UsageError(f"there is no file {source}")
    # `python -m sekai` finds modules in the working directory, so the installed script does too.
    _search_first(os.getcwd())
    try:
        return _import_file(Path(source).resolve()) if is_path else importlib.import_module(source)
    except (Exception, SystemExit) as error:  # a script that parses its own arguments exits
        raise UsageError(f"cannot import {source!r}: {type(error).__name__}: {error}") from error


def _import_file(path: Path) -> ModuleType:
    name = path.stem.replace(".", "_")
    while name in sys.modules:
        loaded = getattr(sys.modules[name], "__file__", None)
        if loaded is not None and Path(loaded).resolve() == path:
            return sys.modules[name]
        name += "_"  # two runs' folders may each hold a policy.py
    _search_first(str(path.parent))  # as for a script, so that it can import the files beside it
    found = importlib.util.spec_from_file_location(name, path)
    assert found is not None and found.loader is not None  # since the path ends in .py
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    try:
        found.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _search_first(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)
