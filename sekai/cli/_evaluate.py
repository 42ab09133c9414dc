"""The command `evaluate`."""

import argparse
import sys
from typing import Any

import sekai
from sekai.cli._arguments import UsageError, env_maker
from sekai.cli._comparing import (
    check_plot,
    chosen_baseline,
    load_policies,
    report,
    short_name,
    with_own_policies,
)
from sekai.evaluation._seating import agents_of, seated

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
        if n_agents := agents_of(env):
            policies = built_in = _traders(own, env, n_agents)
        else:
            built_in = sekai.baselines.for_env(env)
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
    return 0


def _traders(own: list[tuple[str, Any]], env: Any, n_agents: int) -> dict[str, Any]:
    """The user's policies in the first seats, and the market's main baseline in the others."""
    if len(own) > n_agents:
        raise UsageError(f"--policy is given {len(own)} times, but the env has {n_agents} traders")
    traders = list(seated(None, env, n_agents).items())
    for seat, (reference, policy) in enumerate(own):
        traders[seat] = (f"{traders[seat][0]}:{short_name(reference)}", policy)
    return dict(traders)
