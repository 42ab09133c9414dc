"""The commands `list`, `info` and `check`."""

import dataclasses
from argparse import Namespace
from typing import Any

from sekai.checker import check_env
from sekai.cli._arguments import env_maker
from sekai.core import EnvSpec
from sekai.registry import all_specs, make, obstacle_to_native


def list_envs(args: Namespace) -> int:
    _print_table(
        [
            (
                spec.id,
                "no TimeLimit" if spec.max_episode_steps is None else f"{spec.max_episode_steps} steps",
                _text(spec.entry_point),
                "[native vec]" if _is_native(spec) else "",
            )
            for spec in sorted(all_specs(), key=lambda spec: spec.id)
            if args.namespace in (None, spec.namespace)
        ]
    )
    return 0


def info(args: Namespace) -> int:
    with env_maker(args, make)() as env:
        shown = {field.name: getattr(env.spec, field.name) for field in dataclasses.fields(EnvSpec)}
        shown |= {name: getattr(env, name) for name in ("observation_space", "action_space", "metadata")}
    _print_table([(name, _text(value)) for name, value in shown.items()])
    return 0


def check(args: Namespace) -> int:
    with env_maker(args, make)() as env:
        findings = check_env(env, n_steps=args.steps, check_determinism=args.determinism)
    errors = sum(finding.startswith("ERROR") for finding in findings)
    failed = bool(errors or (args.strict and findings))
    counts = f"{errors} error(s), {len(findings) - errors} warning(s)" if findings else "OK"
    print(*findings, f"{args.id} {'failed' if failed else 'passed'}: {counts}", sep="\n")
    return int(failed)


def _is_native(spec: EnvSpec) -> bool:
    try:
        return obstacle_to_native(spec) is None
    except (ImportError, AttributeError):  # one broken entry point must not hide the rest of the list
        return False


def _text(value: Any) -> str:
    return f"{value.__module__}:{value.__qualname__}" if hasattr(value, "__qualname__") else str(value)


def _print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
