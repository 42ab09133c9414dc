"""The commands `info` and `check`."""

import dataclasses
import inspect
from argparse import Namespace
from typing import Any

from sekai import registry
from sekai.checker import check_env
from sekai.cli._arguments import env_maker
from sekai.cli._list import as_text, print_table
from sekai.core import EnvSpec
from sekai.registry._entries import load_entry_point
from sekai.single import DynamicsEnv

_WIDEST_VALUE = 80  # characters


def info(args: Namespace) -> int:
    with env_maker(args, registry.make)() as env:
        made = env.spec
        shown = {field.name: getattr(made, field.name) for field in dataclasses.fields(EnvSpec)}
        shown |= {name: getattr(env, name) for name in ("observation_space", "action_space", "metadata")}
    print_table([(name, text) for name, value in shown.items() if (text := as_text(value))])
    if rows := _parameter_rows(registry.spec(made.id), made.kwargs):
        any_given = any(given for _, _, given in rows)
        print_table([("parameter", "default", "given" if any_given else ""), *rows])
    return 0


def check(args: Namespace) -> int:
    with env_maker(args, registry.make)() as env:
        findings = check_env(env, n_steps=args.steps, check_determinism=args.determinism)
    errors = sum(finding.startswith("ERROR") for finding in findings)
    failed = bool(errors or (args.strict and findings))
    counts = f"{errors} error(s), {len(findings) - errors} warning(s)" if findings else "OK"
    print(*findings, f"{args.id} {'failed' if failed else 'passed'}: {counts}", sep="\n")
    return int(failed)


def _parameter_rows(registered: EnvSpec, used: dict[str, Any]) -> list[tuple[str, str, str]]:
    """(name, default, the value given where it differs) for each parameter."""
    entry = load_entry_point(registered.entry_point)
    defaults = _defaults(entry)
    if isinstance(entry, type) and issubclass(entry, DynamicsEnv):
        defaults.pop("compile", None)  # it says how the market runs, and is none of its parameters
    defaults |= {name: repr(value) for name, value in registered.kwargs.items()}
    given = {name: repr(value) for name, value in used.items()}
    rows = []
    # An entry point with **kwargs takes names that its signature lacks.
    for name in defaults | given:
        default = defaults.get(name, "(unknown)")
        is_default = name not in given or given[name] == default
        rows.append((f"  {name}", _short(default), "" if is_default else _short(given[name])))
    return rows


def _defaults(entry_point: Any) -> dict[str, str]:
    """The default of each parameter, as text."""
    defaults = {
        name: "(required)" if parameter.default is parameter.empty else repr(parameter.default)
        for name, parameter in inspect.signature(entry_point).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    if dataclasses.is_dataclass(entry_point):  # whose signature shows only that there is a factory
        for field in dataclasses.fields(entry_point):
            if field.name in defaults and field.default_factory is not dataclasses.MISSING:
                defaults[field.name] = repr(field.default_factory())
    return defaults


def _short(text: str) -> str:
    one_line = " ".join(text.split())
    return one_line if len(one_line) <= _WIDEST_VALUE else f"{one_line[: _WIDEST_VALUE - 3]}..."
