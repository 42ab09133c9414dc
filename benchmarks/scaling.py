"""What wrappers, scattered ends, a large universe and size cost on the CPU, in one line each."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import sekai
from benchmarks.timing import BASELINES, BOOK, MOST_BOOKS, actions, threads
from sekai.tensor import NormalizeObservation, NormalizeReward, TensorEnv

PORTFOLIO, SELLER, TRADER = "Portfolio-v0", "OptimalExecution-v0", "Trading-v0"
ENVS, LEVERAGE = 16_384, 30.0
Stretch = Callable[[], float]  # plays some steps and returns the seconds a step


def clock() -> float:
    """Seconds. CPU time leaves out what other programs take, but can time only one thread."""
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


def make(market: str, args: argparse.Namespace, **settings: Any) -> TensorEnv:
    return sekai.make_tensor(market, args.envs or ENVS, info=False, **settings)


def episode(market: str, n: int) -> list[torch.Tensor]:
    return [torch.as_tensor(move) for move in actions(market, n)]


def stepping(env: TensorEnv, moves: Any, average: Any = statistics.fmean) -> Stretch:
    """Plays `moves` after an untimed reset, which puts the envs back in step with each other."""

    def play() -> float:
        env.reset(seed=0)
        times = [clock()]
        for move in moves:
            env.step(move)
            times.append(clock())
        return average(np.diff(times))

    return play


def compare(rounds: int, base: Stretch, *others: Stretch) -> tuple[list[float], list[float]]:
    """Medians over alternating rounds: each one's seconds a step, and its rate as a share of the first's."""
    times = np.array([[play() for play in (base, *others)] for _ in range(1 + rounds)])[1:]  # one warms up
    return np.median(times, 0).tolist(), np.median(times[:, :1] / times, 0).tolist()


def universe(args: argparse.Namespace) -> str:
    """Market-v0 on a history in which each of 500 assets is listed for 300 of 2,500 rows."""
    rng, n = np.random.default_rng(0), args.envs or 1024
    prices = 100 * np.exp(rng.normal(0, 0.01, (2500, 500)).cumsum(0))
    age = np.arange(2500)[:, None] - np.linspace(-290, 2490, 500)
    prices[(age < 0) | (age >= 300)] = np.nan
    in_torch, by_default = (
        sekai.make_tensor("Market-v0", n, data=prices, max_assets=64, compile=compile, info=False)
        for compile in (False, None)
    )
    moves = [torch.as_tensor(rng.random((n, 65), np.float32))] * 50
    seconds, shares = compare(args.rounds, stepping(in_torch, moves), stepping(by_default, moves))
    return f"{n / seconds[1]:,.0f} env steps a second at {n:,} envs, {shares[1]:.2f}× plain torch"


def wrappers(args: argparse.Namespace) -> str:
    env, wrapped = make(PORTFOLIO, args), NormalizeReward(NormalizeObservation(make(PORTFOLIO, args)))
    moves = episode(PORTFOLIO, env.num_envs)
    seconds, shares = compare(args.rounds, stepping(env, moves), stepping(wrapped, moves))
    return f"normalised {shares[1]:.0%} of the bare {env.num_envs / seconds[0]:,.0f} env steps a second"


def endings(env: TensorEnv, moves: Any) -> str:
    """How often episodes end in the stretch that `stepping` times."""
    env.reset(seed=0)
    done = torch.stack([env.step(move)["done"] for move in moves])
    return f"{done.double().mean():.2%} of envs a step, on {done.any(1).double().mean():.2%} of steps"


def scattered(args: argparse.Namespace) -> str:
    seller, rng = make(SELLER, args), np.random.default_rng(0)
    small = torch.as_tensor(0.2 * rng.random((125, seller.num_envs, 1), np.float32))  # five episodes
    early = torch.where(torch.as_tensor(rng.random(small.shape) < 0.05), 1.0, small)
    leveraged, trades = (
        make(TRADER, args, positions=(-LEVERAGE, 0, LEVERAGE)),
        episode(TRADER, seller.num_envs),
    )
    cases = {
        f"{SELLER} sold early": ((seller, early.unbind()), (seller, small.unbind())),
        f"{TRADER} at {LEVERAGE:g}× leverage": ((leveraged, trades), (make(TRADER, args), trades)),
    }
    return "; ".join(
        f"{name} {compare(args.rounds, stepping(*together), stepping(*apart))[1][1]:.0%} "
        f"of the rate with joint ends (ending: {endings(*apart)}, against {endings(*together)})"
        for name, (apart, together) in cases.items()
    )


def flat(args: argparse.Namespace) -> str:
    prices = 100 * np.exp(np.random.default_rng(0).normal(0, 0.01, (100_000, 5)).cumsum(0))
    moves = episode(PORTFOLIO, args.envs or ENVS)
    histories = [stepping(make(PORTFOLIO, args, prices=prices[:rows]), moves) for rows in (1_000, 100_000)]
    # Only the short episodes restart within a stretch, so the median step leaves that out.
    lengths = [stepping(make(PORTFOLIO, args, episode_length=n), moves, np.median) for n in (250, 25_000)]
    pairs = {"1,000 and 100,000 rows": histories, "episodes of 250 and 25,000 steps": lengths}
    timed = {name: compare(args.rounds, *pair) for name, pair in pairs.items()}
    return "; ".join(
        f"{name} {1e6 * small:,.0f} and {1e6 * large:,.0f} µs a step ({1 / shares[1]:.2f}×)"
        for name, ((small, large), shares) in timed.items()
    )


def in_subprocess(function: Callable[..., float], *arguments: Any) -> float:
    """`function(*arguments)` in a new interpreter."""
    code = f"from benchmarks import scaling; print(scaling.{function.__name__}(*{arguments!r}))"
    root = Path(__file__).parents[1]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=root, env=environment).split()[-1])


def resident(field: str) -> float:
    """MiB, on Linux. `getrusage` would not do, as a child starts with its parent's peak."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def peak_memory(n: int) -> float:
    imported = resident("VmRSS")
    env, action = sekai.make_tensor(PORTFOLIO, n, info=False), torch.ones(n, 6)
    stepping(env, [action] * (BASELINES[PORTFOLIO].horizon + 1))()
    return resident("VmHWM") - imported


def memory(args: argparse.Namespace) -> str:
    if sys.platform != "linux":
        return "not measured, as it needs Linux"
    sizes = [(args.envs or 25_000) * factor for factor in (1, 2, 4)]
    peaks = ", ".join(f"{n:,} envs {in_subprocess(peak_memory, n):,.0f} MiB" for n in sizes)
    return f"{peaks} at the peak, beyond the import"


def first_step(market: str, n: int) -> float:
    move, began = episode(market, n)[0], clock()
    env = sekai.make_tensor(market, n, info=False)
    env.reset(seed=0)
    env.step(move)
    return clock() - began


def start(args: argparse.Namespace) -> str:
    sizes = {market: args.envs or (MOST_BOOKS if market == BOOK else ENVS) for market in args.markets}
    return "; ".join(f"{market} {in_subprocess(first_step, market, n):.1f} s" for market, n in sizes.items())


def main(argv: list[str] | None = None) -> None:
    measures = {one.__name__: one for one in (wrappers, scattered, universe, flat, memory, start)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"any of {', '.join(measures)} (default: all)")
    add("--envs", type=int, help=f"default: {ENVS}; 1024 for universe; 1, 2 and 4 times 25000 for memory")
    add("--rounds", type=int, default=5, help="timed, after one that warms up")
    add("--threads", type=int, default=1, help="of torch")
    add("--markets", nargs="+", choices=list(BASELINES), default=list(BASELINES), help="for start")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.names if name not in measures]:
        parser.error(f"unknown name {unknown[0]!r}; choose from {', '.join(measures)}")
    if min(args.rounds, args.threads) < 1 or (args.envs is not None and args.envs < 1):
        parser.error("--envs, --rounds and --threads must be at least 1")
    for name in args.names or measures:
        with threads(args.threads):
            print(f"{name}: {measures[name](args)}", flush=True)


if __name__ == "__main__":
    main()
