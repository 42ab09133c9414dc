"""Comparing a market's baselines."""

import argparse
import json
import sys
from pathlib import Path

import sekai
from sekai.cli._arguments import UsageError, env_maker
from sekai.plots._style import matplotlib

_LARGEST_BATCH = 4096
# A market that runs on the host loops in Python, and so takes far longer.
_EPISODES, _LOOPING_EPISODES = 1000, 100


def evaluate(args: argparse.Namespace) -> int:
    """Print a table or JSON, and save a picture if asked to."""
    if args.plot is not None:
        _check_plot(Path(args.plot))  # before the work, not after
    make = env_maker(args, sekai.make_tensor)
    episodes = args.episodes
    if episodes is None:
        with make(num_envs=1) as one:
            episodes = _LOOPING_EPISODES if one.unwrapped.dynamics.on_host else _EPISODES
    with make(num_envs=min(episodes, _LARGEST_BATCH), device=args.device, info=False) as env:
        result = sekai.evaluate(env, episodes=episodes, seed=args.seed, progress=sys.stderr.isatty())
    print(json.dumps(result.to_dict(), indent=2) if args.json else result)
    if args.plot is not None:
        try:
            result.plot().savefig(args.plot)
        except OSError as error:
            raise UsageError(f"--plot: {error}") from error
    return 0


def _check_plot(path: Path) -> None:
    try:
        formats = matplotlib("backend_bases").FigureCanvasBase.get_supported_filetypes()
    except ImportError as error:
        raise UsageError(f"--plot: {error}") from error
    if path.suffix[1:].lower() not in formats:
        raise UsageError(f"--plot: {path} must end in one of .{', .'.join(formats)}")
    if not path.parent.is_dir():
        raise UsageError(f"--plot: there is no folder {path.parent}")
