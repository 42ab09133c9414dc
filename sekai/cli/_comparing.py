"""What the commands that compare policies share: the user's policies, and the table, JSON and picture."""

import functools
import inspect
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from sekai.cli._arguments import UsageError, import_module
from sekai.evaluation._policies import named_policies
from sekai.plots._style import matplotlib
from sekai.utils._acting import takes_env
from sekai.utils._files import replacing


def load_policies(references: list[str]) -> list[tuple[str, Any]]:
    """Each value of `--policy`, with the policy that it names."""
    return [(reference, _load_policy(reference)) for reference in references]


def short_name(reference: str) -> str:
    """The name in "module:name"."""
    return reference.rpartition(":")[2]


def with_own_policies(built_in: dict[str, Any], own: list[tuple[str, Any]]) -> dict[str, Any]:
    """Each of `own` under its name, or as "module:name" where two share a name, and then `built_in`.

    The user's come first, so that one which raises an error does so before the others have been waited for.
    """
    names = [*built_in, *map(short_name, dict(own))]
    policies = {}
    for reference, policy in own:
        name = short_name(reference)
        policies[name if names.count(name) == 1 else reference] = policy
    return policies | built_in


def chosen_baseline(asked: str | None, built_in: dict[str, Any], policies: dict[str, Any]) -> str:
    """The one of `policies` that was asked for, or else the first of `built_in`."""
    if asked is not None and asked not in policies:
        raise UsageError(f"--baseline must be one of {', '.join(policies)}, got {asked!r}")
    return next(iter(built_in)) if asked is None else asked


def check_plot(file: str | None) -> None:
    """Refuse a picture that could not be saved, before the work and not after."""
    if file is None:
        return
    path = Path(file)
    try:
        formats = matplotlib("backend_bases").FigureCanvasBase.get_supported_filetypes()
    except ImportError as error:
        raise UsageError(f"--plot: {error}") from error
    if path.suffix[1:].lower() not in formats:
        raise UsageError(f"--plot: {path} must end in one of .{', .'.join(formats)}")
    if not path.parent.is_dir():
        raise UsageError(f"--plot: there is no folder {path.parent}")


def report(result: Any, args: Namespace) -> None:
    """Print a table or JSON, and save a picture if asked to."""
    print(json.dumps(result.to_dict(), indent=2) if args.json else result)
    if args.plot is not None:
        try:
            with replacing(args.plot) as draft:
                result.plot().savefig(draft)
        except OSError as error:
            raise UsageError(f"--plot: {error}") from error


def _load_policy(reference: str) -> Any:
    """The policy that "module:name" or "file.py:name" refers to. The name may have dots."""
    source, _, name = reference.rpartition(":")
    if not (source and name):
        raise UsageError(f"--policy must have the form module:name or file.py:name, got {reference!r}")
    try:
        policy = functools.reduce(getattr, name.split("."), import_module(source))
        named_policies({reference: policy})
    except AttributeError as error:
        raise UsageError(f"--policy: {source} has no {name!r}") from error
    except (UsageError, ValueError) as error:
        raise UsageError(f"--policy: {error}") from error
    if isinstance(policy, type):
        raise UsageError(f"--policy: {reference} is a class; name an instance of it")
    if inspect.isroutine(policy) and takes_env(policy):
        try:
            inspect.signature(policy).bind("env", "observation")
        except TypeError:
            raise UsageError(
                f"--policy: {reference} must take (observation) or (env, observation), "
                f"but it takes {inspect.signature(policy)}"
            ) from None
    return policy
