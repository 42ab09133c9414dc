"""Learn portfolio weights with PPO on the early rows of a price file, and test them on the later rows."""

import argparse
import math
from typing import Any

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.modules import IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from tqdm import tqdm

import sekai
from sekai.finance import MarketData, PerformanceSummary, read_prices
from sekai.tensor import TensorEnv

TRAINING_SHARE = 0.7
LOOKBACK = 30
EPISODE_LENGTH = 252
NUM_ENVS = 256
ROLLOUT_STEPS = 32
EPOCHS = 2
MINIBATCHES = 4
LEARNING_RATE = 1e-3
PERCENT = 100.0  # daily returns are of order one in percent
OBSERVATION = ["returns", "weights"]


def features(returns: Tensor, weights: Tensor) -> Tensor:
    """[..., assets, 5] from log returns [..., lookback, assets] and weights [..., assets + 1]."""
    returns = PERCENT * returns
    trends = [returns[..., -days:, :].sum(-2) / math.sqrt(days) for days in (1, 5, LOOKBACK)]
    held = weights[..., :-1] * returns.shape[-1]
    return torch.stack([*trends, returns.abs().mean(-2), held], -1).clamp(-10, 10) / 2


def per_asset_network() -> nn.Module:
    """One small network for all assets, which leaves little room to memorise the history."""
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 1), nn.Flatten(-2))


class Allocator(nn.Module):
    """The mean and deviation of a score for each asset and for cash. Weights follow the positive scores."""

    def __init__(self) -> None:
        super().__init__()
        self.network = per_asset_network()
        self.cash = nn.Parameter(torch.zeros(1))
        self.log_deviation = nn.Parameter(torch.tensor(-2.5))

    def forward(self, returns: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        assets = self.network(features(returns, weights))
        mean = torch.cat([assets, self.cash.expand_as(assets[..., :1])], -1).sigmoid()
        return mean, self.log_deviation.exp().expand_as(mean).clone()


class Critic(nn.Module):
    """The discounted log return to come."""

    def __init__(self) -> None:
        super().__init__()
        self.network = per_asset_network()

    def forward(self, returns: Tensor, weights: Tensor) -> Tensor:
        return self.network(features(returns, weights)).mean(-1, keepdim=True) / PERCENT


def training_market(data: MarketData, split: int, args: argparse.Namespace) -> TensorEnv:
    """Random windows of the rows before `split`."""
    if split < LOOKBACK + EPISODE_LENGTH + 1:
        needed = math.ceil((LOOKBACK + EPISODE_LENGTH + 1) / TRAINING_SHARE)
        raise ValueError(f"it has {len(data)} rows, and training and testing need {needed}")
    if not data.mask.all():
        raise ValueError(f"{data.assets[data.mask.all(0).argmin()]!r} lacks a price on some dates")
    settings = {"lookback": LOOKBACK, "episode_length": EPISODE_LENGTH, "device": args.device, "info": False}
    return sekai.make_tensor("Portfolio-v0", NUM_ENVS, prices=data[:split], compile=args.compile, **settings)


def train(market: TensorEnv, args: argparse.Namespace) -> Allocator:
    """Run PPO on `market`."""
    env = sekai.compat.to_torchrl(market)
    env.set_seed(args.seed)

    allocator = Allocator().to(market.device)
    actor = ProbabilisticActor(
        TensorDictModule(allocator, in_keys=OBSERVATION, out_keys=["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )
    critic = ValueOperator(Critic().to(market.device), in_keys=OBSERVATION)
    advantage = GAE(gamma=0.9, lmbda=0.8, value_network=critic, average_gae=True, device=market.device)
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False, critic_coeff=PERCENT**2)
    optimizer = torch.optim.Adam(loss.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=args.iterations)

    frames = NUM_ENVS * ROLLOUT_STEPS
    collector = Collector(
        env,
        actor,
        frames_per_batch=frames,
        total_frames=frames * args.iterations,
        track_traj_ids=False,
        auto_register_policy_transforms=False,
    )
    progress = tqdm(collector, total=args.iterations, desc="training")
    for rollout in progress:
        with torch.no_grad():
            samples = advantage(rollout).exclude("next").reshape(-1)
        for _ in range(EPOCHS):
            for rows in torch.randperm(frames, device=market.device).chunk(MINIBATCHES):
                losses = loss(samples[rows])
                optimizer.zero_grad()
                (losses["loss_objective"] + losses["loss_critic"]).backward()
                optimizer.step()
        schedule.step()
        progress.set_postfix(reward_per_step=f"{rollout['next', 'reward'].mean():.5f}", refresh=False)
    collector.shutdown()
    return allocator


def report(name: str, summary: PerformanceSummary) -> None:
    """Print one row of the table."""
    yearly, volatility = summary.annualized_return, summary.annualized_volatility
    print(
        f"{name:<14}{yearly:>14.2%}{volatility:>14.2%}{summary.sharpe_ratio:>14.2f}{summary.max_drawdown:>14.2%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prices", required=True, help="a file or folder of daily prices")
    parser.add_argument("--price", help="the column of prices, where the file leaves it open")
    parser.add_argument("--names", nargs="+", help="the columns' names, for a file without a header")
    parser.add_argument("--dayfirst", action=argparse.BooleanOptionalAction, help="01/02 is in February")
    parser.add_argument("--decimal", help="the decimal mark, where the file leaves it open")
    parser.add_argument("--encoding", default="utf-8-sig")
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1 and so on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=60, help="rollouts to train on")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="run the market eagerly")
    args = parser.parse_args()
    if args.iterations < 1 or args.seed < 0:
        parser.error("--iterations must be at least 1, and --seed at least 0")
    try:
        options = ("price", "names", "dayfirst", "decimal", "encoding")
        data = read_prices(args.prices, **{name: getattr(args, name) for name in options})
        if not data.is_datetime:
            raise ValueError("it has no column of dates")
        split = int(TRAINING_SHARE * len(data))
        early = training_market(data, split, args)
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"error: cannot train on {args.prices}: {' '.join(str(error).split())}\n")

    torch.manual_seed(args.seed)
    allocator = train(early, args)

    def equal_weight(seen: Any) -> Tensor:
        return nn.functional.pad(torch.ones_like(seen["returns"][:, 0]), (0, 1))  # and no cash

    def learned(seen: Any) -> Tensor:
        return allocator(*(seen[name].to(early.device, torch.float32) for name in OBSERVATION))[0]

    # The first test decision is made on the last training row, looking back over rows already seen.
    late, dates = data[split - 1 - LOOKBACK :], data.timestamps
    policies = {"equal weight": equal_weight, "learned": learned}
    window = min(EPISODE_LENGTH, len(data) - split)
    market = sekai.make_tensor(
        "Portfolio-v0", 500, prices=late, lookback=LOOKBACK, episode_length=window, device=args.device
    )
    print(f"log return after costs, on test windows of {window} rows")
    print(sekai.evaluate(market, policies, episodes=500, seed=args.seed), end="\n\n")

    print(f"trained on {dates[0]} to {dates[split - 1]}, tested on {dates[split]} to {dates[-1]}")
    print(
        f"{'after costs':<14}{'yearly return':>14}{'volatility':>14}{'Sharpe ratio':>14}{'max drawdown':>14}"
    )
    for name, policy in policies.items():
        report(name, sekai.backtest(policy, late, market="Portfolio-v0", lookback=LOOKBACK).summary)


if __name__ == "__main__":
    main()
