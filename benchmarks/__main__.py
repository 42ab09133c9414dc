"""Time every market, as each kind of env, beside hand-written NumPy and JAX, in env steps a second."""

import argparse
import importlib.util
import json
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks import report
from benchmarks.timing import BASELINES, BOOK, FRONTS, IN_JAX, JAX_FRONTS, MOST_BOOKS, measure

HERE = Path(__file__).parent


def plan(market: str, args: argparse.Namespace) -> dict[int, list[str]]:
    """The fronts to time at each batch size."""
    fronts: dict[int, list[str]] = {}
    for front in dict.fromkeys(args.fronts):
        sizes = [1] if front == "make" else args.sizes
        if front in JAX_FRONTS and market not in IN_JAX:
            continue
        for n in {min(n, MOST_BOOKS) if market == BOOK else n for n in sizes}:
            fronts.setdefault(n, []).append(front)
    return dict(sorted(fronts.items()))


def stored(path: Path, machine: dict[str, Any]) -> dict[str, Any]:
    """The results at `path` for a run on `machine` to add to; empty ones if there is no file."""
    if not path.exists():
        return {"machine": machine, "markets": {}}
    try:
        results = json.loads(path.read_text())
        theirs, _ = dict(results["machine"]), results["markets"]
    except (OSError, ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is not a results file") from None
    if differing := [key for key in theirs | machine if theirs.get(key) != machine.get(key)]:
        changes = "; ".join(f"{key}: {theirs.get(key)} there, {machine.get(key)} here" for key in differing)
        raise ValueError(f"{path} was measured on another machine ({changes})")
    return results


def run(args: argparse.Namespace, results: dict[str, Any]) -> None:
    """Measure, replace the rows of the same market, front and size, and save after each market."""
    args.results.parent.mkdir(parents=True, exist_ok=True)
    for market in args.markets:
        rows = results["markets"].get(market, [])
        for n, fronts in tqdm(plan(market, args).items(), desc=market, disable=None):
            rows = rows + measure(market, fronts, n, args.device, args.seconds)
        results["markets"][market] = list({(row["front"], row["envs"]): row for row in rows}.values())
        args.results.write_text(json.dumps(results, indent=1) + "\n")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, has_jax = parser.add_argument, importlib.util.find_spec("jax") is not None
    usable = [front for front in FRONTS if has_jax or front not in JAX_FRONTS]
    add("--markets", nargs="+", choices=list(BASELINES), default=list(BASELINES))
    add("--fronts", nargs="+", choices=FRONTS, default=usable, help="the kinds of env to time")
    add("--sizes", nargs="+", type=int, default=[64, 1024, 16384], help=f"at most {MOST_BOOKS} for the book")
    add("--device", default="cpu", help="of tensor envs")
    add("--seconds", type=float, default=1.5, help="the least time spent on each front at each size")
    add("--results", type=Path, default=HERE / "results.json", help="a run is merged into this file")
    add("--plot", type=Path, default=HERE.parent / "docs" / "speed.png")
    add("--report", action="store_true", help="remake the table and the plot from --results")
    args = parser.parse_args(argv)
    if min(args.sizes) < 1 or not 0 <= args.seconds <= 3600:
        parser.error("sizes must be at least 1, and --seconds between 0 and 3600")
    if not set(args.fronts) <= set(usable):
        parser.error("the JAX fronts need JAX: pip install -e '.[jax]'")
    if not args.report:
        try:
            earlier = stored(args.results, report.machine(args.device))
        except ValueError as error:
            parser.error(f"{error}; pass another --results")
        run(args, earlier)
    elif not args.results.is_file():
        parser.error(f"there are no results at {args.results}")
    results = json.loads(args.results.read_text())
    print(report.table(results))
    report.plot(results, args.plot)


if __name__ == "__main__":
    main()
