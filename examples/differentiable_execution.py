"""Find the Almgren-Chriss schedule by gradient descent through the market itself."""

import argparse

import torch
from torch import Tensor
from tqdm import tqdm

import sekai
from sekai.tensor import TensorEnv

NUM_ENVS = 2048
LEARNING_RATE = 0.1


def mean_return(market: TensorEnv, fractions: Tensor) -> Tensor:
    """One episode on new paths, selling `fractions` [n_steps] of what is left; it carries a gradient."""
    market.reset()
    rewards = [market.step(fraction.expand(NUM_ENVS, 1))["reward"] for fraction in fractions]
    return torch.stack(rewards).sum(0).mean()


def train(market: TensorEnv, iterations: int) -> Tensor:
    """[n_steps] the learned fractions, starting from half of what is left in every period."""
    logits = torch.zeros(market.n_steps, device=market.device, requires_grad=True)
    optimizer = torch.optim.Adam([logits], LEARNING_RATE, betas=(0.9, 0.9), maximize=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
    progress = tqdm(range(iterations), desc="training")
    for _ in progress:
        gain = mean_return(market, logits.sigmoid())
        optimizer.zero_grad()
        gain.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(basis_points=f"{gain.item():.1f}", refresh=False)
    return logits.detach().sigmoid()


def exact_value(market: TensorEnv, fractions: Tensor) -> float:
    """The schedule's expected return in basis points, from the closed form of its shortfall."""
    kept = (1 - fractions[:-1]).cumprod(0)
    holdings = market.initial_inventory * torch.cat([kept.new_ones(1), kept, kept.new_zeros(1)])
    mean, variance = market.expected_shortfall(-holdings.diff())
    return float(mean + market.risk_aversion * variance) * -1e4 / (market.s0 * market.initial_inventory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1 and so on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=150, help="gradient steps")
    args = parser.parse_args()
    if args.iterations < 1 or args.seed < 0:
        parser.error("--iterations must be at least 1, and --seed at least 0")
    try:
        market = sekai.make_tensor(
            "OptimalExecution-v0",
            NUM_ENVS,
            device=args.device,
            differentiable=True,
            autoreset=False,
            info=False,
        )
    except ValueError as error:
        parser.exit(1, f"error: {error}\n")

    market.reset(seed=args.seed)
    learned, optimum = exact_value(market, train(market, args.iterations)), market.optimal_value()
    print(f"learned {learned:.3f}")
    print(f"optimum {optimum:.3f}")
    print(f"gap {optimum - learned:.3f} basis points")


if __name__ == "__main__":
    main()
