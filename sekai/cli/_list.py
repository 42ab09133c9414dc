"""The command `list`, which imports no torch for the built-in markets."""

from argparse import Namespace

from sekai.cli._tables import as_text, print_table
from sekai.core import EnvSpec
from sekai.registry._entries import all_specs, obstacle_to_native


def list_envs(args: Namespace) -> int:
    print_table(
        [
            (
                spec.id,
                "no TimeLimit" if spec.max_episode_steps is None else f"{spec.max_episode_steps} steps",
                as_text(spec.entry_point),
                " ".join(spec.description.split()),
                "[native vec]" if _is_native(spec) else "",
            )
            for spec in sorted(all_specs(), key=lambda spec: spec.id)
            if args.namespace in (None, spec.namespace)
        ]
    )
    return 0


def _is_native(spec: EnvSpec) -> bool:
    try:
        return obstacle_to_native(spec) is None
    except (ImportError, AttributeError):  # one broken entry point must not hide the rest of the list
        return False
