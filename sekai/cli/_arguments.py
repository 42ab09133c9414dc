"""The arguments that commands share, the modules that they name, and the error for a bad one."""

import argparse
import ast
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import sekai
from sekai.errors import EnvNotFound
from sekai.utils import _checks as check
from sekai.utils._warnings import warn


class UsageError(Exception):
    """A mistake on the command line."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def add_env_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="a registered id, such as Trading-v0")
    add_settings(parser, "--set", "settings", "an argument of the env: a Python literal, or else text")
    parser.add_argument("--prices", metavar="FILE", help="a file or folder of prices, for the env's data")
    parser.add_argument(
        "--book",
        action="append",
        metavar="FILE",
        help="a file or folder of order flow, for the env's data; repeat for more days or instruments",
    )
    add_settings(parser, "--read", "reading", "an option of read_prices or read_book, such as dayfirst=True")


def add_repeated(parser: argparse.ArgumentParser, *flags: str, meaning: str, **options: Any) -> None:
    """An option that gathers its values in a list."""
    parser.add_argument(*flags, action="append", default=[], help=f"{meaning}; may be repeated", **options)


def add_settings(parser: argparse.ArgumentParser, flag: str, dest: str, meaning: str) -> None:
    """An option that gathers (name, value) pairs."""
    add_repeated(parser, flag, dest=dest, metavar="NAME=VALUE", meaning=meaning, type=_setting)


def add_comparison_arguments(parser: argparse.ArgumentParser) -> None:
    own = "a policy of your own, as module:name or file.py:name"
    add_repeated(parser, "--policy", dest="policies", metavar="MODULE:NAME", meaning=own)
    parser.add_argument("--baseline", metavar="NAME", help="what differences are from (the first built-in)")
    parser.add_argument(
        "--risk-free",
        type=_rate,
        metavar="RATE",
        help="the annual rate that Sharpe ratios are above, such as 0.03 (the market's cash_rate)",
    )
    parser.add_argument("--plot", metavar="FILE", help="save a picture, such as out.png")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def env_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The env's arguments: those of `--set`, and `data` from `--prices` or `--book`."""
    settings = dict(args.settings)
    if (flag := _data_flag(args)) is not None:
        if settings.keys() & {"data", "prices"}:
            raise UsageError(f"--{flag} takes the place of --set data and --set prices; give only one")
        settings["data"] = read_data(flag, getattr(args, flag), dict(args.reading), settings)
    elif args.reading:
        raise UsageError("--read needs --prices or --book")
    return settings


def env_maker(args: argparse.Namespace, factory: Callable[..., Any]) -> Callable[..., Any]:
    """`make`, `make_vec` or `make_tensor` for the env that `add_env_arguments` describes."""
    settings, flag = env_settings(args), _data_flag(args)
    if flag == "prices" and args.id == "Market-v0":
        settings.setdefault("gaps", "halt")  # as in a backtest

    def make(**options: Any) -> Any:
        if taken := sorted(settings.keys() & options.keys()):
            raise UsageError(f"{args.command} sets {taken[0]} itself, so --set cannot")
        try:
            return factory(args.id, **options, **settings)
        except (EnvNotFound, TypeError, ValueError) as error:
            if flag is not None and "keyword argument 'data'" in str(error):
                raise UsageError(f"{args.id} takes no {flag}") from error
            raise UsageError(str(error)) from error

    return make


def whole(least: int, most: int | None = None) -> Callable[[str], int]:
    """An argument type for whole numbers from `least` up to `most`."""

    def read(text: str) -> int:
        if not text.replace("_", "").isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} up, got {text!r}")
        if most is not None and int(text) > most:
            raise argparse.ArgumentTypeError(f"must be at most {most:,}, got {text}")
        return int(text)

    return read


def _data_flag(args: argparse.Namespace) -> str | None:
    given = [flag for flag in ("prices", "book") if getattr(args, flag, None) is not None]
    if len(given) > 1:
        raise UsageError("give --prices or --book, not both")
    return given[0] if given else None


def read_data(flag: str, source: Any, options: dict[str, Any], settings: dict[str, Any]) -> Any:
    """The prices or the order flow that the option `flag` names, for an env with these `settings`."""
    for name in ("names", "fields"):
        if isinstance(options.get(name), str):
            options[name] = options[name].split(",")
    try:
        if flag != "prices":
            books = sekai.finance.read_books(source, **options)
            return books[0] if len(books) == 1 else books
        if needed := _needed_fields(settings):
            options["fields"] = sorted({*check.names("fields", options.get("fields")), *needed})
        if settings.keys() & {"stop_loss", "take_profit", "maintenance_margin"}:
            return _read_bars(source, options)
        return sekai.finance.read_prices(source, **options)
    except (ImportError, OSError, TypeError, ValueError) as error:
        raise UsageError(f"--{flag}: {error}") from error


def _read_bars(source: str, options: dict[str, Any]) -> Any:
    """The prices with what they have of opens, highs and lows; with a warning if they have only closes."""
    asked, errors = check.names("fields", options.get("fields")), []
    for parts in (("open", "high", "low"), ("high", "low"), ("open",)):
        with_bars: dict[str, Any] = options | {"fields": sorted({*asked, *parts})}
        try:
            return sekai.finance.read_prices(source, **with_bars)
        except ValueError as error:
            errors.append(error)
    data = sekai.finance.read_prices(source, **options)
    warn(f"stops and margin see only the closes, as the bars could not be read: {errors[0]}")
    return data


def _needed_fields(settings: dict[str, Any]) -> list[str]:
    """The fields of the prices that the market's parameters call for."""
    needed = ["open"] if settings.get("fill") == "next_open" else []
    for name in ("funding", "features"):
        needed += check.names(name, settings.get(name))
    return needed


def _rate(text: str) -> float:
    try:
        return check.real("rate", float(text))
    except ValueError:
        message = f"must be a fraction a year, such as 0.03 for 3%, got {text!r}"
        raise argparse.ArgumentTypeError(message) from None


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"must have the form NAME=VALUE, got {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, TypeError, ValueError):
        return name, value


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
