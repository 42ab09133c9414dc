"""The command `evaluate`."""

import argparse
import sys
from pathlib import Path
from typing import Any

import pandas as pd

import sekai
from sekai.cli._arguments import UsageError, env_maker, read_data
from sekai.cli._comparing import (
    check_plot,
    chosen_baseline,
    load_policies,
    report,
    short_name,
    with_own_policies,
)
from sekai.evaluation._desk import has_a_desk
from sekai.evaluation._seating import agents_of, seated
from sekai.utils._files import replacing

_LARGEST_BATCH = 4096
# A market that runs on the host loops in Python, and so takes far longer.
_EPISODES, _LOOPING_EPISODES = 1000, 100


def evaluate(args: argparse.Namespace) -> int:
    check_plot(args.plot)
    own = load_policies(args.policies)  # first, as their modules may register the env
    make = env_maker(args, sekai.make_tensor)
    episodes = args.episodes
    if episodes is None:
        with make(num_envs=1) as one:
            episodes = _LOOPING_EPISODES if one.unwrapped.dynamics.on_host else _EPISODES
    with make(num_envs=min(episodes, _LARGEST_BATCH), device=args.device, info=False) as env:
        _check_fills(args.fills, env)
        asked_for = _execution_baselines(args, env)
        if n_agents := agents_of(env):
            policies = built_in = _traders(own, env, n_agents)
        else:
            built_in = sekai.baselines.for_env(env) | asked_for
            policies = with_own_policies(built_in, own)
        result = sekai.evaluate(
            env,
            policies,
            episodes=episodes,
            seed=args.seed,
            baseline=chosen_baseline(args.baseline, built_in, policies),
            risk_free=args.risk_free,
            progress=sys.stderr.isatty(),
        )
    report(result, args)
    if args.fills is not None:
        _save_fills(result, args.fills)
    return 0


def _execution_baselines(args: argparse.Namespace, env: Any) -> dict[str, Any]:
    """Those of `--profile` and `--participation`."""
    policies = {}
    try:
        if args.profile is not None:
            profile = read_data("profile", args.profile, dict(args.reading), {})
            policies["vwap"] = sekai.baselines.vwap(profile)
        if args.participation is not None:
            policies["participation"] = sekai.baselines.participation(args.participation)
        for policy in policies.values():
            policy._check(env)
    except ValueError as error:
        raise UsageError(str(error)) from error
    return policies


def _check_fills(file: str | None, env: Any) -> None:
    """Refuse fills that could not be saved, before the work and not after."""
    if file is not None and not has_a_desk(env):
        raise UsageError("--fills is for a market in a recorded book")
    if file is not None and not Path(file).parent.is_dir():
        raise UsageError(f"--fills: there is no folder {Path(file).parent}")


def _save_fills(result: Any, file: str) -> None:
    try:
        fills = pd.concat({name: result.fills(name) for name in result.returns}, names=["policy"])
        with replacing(file) as draft:
            fills.droplevel(1).to_csv(draft)
    except (OSError, ValueError) as error:
        raise UsageError(f"--fills: {error}") from error


def _traders(own: list[tuple[str, Any]], env: Any, n_agents: int) -> dict[str, Any]:
    """The user's policies in the first seats, and the market's main baseline in the others."""
    if len(own) > n_agents:
        raise UsageError(f"--policy is given {len(own)} times, but the env has {n_agents} traders")
    traders = list(seated(None, env, n_agents).items())
    for seat, (reference, policy) in enumerate(own):
        traders[seat] = (f"{traders[seat][0]}:{short_name(reference)}", policy)
    return dict(traders)
