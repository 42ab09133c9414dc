"""The rate of a batch whose parameters are drawn for each episode, as a share of the plain batch's.

python -m benchmarks.varied
"""

import statistics
import time
from typing import Any

import torch

import sekai
from sekai import LogUniform, Uniform, finance

SIZES = (64, 1024, 16384)
ROUNDS = 5
STEPS = 252  # so that each round holds a restart
SIGMA, COST = Uniform(0.1, 0.4), LogUniform(1e-4, 1e-2)
HESTON = {
    "mu": Uniform(0, 0.1),
    "kappa": Uniform(1, 4),
    "theta": Uniform(0.02, 0.09),
    "xi": Uniform(0.2, 0.6),
}
# (market, plain arguments, drawn arguments)
CASES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "Trading": ("Trading-v0", {}, {"mu": Uniform(0, 0.1), "sigma": SIGMA, "transaction_cost": COST}),
    "Trading, Heston": ("Trading-v0", {"model": finance.Heston()}, {"model": finance.Heston(**HESTON)}),
    "Portfolio": ("Portfolio-v0", {}, {"sigma": SIGMA, "corr": Uniform(0, 0.8), "transaction_cost": COST}),
    "MarketMaking": ("MarketMaking-v0", {}, {"sigma": Uniform(1, 4), "fill_intensity": Uniform(50, 200)}),
    "OptimalExecution": (
        "OptimalExecution-v0",
        {},
        {"sigma": Uniform(0.5, 2), "temporary_impact": LogUniform(1e-6, 1e-5)},
    ),
}


def seconds(env: Any, action: torch.Tensor) -> float:
    """The CPU time of `STEPS` steps."""
    began = time.process_time()
    for _ in range(STEPS):
        env.step(action)
    return time.process_time() - began


def share_of_plain_rate(case: str, num_envs: int) -> float:
    """The median over rounds that alternate between the two batches."""
    market, *both = CASES[case]
    plain, drawn = (sekai.make_tensor(market, num_envs, **arguments) for arguments in both)
    plain.reset(seed=0), drawn.reset(seed=0)
    action = plain.sample_action()
    action = action / 10 if action.is_floating_point() else action  # no sale ends an episode early
    ratios = [seconds(plain, action) / seconds(drawn, action) for _ in range(1 + ROUNDS)]
    return statistics.median(ratios[1:])  # the first round builds


def main() -> None:
    torch.set_num_threads(1)
    print(f"{'envs':18}", *(f"{size:>7,}" for size in SIZES))
    for case in CASES:
        print(f"{case:18}", *(f"{share_of_plain_rate(case, size):7.0%}" for size in SIZES), flush=True)


if __name__ == "__main__":
    main()
