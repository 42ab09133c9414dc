"""Train a portfolio in a simulator fitted to early prices, and another on those prices. Test both later."""

import argparse
import math
import warnings
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn
from tqdm import tqdm

import sekai
from sekai import LogUniform, Uniform, baselines
from sekai.finance import GARCH, GBM, MarketData, features, read_prices
from sekai.tensor import TensorEnv

TRAINING_SHARE = 0.7
LOOKBACK = 20
EPISODE_LENGTH = 63
FEWEST_ROWS = math.ceil((EPISODE_LENGTH + 1) / (1 - TRAINING_SHARE))  # so that one episode is held out
FEWEST_MOVES = 50  # GARCH.fit needs this many returns for an asset
LEARNING_RATE = 0.03


def load(args: argparse.Namespace) -> MarketData:
    """The file's prices, or made-up ones from a model of another kind than the one that is fitted."""
    if args.prices is None:
        return sekai.finance.default_market().history(5000, seed=args.seed)
    options = ("price", "names", "dayfirst", "decimal", "encoding")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*counts as delisted")  # short gaps are filled below
        data = read_prices(args.prices, **{name: getattr(args, name) for name in options})
    if len(data) < FEWEST_ROWS:
        raise ValueError(f"it has {len(data)} rows, and training and testing need {FEWEST_ROWS}")
    # A market would take a holiday for a delisting, and sell the position.
    filled = features.forward_fill(data.prices, limit=5)
    return MarketData(filled, timestamps=data.timestamps, assets=data.assets)


def assets_to_train_on(early: MarketData) -> MarketData:
    """Leave out the assets that are listed too late, or move too seldom, to be fitted."""
    moves = (np.abs(features.log_returns(early.prices)) > 0).sum(0)
    kept = [name for name, count in zip(early.assets, moves, strict=True) if count >= FEWEST_MOVES]
    if not kept:
        raise ValueError(f"no price moves {FEWEST_MOVES} times in the {len(early)} rows for training")
    return early.select(kept)


def around_the_fit(early: MarketData) -> GARCH:
    """A model whose parameters each env draws anew, for every asset and episode."""
    # GARCH's own drift favours calm rows, and its long-run variance can be four times the data's. So it
    # gives the clustering and the correlations, and GBM gives the drift and the level of the variance.
    garch, gbm = GARCH.fit(early), GBM.fit(early)
    years = np.isfinite(features.log_returns(early.prices)).sum(0) * gbm.dt
    drift_error = gbm.sigma / np.sqrt(years)
    # alpha + beta must stay below 1 at their highest too, so each takes at most a quarter of the room.
    room = 1 - garch.alpha - garch.beta
    alpha_reach, beta_reach = np.minimum(garch.alpha, room / 4), np.minimum(garch.beta, room / 4)
    omega = gbm.sigma**2 * gbm.dt * room
    return GARCH(
        omega=LogUniform(omega / 2, omega * 2),
        alpha=Uniform(garch.alpha - alpha_reach, garch.alpha + alpha_reach),
        beta=Uniform(garch.beta - beta_reach, garch.beta + beta_reach),
        mu=Uniform(gbm.mu - 2 * drift_error, gbm.mu + 2 * drift_error),
        corr=garch.corr,
        dt=garch.dt,
    )


def make_market(args: argparse.Namespace, envs: int, **options: Any) -> TensorEnv:
    """Market-v0 on the same terms, whether `options` give it a `model` or `data`."""
    terms = {"lookback": LOOKBACK, "episode_length": EPISODE_LENGTH, "transaction_cost": args.cost}
    return sekai.make_tensor("Market-v0", envs, device=args.device, **terms, **options)


class Allocator(nn.Module):
    """Weights [envs, assets + 1], cash last. All assets share one network, so it can trade new ones too."""

    def __init__(self, usual_move: float) -> None:
        super().__init__()
        self.usual_move = usual_move  # the size of a log return in the training rows
        self.network = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1), nn.Flatten(-2))

    def forward(self, seen: TensorDict) -> Tensor:
        listed = seen["assets", "mask"]
        count = listed.sum(-1, keepdim=True).clamp(min=1)
        returns = seen["assets", "values"][..., 0] / self.usual_move  # [envs, assets, lookback]
        trends = [returns[..., -rows:].sum(-1) / rows**0.5 for rows in (5, LOOKBACK)]
        held = seen["portfolio"][:, :-1] * count
        inputs = torch.stack([*trends, returns.abs().mean(-1), held], -1).clamp(-10, 10)
        scores = self.network(inputs / 2).masked_fill(~listed, -torch.inf)
        # With this score for cash, scores of 0 invest half of the equity, however many assets there are.
        return torch.cat([scores, count.log()], -1).softmax(-1)


def train(name: str, market: TensorEnv, usual_move: float, args: argparse.Namespace) -> Allocator:
    """Climb the gradient of an episode's log return after costs, through the market itself."""
    torch.manual_seed(args.seed)
    market.reset(seed=args.seed)
    policy = Allocator(usual_move).to(market.device)
    optimizer = torch.optim.Adam(policy.parameters(), LEARNING_RATE, maximize=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.iterations)
    for _ in tqdm(range(args.iterations), desc=f"training on {name}", disable=None):
        result, rewards = market.reset(), []
        for _ in range(EPISODE_LENGTH):
            result = market.step(policy(result["observation"]))
            rewards.append(result["reward"])
        optimizer.zero_grad()
        (torch.stack(rewards).mean() / usual_move).backward()
        optimizer.step()
        schedule.step()
    return policy


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prices", metavar="FILE", help="a file or folder of prices; default: made up")
    add("--price", help="the column of prices, where the file leaves it open")
    add("--names", nargs="+", help="the columns' names, for a file without a header")
    add("--dayfirst", action=argparse.BooleanOptionalAction, help="01/02 is in February")
    add("--decimal", help="the decimal mark, where the file leaves it open")
    add("--encoding", default="utf-8-sig")
    add("--cost", type=float, default=0.001, help="share of the traded value")
    add("--device", default="cpu", help="cpu, cuda, cuda:1 and so on")
    add("--seed", type=int, default=0)
    add("--iterations", type=int, default=150, help="gradient steps for each policy")
    add("--envs", type=int, default=128, help="episodes in a gradient step")
    add("--test-episodes", type=int, default=1000, help="windows of the held-out rows")
    args = parser.parse_args()
    if min(args.iterations, args.envs) < 1 or args.test_episodes < 2 or args.seed < 0:
        parser.error("--iterations and --envs must be at least 1, --test-episodes 2, and --seed 0")
    return parser, args


def main() -> dict[str, Allocator]:
    """Print the comparison, and return the two trained policies by name."""
    parser, args = parse_arguments()
    try:
        # `late` begins with the last training rows, which only fill its first lookback.
        early, late = load(args).split(TRAINING_SHARE, history=LOOKBACK)
        early = assets_to_train_on(early)
        training = {"differentiable": True, "autoreset": False, "info": False}
        markets = {
            "history": make_market(args, args.envs, data=early, **training),
            "simulation": make_market(args, args.envs, model=around_the_fit(early), **training),
        }
        held_out = make_market(args, args.test_episodes, data=late)
    except (ImportError, OSError, ValueError) as error:
        source = args.prices or "made-up prices"
        parser.exit(1, f"error: cannot train on {source}: {' '.join(str(error).split())}\n")

    print(f"trained on {early}\ntested on  {late[LOOKBACK:]}")
    usual_move = float(np.nanmean(np.abs(features.log_returns(early.prices))))
    learned = {name: train(name, market, usual_move, args) for name, market in markets.items()}
    policies = {**learned, **baselines.for_env(held_out)}
    print(f"\nlog return after costs, on held-out windows of {EPISODE_LENGTH} rows")
    print(sekai.evaluate(held_out, policies, args.test_episodes, args.seed + 1, baseline="history"))
    return learned


if __name__ == "__main__":
    main()
