"""The command `bench`."""

from argparse import Namespace
from time import perf_counter
from typing import Any

import torch
from gymnasium import Space

from sekai.cli._arguments import UsageError, env_maker
from sekai.registry import make, make_tensor, make_vec
from sekai.utils.masking import get_action_mask

_WARM_UP_STEPS = 10
_ACTIONS_AHEAD = 16  # drawn before the clock starts, so that an accelerator's queue stays full


def bench(args: Namespace) -> int:
    mode = _mode(args)
    with _make(args, mode) as env:
        _restart(env, mode, args.seed)
        _time(env, mode, _WARM_UP_STEPS)
        if mode == "tensor":  # restarting only some envs can need a build of its own
            env.reset(mask=torch.arange(env.num_envs) % 2 == 0)
            _time(env, mode, _WARM_UP_STEPS)
        _restart(env, mode, args.seed)
        seconds = _time(env, mode, args.steps)
        n, label = args.num_envs or 1, type(env.unwrapped).__name__
    if mode == "tensor":
        label += f" on {env.device}{', compiled' if args.compile else ''}"
    print(f"{args.id}: {args.steps:,} steps of {n:,} env{'s' * (n > 1)} in {seconds:.3f} s ({mode}, {label})")
    print(
        f"{args.steps * n / seconds:,.0f} env steps/s, {seconds / args.steps * 1e6:,.1f} us per step() call"
    )
    return 0


def _mode(args: Namespace) -> str:
    """The mode asked for, or the one that the other options imply."""
    mode = args.mode
    for option, needed in (("device", "tensor"), ("compile", "tensor"), ("workers", "proc")):
        if getattr(args, option):
            if mode not in ("auto", needed):
                raise UsageError(f"--{option} is for {needed} mode, not {mode}")
            mode = needed
    return "single" if mode == "auto" and args.num_envs is None else mode


def _make(args: Namespace, mode: str) -> Any:
    n, compile = args.num_envs or 1, args.compile or None
    if mode == "single":
        return env_maker(args, make)()
    if mode == "tensor":
        return env_maker(args, make_tensor)(num_envs=n, device=args.device or "cpu", compile=compile)
    workers = {"num_workers": args.workers} if args.workers else None
    chosen = None if mode == "auto" else mode
    return env_maker(args, make_vec)(num_envs=n, vectorization_mode=chosen, vector_kwargs=workers)


def _restart(env: Any, mode: str, seed: int) -> None:
    if mode != "tensor":
        _sampled_space(env, mode).seed(seed)
    env.reset(seed=seed)


def _sampled_space(env: Any, mode: str) -> Space:
    return env.action_space if mode == "single" else env.batch_action_space


def _time(env: Any, mode: str, steps: int) -> float:
    """The seconds that `steps` steps on random allowed actions take, with restarts but without sampling."""

    def clock() -> float:
        if mode == "tensor" and env.device.type != "cpu":
            torch.accelerator.synchronize(env.device)
        return perf_counter()

    seconds = 0.0
    while steps:
        mask = get_action_mask(env)
        actions = [
            env.sample_action() if mode == "tensor" else _sampled_space(env, mode).sample(mask=mask)
            for _ in range(min(steps, _ACTIONS_AHEAD) if mask is None else 1)  # a mask holds for one step
        ]
        start = clock()
        for action in actions:
            result = env.step(action)
            if mode == "single" and result.done:
                env.reset()
        seconds += clock() - start
        steps -= len(actions)
    return seconds
