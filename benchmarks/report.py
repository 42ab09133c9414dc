"""The results as a Markdown table and a plot."""

import importlib.metadata
import math
import os
import platform
from pathlib import Path
from typing import Any

import numpy as np
import torch

import sekai
from benchmarks.timing import FRONTS, JAX_FRONTS, ONE_BY_HAND

LABELS = {
    "numpy": "NumPy by hand",
    "tensor": "make_tensor",
    "all_cores": "the same on all cores",
    "make_vec": "make_vec",
    "make": "make",
    "jax_step": "JAX, a call a step",
    "jax_scan": "JAX, under scan",
}
COLORS = ("0.3", "C0", "C9", "C2", "C3", "C1", "C5")


def machine(device: str) -> dict[str, Any]:
    """The hardware and versions."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    versions = {one.name: one.version for one in importlib.metadata.distributions()}
    return {
        "cpu": next(names, platform.processor()),
        "cores": os.cpu_count(),
        "device": torch.cuda.get_device_name(device) if device.startswith("cuda") else device,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{module.__name__: str(module.__version__) for module in (torch, np, sekai)},
        **{name: versions.get(name) for name in ("llvmlite", "jax")},
    }


def rates(rows: list[dict[str, Any]], front: str) -> dict[int, float]:
    """Env steps a second, by rising batch size."""
    return dict(sorted((row["envs"], row["rate"]) for row in rows if row["front"] == front))


def crossover(own: dict[int, float], numpy: dict[int, float]) -> str:
    """Where NumPy wins; between two measured sizes it is interpolated on log-log axes."""
    sizes, leads = list(own), [math.log(own[n] / numpy[n]) for n in own]
    behind = [index for index, lead in enumerate(leads) if lead < 0]
    if not behind:
        return "at no size measured"
    if len(behind) == len(sizes):
        return "at every size measured"
    last = behind[-1]
    if last != len(behind) - 1:
        return "at " + ", ".join(f"{sizes[index]:,}" for index in behind) + " envs"
    share = leads[last] / (leads[last] - leads[last + 1])
    size = sizes[last] * (sizes[last + 1] / sizes[last]) ** share
    return f"below about {float(f'{size:.2g}'):,.0f} envs"


def table(results: dict[str, Any]) -> str:
    """The baseline's env steps a second, each front's as a multiple, and then where the baseline wins."""
    lines = [", ".join(f"{name}: {value}" for name, value in results["machine"].items()), ""]
    measured = {row["front"] for rows in results["markets"].values() for row in rows}
    fronts = [front for front in FRONTS if front in measured]
    headings = [LABELS[front] for front in ("numpy", *fronts)]
    lines += [f"| Market | Envs | {' | '.join(headings)} |", "|---|" + "--:|" * (len(headings) + 1)]
    verdicts = ["", "| Market | Kind of env | NumPy wins |", "|---|---|---|"]
    for market, rows in results["markets"].items():
        numpy, own = rates(rows, "numpy"), {front: rates(rows, front) for front in fronts}
        for n, base in numpy.items():
            cells = [f"{one[n] / base:.2f}×" if n in one else "" for one in own.values()]
            lines.append(f"| {market} | {n:,} | {base:,.0f} | {' | '.join(cells)} |")
        verdicts += [
            f"| {market} | {LABELS[front]} | {crossover(one, numpy)} |"
            for front, one in own.items()
            if one and front not in ("make", *JAX_FRONTS)
        ]
    return "\n".join(lines + verdicts)


def plot(results: dict[str, Any], path: Path) -> None:
    """One log-log panel for each market."""
    from matplotlib.figure import Figure

    markets, lines = results["markets"], {}
    wide, high = min(len(markets), 3), math.ceil(len(markets) / 3)
    figure = Figure((max(3.6 * wide, 8), 3 * high + 0.6), layout="constrained")
    for index, (market, rows) in enumerate(markets.items()):
        axes = figure.add_subplot(high, wide, index + 1)
        for (front, label), color in zip(LABELS.items(), COLORS, strict=True):
            if one := rates(rows, front):
                style = "o--" if front == "numpy" else "o-"
                (lines[label],) = axes.loglog(list(one), list(one.values()), style, color=color, markersize=4)
        axes.set_title(market + " (by hand: one book)" * (market in ONE_BY_HAND), fontsize=10)
        axes.grid(alpha=0.25)
        axes.set(xlabel="envs", ylabel="" if index % wide else "env steps a second")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=4, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
