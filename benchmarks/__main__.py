"""Time every market and front beside hand-written NumPy, in env steps a second."""

import argparse
import json
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks import report
from benchmarks.timing import BASELINES, BOOK, FRONTS, MOST_BOOKS, measure

HERE = Path(__file__).parent


def plan(market: str, args: argparse.Namespace) -> dict[int, list[str]]:
    """The fronts to time at each batch size."""
    fronts: dict[int, list[str]] = {}
    for front in dict.fromkeys(args.fronts):
        sizes = {"make": [1], "compiled": args.compiled_sizes or args.sizes}.get(front, args.sizes)
        for n in {min(n, MOST_BOOKS) if market == BOOK else n for n in sizes}:
            fronts.setdefault(n, []).append(front)
    return dict(sorted(fronts.items()))


def run(args: argparse.Namespace) -> None:
    """Measure, and save after each market."""
    results: dict[str, Any] = {"machine": report.machine(args.device), "seconds": args.seconds, "markets": {}}
    args.results.parent.mkdir(parents=True, exist_ok=True)
    for market in args.markets:
        results["markets"][market] = [
            row
            for n, fronts in tqdm(plan(market, args).items(), desc=market)
            for row in measure(market, fronts, n, args.device, args.seconds)
        ]
        args.results.write_text(json.dumps(results, indent=1) + "\n")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--markets", nargs="+", choices=list(BASELINES), default=list(BASELINES))
    add("--fronts", nargs="+", choices=FRONTS, default=FRONTS)
    add("--sizes", nargs="+", type=int, default=[64, 1024, 16384], help=f"at most {MOST_BOOKS} for the book")
    add("--compiled-sizes", nargs="+", type=int, default=[], help="each costs a compile (default: --sizes)")
    add("--device", default="cpu", help="of the tensor fronts")
    add("--seconds", type=float, default=1.5, help="the least time spent on each front at each size")
    add("--results", type=Path, default=HERE / "results.json")
    add("--plot", type=Path, default=HERE.parent / "docs" / "speed.png")
    add("--report", action="store_true", help="remake the table and the plot from --results")
    args = parser.parse_args(argv)
    if min(args.sizes + args.compiled_sizes) < 1 or not 0 <= args.seconds <= 3600:
        parser.error("sizes must be at least 1, and --seconds between 0 and 3600")
    if not args.report:
        run(args)
    elif not args.results.is_file():
        parser.error(f"there are no results at {args.results}")
    results = json.loads(args.results.read_text())
    print(report.table(results))
    report.plot(results, args.plot)


if __name__ == "__main__":
    main()
