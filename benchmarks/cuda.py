"""Time every compiled market on a GPU, and print a table of env steps a second."""

import argparse
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.timing import BASELINES, BOOK, Player, timed_rounds

SIZES = (4096, 65_536, 1_048_576)
MOST_BOOKS = 65_536


def build(market: str, n: int, device: str) -> None:
    """Play one episode, which leaves its compiled kernels in torch's cache on disk."""
    Player(market, "compiled", n, device).rate()


def rate(market: str, n: int, device: str, seconds: float) -> float:
    """The median env steps a second over whole episodes, restarts included."""
    player = Player(market, "compiled", n, device)
    return statistics.median(timed_rounds({market: player}, seconds)[market])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda", description=__doc__)
    add = parser.add_argument
    add("--markets", nargs="+", choices=list(BASELINES), default=list(BASELINES))
    add("--sizes", nargs="+", type=int, default=SIZES, help=f"at most {MOST_BOOKS} for the book")
    add("--device", default="cuda")
    add("--seconds", type=float, default=1.0, help="the least time spent on each market at each size")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    cells = [(market, n) for market in args.markets for n in args.sizes if market != BOOK or n <= MOST_BOOKS]

    # Building takes far longer than timing, and is work for the CPU, so it is done side by side first.
    workers = min(len(cells), os.cpu_count() or 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for built in [pool.submit(build, market, n, args.device) for market, n in cells]:
            built.result()

    print(f"{torch.cuda.get_device_name(args.device)}, torch {torch.__version__}\n")
    print("| Market | " + " | ".join(f"{n:,} envs" for n in args.sizes) + " |")
    print("|---|" + "--:|" * len(args.sizes))
    for market in args.markets:
        rates = {n: rate(market, n, args.device, args.seconds) for n in args.sizes if (market, n) in cells}
        row = [f"{rates[n]:,.0f}" if n in rates else "" for n in args.sizes]
        print(f"| {market} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
