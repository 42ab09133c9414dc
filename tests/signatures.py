"""Compare what the manual writes as `name(arguments)` with the code's own signatures."""

import ast
import inspect
import re
from collections import defaultdict
from functools import cache
from inspect import Parameter

import sekai
from sekai.baselines._classic import Adjustable
from tests.compatibility.public_api import is_ours, public_modules

GATHERING = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def mentions(page):
    """The `(name, arguments)` of each span in backticks that is one call or signature and nothing else."""
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", text)]
    found = [re.fullmatch(r"([\w.]+)\(((?:[^()]|\([^()]*\))*)\)", span) for span in spans]
    return [match.groups() for match in found if match]


@cache
def _public_callables():
    """Each public function, class and method, under its bare name and under `Owner.name`."""
    found = defaultdict(list)
    for module in public_modules(sekai):
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            if isinstance(value, Adjustable):  # the manual shows its settings, not its call as a policy
                value = value._make
            if callable(value):
                found[name].append(value)
            if inspect.isclass(value):
                for member, method in inspect.getmembers(value, _is_method):
                    if is_ours(method):
                        found[member].append(method)
                        found[f"{name}.{member}"].append(method)
    return dict(found)


def _is_method(member):
    return inspect.isfunction(member) or inspect.ismethod(member)


def signatures_named(name):
    """The signature of everything public that `name` may mean, without `self`."""
    known, words = _public_callables(), name.split(".")
    meant = known.get(".".join(words[-2:])) or known.get(words[-1], [])
    return [
        inspect.Signature([one for one in inspect.signature(value).parameters.values() if one.name != "self"])
        for value in meant
    ]


def as_signature(arguments):
    """The parameters that `arguments` declares, or None if it is a call, as `seed=s` and `100.0` are."""
    try:
        function = eval(f"lambda {arguments.removesuffix(', ...')}: None", {"__builtins__": {}})
    except (SyntaxError, NameError):
        return None
    return list(inspect.signature(function).parameters.values())


def agrees(arguments, real):
    """Whether `arguments` is true of the signature `real`, as a declaration or else as a call."""
    shown = as_signature(arguments)
    if shown is None:
        return _binds(arguments, real)
    # The manual may leave out keyword-only parameters, and the last of the positional ones.
    names = [one.name for one in shown]
    kept = [one for one in real.parameters.values() if one.name in names]
    positional = [one.name for one in kept if one.kind is Parameter.POSITIONAL_OR_KEYWORD]
    required = [
        one.name for one in real.parameters.values() if one.default is one.empty and one.kind not in GATHERING
    ]
    return (
        [_described(one) for one in shown] == [_described(one) for one in kept]
        and positional == list(real.parameters)[: len(positional)]
        and (not shown or arguments.endswith("...") or set(required) <= set(names))
    )


def _described(parameter):
    return parameter.name, parameter.kind, parameter.default


def _binds(arguments, real):
    try:
        call = ast.parse(f"f({arguments})", mode="eval").body
        real.bind_partial(*call.args, **{keyword.arg: keyword.value for keyword in call.keywords})
    except (SyntaxError, TypeError):
        return False
    return True
