"""The command `bench`."""

from argparse import Namespace
from time import perf_counter
from typing import Any

import torch

from sekai.cli._arguments import UsageError, env_maker
from sekai.registry import make, make_tensor, make_vec
from sekai.utils.masking import get_action_mask

_WARM_UP_STEPS = 10
_ACTIONS_AHEAD = 16  # drawn before the clock starts, so that an accelerator's queue stays full


def bench(args: Namespace) -> int:
    mode = _mode(args)
    with _make(args, mode) as env:
        runner = {"single": _SingleRunner, "tensor": _TensorRunner}.get(mode, _VectorRunner)(env)
        runner.warm_up(args.seed)
        runner.reset(args.seed)
        seconds = runner.time(args.steps)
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
    n = args.num_envs or 1
    if mode == "single":
        return env_maker(args, make)()
    if mode == "tensor":
        return env_maker(args, make_tensor)(
            num_envs=n, device=args.device or "cpu", compile=args.compile or None
        )
    workers = {"num_workers": args.workers} if args.workers else None
    chosen = None if mode == "auto" else mode
    return env_maker(args, make_vec)(num_envs=n, vectorization_mode=chosen, vector_kwargs=workers)


class _VectorRunner:
    """Steps an env on random allowed actions. The clock covers steps and restarts, but no sampling."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def warm_up(self, seed: int) -> None:
        self.reset(seed)
        self.time(_WARM_UP_STEPS)

    def time(self, steps: int) -> float:
        seconds = 0.0
        while steps:
            mask = get_action_mask(self.env)
            # A mask holds for one step only.
            actions = [self.sample(mask) for _ in range(min(steps, _ACTIONS_AHEAD) if mask is None else 1)]
            start = self.clock()
            for action in actions:
                self.step(action)
            seconds += self.clock() - start
            steps -= len(actions)
        return seconds

    @property
    def space(self) -> Any:
        return self.env.batch_action_space

    def reset(self, seed: int) -> None:
        self.space.seed(seed)
        self.env.reset(seed=seed)

    def sample(self, mask: Any) -> Any:
        return self.space.sample(mask=mask)

    def step(self, action: Any) -> None:
        self.env.step(action)

    def clock(self) -> float:
        return perf_counter()


class _SingleRunner(_VectorRunner):
    @property
    def space(self) -> Any:
        return self.env.action_space

    def step(self, action: Any) -> None:
        if self.env.step(action).done:
            self.env.reset()


class _TensorRunner(_VectorRunner):
    def warm_up(self, seed: int) -> None:
        super().warm_up(seed)
        # Restarting only some rows can need a graph of its own.
        self.env.reset(mask=torch.arange(self.env.num_envs) % 2 == 0)
        self.time(_WARM_UP_STEPS)

    def reset(self, seed: int) -> None:
        self.env.reset(seed=seed)

    def sample(self, mask: Any) -> Any:
        return self.env.sample_action()

    def clock(self) -> float:
        if self.env.device.type != "cpu":
            torch.accelerator.synchronize(self.env.device)
        return perf_counter()
