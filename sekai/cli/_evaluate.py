"""Comparing a market's baselines."""

import argparse
import json
import sys

import sekai
from sekai.cli._arguments import UsageError, make_env
from sekai.utils._extras import require

_LARGEST_BATCH = 4096
# An order book's episode takes about fifty times the work of any other market's.
_EPISODES, _LOOPING_EPISODES = 1000, 100


def evaluate(args: argparse.Namespace) -> int:
    """Print a table or JSON, and save a picture if asked to."""
    if args.plot is not None:
        require("matplotlib", "plots")  # before the work, not after
    env = make_env(args, sekai.make_tensor, num_envs=1)
    episodes = args.episodes or (_LOOPING_EPISODES if env.unwrapped.dynamics.loops_on_host else _EPISODES)
    width = min(episodes, _LARGEST_BATCH)
    env = sekai.make_tensor(
        args.id,
        width,
        device=args.device,
        info=False,
        max_episode_steps=env.unwrapped.spec.max_episode_steps,
        **env.unwrapped.spec.kwargs,
    )
    result = sekai.evaluate(env, episodes=episodes, seed=args.seed, progress=sys.stderr.isatty())
    print(json.dumps(result.to_dict(), indent=2) if args.json else result)
    if args.plot is not None:
        try:
            result.plot().savefig(args.plot)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot save the plot as {args.plot}: {error}") from error
    return 0
