"""Learn a no-trade band for hedging a sold call, by gradient descent through the market itself."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import sekai
from sekai import baselines
from sekai.tensor import TensorEnv

NUM_ENVS = 1024
LEARNING_RATE = 1e-2


class Hedger(nn.Module):
    """Keeps what it holds, unless that is outside a band around the delta. A network draws the band."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 2)
        )

    def band(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """[N] the lowest and the highest holding that it leaves alone."""
        moneyness, time_left, _, delta = observation.unbind(1)
        # Each input is brought to order one.
        inputs = torch.stack([10 * moneyness, 2 * time_left.sqrt() - 1, 2 * delta - 1], 1)
        shift, width = (0.1 * self.layers(inputs)).unbind(1)
        return delta + shift - width.abs(), delta + shift + width.abs()

    def forward(self, observation: Tensor) -> Tensor:
        held = observation[:, 2]
        return held.clamp(*self.band(observation))[:, None]


def mean_return(market: TensorEnv, hedger: Hedger) -> Tensor:
    """One episode on new paths. It carries a gradient, also through the holding that each step observes."""
    result, rewards = market.reset(), []
    for _ in range(market.n_steps):
        result = market.step(hedger(result["observation"]))
        rewards.append(result["reward"])
    return torch.stack(rewards).sum(0).mean()


def train(market: TensorEnv, iterations: int) -> Hedger:
    hedger = Hedger().to(market.device)
    optimizer = torch.optim.Adam(hedger.parameters(), LEARNING_RATE, maximize=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
    progress = tqdm(range(iterations), desc="training", disable=None)
    for _ in progress:
        gain = mean_return(market, hedger)
        optimizer.zero_grad()
        gain.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(mean_return=f"{gain.item():.3f}", refresh=False)
    return hedger


def plot_bands(market: TensorEnv, hedger: Hedger) -> Figure:
    """The learned band over the exact one, early in the option's life, halfway and near its end."""
    figure = Figure((11, 3.8), layout="constrained")
    for axes, share in zip(figure.subplots(1, 3, sharey=True), (0.2, 0.5, 0.9), strict=True):
        step = int(share * market.n_steps)
        # Prices within 2.5 deviations of the start: the hedger has seen few others by this step.
        spread = 2.5 * market.sigma * (step * market.dt) ** 0.5
        prices = market.s0 * torch.linspace(-spread, spread, 200, device=market.device).exp()
        moneyness = (prices / market.strike).log()
        time_left = torch.full_like(prices, 1 - step / market.n_steps)
        deviation = market.implied_volatility * (market.maturity * time_left).sqrt()
        delta = torch.special.ndtr(moneyness / deviation + deviation / 2)
        with torch.no_grad():
            learned = torch.stack(hedger.band(torch.stack([moneyness, time_left, delta, delta], 1)), 1)

        exact, x = market.no_trade_band(prices, step).cpu(), prices.cpu()
        axes.fill_between(x, *exact.T, color="C0", alpha=0.3, linewidth=0, label="exact band")
        axes.plot(x, learned.clamp(-1, 1).cpu(), color="C1", label=["learned band", None])
        axes.plot(x, delta.cpu(), color="0.3", linestyle="--", linewidth=1, label="delta")
        axes.set(title=f"step {step} of {market.n_steps}", xlabel="price")
    figure.axes[0].set_ylabel("holding")
    figure.axes[0].legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1 and so on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=300, help="gradient steps")
    parser.add_argument("--test-episodes", type=int, default=100_000)
    parser.add_argument("--plot", type=Path, default="deep_hedging.png", help="where to save the bands")
    args = parser.parse_args()
    if args.iterations < 1 or args.test_episodes < 2 or args.seed < 0:
        parser.error("--iterations must be at least 1, --test-episodes at least 2, and --seed at least 0")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")
    try:
        options = {"device": args.device, "info": False}
        market = sekai.make_tensor("Hedging-v0", NUM_ENVS, differentiable=True, autoreset=False, **options)
        test = sekai.make_tensor("Hedging-v0", min(args.test_episodes, 20_000), **options)
    except ValueError as error:
        parser.exit(1, f"error: {error}\n")

    torch.manual_seed(args.seed)
    market.reset(seed=args.seed)
    hedger = train(market, args.iterations)

    policies = [baselines.delta_hedge, baselines.whalley_wilmott, baselines.optimal]
    named = {policy.__name__: policy for policy in policies} | {"learned": hedger}
    result = sekai.evaluate(test, named, episodes=args.test_episodes, seed=args.seed + 1)
    print(result)
    plot_bands(test, hedger).savefig(args.plot)
    print(f"saved {args.plot}")
    # Both differences are from the delta hedge on the same paths, so most of the paths' luck cancels.
    closed = result["learned"]["difference"] / result["optimal"]["difference"]
    print(f"closed {closed:.1%} of the gap from the delta hedge to the optimum")


if __name__ == "__main__":
    main()
