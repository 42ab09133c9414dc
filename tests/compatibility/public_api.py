"""The names that the user docs show, with their signatures.

`python -m tests.compatibility.public_api` stores them.
"""

import argparse
import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import torch

import sekai
from sekai.baselines._classic import Adjustable
from sekai.cli._main import _parser

STORED = Path(__file__).with_name("public_api.txt")
OPERATORS = {
    f"__{name}__"
    for name in (
        *("call", "len", "iter", "contains", "getitem", "setitem", "bool", "float", "enter", "exit"),
        *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "neg"),
    )
}


def describe():
    """One line for each fact, with nothing that depends on the version of Python or of a library."""
    homes, exported = {}, []
    for module in sorted(public_modules(sekai), key=lambda module: module.__name__):
        for name in sorted(getattr(module, "__all__", ())):
            exported.append((f"{module.__name__}.{name}", getattr(module, name)))
            homes.setdefault(id(exported[-1][1]), exported[-1][0])
    lines = []
    for path, value in exported:
        if not callable(value):
            lines.append(path)
        elif homes[id(value)] != path:
            lines.append(f"{path} is {homes[id(value)]}")
        elif inspect.isclass(value) and is_ours(value):
            lines += describe_class(path, value, homes)
        else:
            lines.append(path + signature(value) if is_ours(value) else path)
            if isinstance(value, Adjustable):  # it is also called with settings
                lines.append(path + signature(value._make))
    shown = documented_words()
    lines = [line for line in lines if set(subject(line)) <= shown]
    return [*lines, *describe_markets(), *describe_command("sekai", _parser())]


def documented_words():
    """Every name in the code that the user docs show."""
    root = Path(__file__).parents[2]
    pages = [root / "README.md", *root.glob("docs/*.md")]
    texts = [
        page.read_text(encoding="utf-8") for page in pages if page.stem not in ("architecture", "changelog")
    ]
    code = re.findall(r"```.*?```|`[^`]+`", "\n".join(texts), flags=re.DOTALL)
    return set(re.findall(r"\w+", " ".join(code))) | OPERATORS


def subject(line):
    """The parts of the dotted name that a line is about."""
    return re.match(r"[\w.]+", line.removeprefix("class "))[0].split(".")


def public_modules(package):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", ())):
        if not found.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] == "sekai"


def describe_class(path, cls, homes):
    """What a private base defines counts as the class's own; a public base has its own lines."""
    ours = [base for base in cls.__mro__ if is_ours(base)]
    public = [base for base in ours[1:] if id(base) in homes]
    foreign = {base for one in ours for base in one.__bases__ if not is_ours(base)}
    bases = {homes[id(base)] for base in public} | {
        f"{base.__module__.partition('.')[0]}.{base.__name__}"
        for base in foreign
        if base.__name__ not in ("object", "ABC", "Generic", "Protocol")
    }
    yield f"class {path}{constructor(cls)}"
    if bases:
        yield f"{path} extends {', '.join(sorted(bases))}"
    inherited = {name: kind for base in reversed(public) for name, kind in members(base).items()}
    yield from (
        f"{path}.{name}{kind}" for name, kind in sorted(members(cls).items()) if inherited.get(name) != kind
    )


def constructor(cls):
    if issubclass(cls, enum.Enum):
        return ""
    if hasattr(cls, "_market") and hasattr(cls, "_front"):  # `describe_markets` lists the parameters
        market = inspect.signature(cls._market).parameters.values()
        return signature(cls, without=[one.name for one in market if one.kind is one.KEYWORD_ONLY])
    for base in cls.__mro__[:-1]:
        if base.__name__ not in ("Generic", "Protocol"):
            for name in {"__init__", "__new__"} & set(vars(base)):
                return signature(getattr(base, name), skip=1) if is_ours(base) else "(...)"
    return "()"


def members(cls):
    found = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        found = dict.fromkeys(inspect.get_annotations(base), "") | found
        found |= {name: member(value) for name, value in vars(base).items() if is_public(name)}
    return {name: kind for name, kind in found.items() if is_public(name)}


def is_public(name):
    return name in OPERATORS or not name.startswith("_")


def member(value):
    """What follows a member's name. A property that can be set looks like any other attribute."""
    if isinstance(value, property):
        return "" if value.fset else " read-only"
    if isinstance(value, classmethod | staticmethod):
        return signature(value.__func__, skip=int(isinstance(value, classmethod))) + " on the class"
    if not inspect.isfunction(value):
        return ""
    return signature(value, skip=1) + (" abstract" if getattr(value, "__isabstractmethod__", False) else "")


def signature(function, skip=0, without=()):
    parameters = inspect.signature(function).parameters.values()
    kept = [one for one in parameters if one.name not in without and not is_private_keyword(one)]
    return str(inspect.Signature([bare(one) for one in kept[skip:]]))


def is_private_keyword(parameter):
    return parameter.kind is parameter.KEYWORD_ONLY and parameter.name.startswith("_")


class Verbatim(str):
    __repr__ = str.__str__


def bare(parameter):
    default = parameter.default if parameter.default is parameter.empty else Verbatim(show(parameter.default))
    return parameter.replace(annotation=parameter.empty, default=default)


def show(value):
    if value is None or type(value) in (bool, int, float, str, torch.dtype):
        return repr(value)
    if type(value) in (tuple, list):
        return repr(type(value)(Verbatim(show(item)) for item in value))
    return value.name if isinstance(value, enum.Enum) else getattr(value, "__name__", "<object>")


def describe_markets():
    for spec in sorted(sekai.all_specs(), key=lambda spec: spec.id):
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith("sekai."):
            market = pkgutil.resolve_name(spec.tensor_entry_point)._market
            yield f"market {spec.id} is {spec.entry_point}"
            parameters = inspect.signature(market).parameters.values()
            yield from sorted(f"market {spec.id} takes {bare(one)}" for one in parameters)
            yield from sorted(f"market {spec.id} shows {name}" for name in (*market.exposed, *market.aliases))


def describe_command(path, parser):
    yield f"command {path}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in sorted(action.choices.items()):
                yield from describe_command(f"{path} {name}", command)
        elif not isinstance(action, argparse._HelpAction):
            words = [f"command {path}", "|".join(action.option_strings) or f"<{action.dest}>"]
            if action.option_strings and action.nargs != 0:
                words += ["|".join(action.choices or ["VALUE"]), f"default={show(action.default)}"]
            yield " ".join(words)


if __name__ == "__main__":
    STORED.write_text("\n".join(describe()) + "\n")
