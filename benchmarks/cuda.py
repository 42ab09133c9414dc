"""Time every compiled market on a GPU, and print a table of env steps a second."""

import argparse
import gc
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.timing import BASELINES, BOOK, Player, timed_rounds

SIZES = (4096, 65_536, 1_048_576)
MOST_BOOKS = 65_536
FOR_A_BUILDER, FOR_A_CONTEXT = 4 * 2**30, 2**30  # bytes of the card: in all, and beside its tensors


def rate(market: str, n: int, device: str, seconds: float) -> float | None:
    """The median env steps a second over whole episodes. None if the batch does not fit the card."""
    try:
        return statistics.median(timed_rounds({market: Player(market, "tensor", n, device)}, seconds)[market])
    except torch.OutOfMemoryError:
        return None


def build(market: str, n: int, device: str, share: float) -> None:
    """Leave the market's kernels in torch's cache on disk, if that takes at most `share` of the card."""
    torch.cuda.set_per_process_memory_fraction(share, torch.empty(0, device=device).device)
    rate(market, n, device, 0)
    release_memory()


def builders(cells: int, free: int, total: int) -> tuple[int, float]:
    """(processes that build side by side, the share of the card for each one's tensors), from bytes."""
    count = max(1, min(cells, os.cpu_count() or 1, free // FOR_A_BUILDER))
    return count, max(free / count - FOR_A_CONTEXT, 0) / total


def release_memory() -> None:
    """Give back what the last batch and its CUDA graphs held."""
    gc.collect()
    torch.cuda.empty_cache()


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
    # A batch that is too large for its builder's share is built when it is timed, with the whole card.
    workers, share = builders(len(cells), *torch.cuda.mem_get_info(args.device))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for built in [pool.submit(build, market, n, args.device, share) for market, n in cells]:
            built.result()

    print(f"{torch.cuda.get_device_name(args.device)}, torch {torch.__version__}\n")
    print("| Market | " + " | ".join(f"{n:,} envs" for n in args.sizes) + " |")
    print("|---|" + "--:|" * len(args.sizes))
    for market in args.markets:
        row = []
        for n in args.sizes:
            if (market, n) not in cells:
                row.append("")
                continue
            measured = rate(market, n, args.device, args.seconds)
            row.append("does not fit" if measured is None else f"{measured:,.0f}")
            release_memory()
        print(f"| {market} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
