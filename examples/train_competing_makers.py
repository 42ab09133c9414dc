"""Train competing market makers with multi-agent PPO, then plot spread and profit against their number."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import torch
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from tqdm import tqdm

import sekai
from sekai import baselines
from sekai.compat import Collector, MaskedMultiCategorical
from sekai.finance import ZeroIntelligenceFlow
from sekai.tensor import TensorEnv

ROLLOUT_STEPS = 16
EPOCHS = 2
MINIBATCHES = 4
LEARNING_RATE = 5e-3
GAMMA = 0.95
WIDTH = 64
OBSERVATION = [("agents", "book"), ("agents", "agent")]
FEATURES = ("agents", "features")

# An action is a bid level, an ask level and a market order.
CHOICES = [6, 6, 3]

# The default flow keeps the spread at one tick nearly always, whoever quotes. This one sends fewer orders,
# of one lot, and scatters them over ten ticks, which leaves a spread of about four for makers to act on.
# A maker cannot quote inside the spread: it narrows it by staying at a price that the others have left.
FLOW = ZeroIntelligenceFlow(limit_rate=1.5, market_rate=1, cancel_rate=0.05, offset_decay=0, mean_size=1)

# Wealth is marked at the mid. With the default limit and penalty, makers in a thin book can learn to buy
# together and walk the price up, for a profit that they could not sell for.
MAX_INVENTORY = 5
INVENTORY_PENALTY = 0.05

Policy = Callable[[TensorEnv, TensorDict], Tensor]


def features(book: Tensor, agent: Tensor) -> Tensor:
    """[..., 13] numbers of order one, from the book [..., levels, 4] and the maker's own state [..., 6]."""
    inventory = MAX_INVENTORY * agent[..., :1] / 2  # a good maker holds a lot or two
    resting, queues = agent[..., 2:4], agent[..., 4:].log1p()
    depth = book[..., :2, 1::2].flatten(-2).log1p() - 1
    gaps = (book[..., 1, ::2] - book[..., 0, ::2]).abs().log1p() - 1
    bid, bid_size, ask, ask_size = book[..., 0, :].split(1, -1)
    imbalance = (bid_size - ask_size) / (bid_size + ask_size).clamp(min=1)
    spread = (ask - bid).clamp(min=1).log() - 1
    return torch.cat([inventory, resting, queues, depth, gaps, 2 * imbalance, spread], -1)


class Network(nn.Module):
    """From one maker's features to numbers that begin at `start`."""

    def __init__(self, start: list[float]) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(13, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.head = nn.Linear(WIDTH, len(start))
        with torch.no_grad():
            self.head.weight.zero_()
            self.head.bias.copy_(torch.tensor(start))

    def forward(self, seen: Tensor) -> Tensor:
        return self.head(self.body(seen))


def make_market(books: int, makers: int, args: argparse.Namespace, *, info: bool) -> TensorEnv:
    """Books in which all makers decide at once, and reach the queue in a random order."""
    return sekai.make_tensor(
        "LimitOrderBook-v0",
        books,
        n_agents=makers,
        tie_break="random",
        flow=FLOW,
        max_inventory=MAX_INVENTORY,
        inventory_penalty=INVENTORY_PENALTY,
        session_length=args.session_length,
        device=args.device,
        compile=args.compile,
        info=info,
    )


def train(market: TensorEnv, makers: int, args: argparse.Namespace) -> Policy:
    """Run independent PPO: the makers share their networks, but each seeks its own reward alone."""
    env = sekai.compat.to_torchrl(market)
    env.set_seed(args.seed)
    torch.manual_seed(args.seed)

    # The features have no weights, so they are computed once for each step, and not for each update.
    describe = TensorDictModule(features, in_keys=OBSERVATION, out_keys=[FEATURES])
    # Every quote is equally likely at first. Market orders pay the spread, so they start rare.
    dealer = Network([0.0] * 12 + [-3.0, 0.0, -3.0]).to(market.device)
    actor = ProbabilisticActor(
        TensorDictModule(dealer, in_keys=[FEATURES], out_keys=[("agents", "logits")]),
        in_keys={"logits": ("agents", "logits"), "mask": ("agents", "action_mask")},
        out_keys=[env.action_key],
        distribution_class=MaskedMultiCategorical,
        distribution_kwargs={"nvec": CHOICES},
        return_log_prob=True,
    )
    keys = {
        "reward": env.reward_key,
        "value": ("agents", "state_value"),
        "advantage": ("agents", "advantage"),
        "value_target": ("agents", "value_target"),
        "done": ("agents", "done"),
        "terminated": ("agents", "terminated"),
    }
    critic = TensorDictModule(Network([0.0]).to(market.device), in_keys=[FEATURES], out_keys=[keys["value"]])
    advantage = GAE(gamma=GAMMA, lmbda=0.7, value_network=critic, average_gae=True, device=market.device)
    advantage.set_keys(**keys)
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False)
    loss.set_keys(action=env.action_key, sample_log_prob=actor.log_prob_key, **keys)
    optimizer = torch.optim.Adam(loss.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=args.iterations)

    frames = market.num_envs * ROLLOUT_STEPS
    collector = Collector(
        env,
        TensorDictSequential(describe, actor),
        frames_per_batch=frames,
        total_frames=frames * args.iterations,
        auto_register_policy_transforms=False,
    )
    progress = tqdm(collector, total=args.iterations, desc=f"training {makers} to a book", disable=None)
    for rollout in progress:
        # A session ends for all makers at once, so its flags are at the root. GAE wants one for each reward.
        reward = rollout["next", env.reward_key]
        for flag in ("done", "terminated"):
            rollout["next", "agents", flag] = rollout["next", flag].unsqueeze(-2).expand_as(reward)
        describe(rollout["next"])
        with torch.no_grad():
            samples = advantage(rollout).exclude("next", ("agents", "trades"), *OBSERVATION).reshape(-1)
        for _ in range(EPOCHS):
            for rows in torch.randperm(frames, device=market.device).chunk(MINIBATCHES):
                losses = loss(samples[rows])
                optimizer.zero_grad()
                (losses["loss_objective"] + losses["loss_critic"]).backward()
                optimizer.step()
        schedule.step()
        progress.set_postfix(reward_per_step=f"{reward.mean():.3f}", refresh=False)
    collector.shutdown()

    def learned(market: TensorEnv, seen: TensorDict) -> Tensor:
        logits = dealer(features(seen["book"], seen["agent"]))
        return MaskedMultiCategorical(logits, market.action_mask(), CHOICES).mode

    return learned


def profits(market: TensorEnv, line_up: list[Policy], seed: int) -> pd.DataFrame:
    """The return in each session (a row) of each maker (a column), with a policy for each."""
    policies = {f"trader_{seat}": policy for seat, policy in enumerate(line_up)}
    return sekai.evaluate(market, policies, episodes=market.num_envs, seed=seed, progress=False).returns


@torch.no_grad()
def spreads(market: TensorEnv, policy: Policy, seed: int) -> pd.Series:
    """The mean spread in each session, when every maker follows `policy`."""
    result, seen = market.reset(seed=seed), []
    for _ in range(market.n_steps):
        result = market.step(policy(market, result["observation"]))
        seen.append(result["info", "spread"][:, 0])
    return pd.Series(torch.stack(seen).float().mean(0).cpu().numpy())


def score(market: TensorEnv, makers: int, learned: Policy, seed: int) -> pd.DataFrame:
    """A row for each session. The makers in a book are not independent, so their mean is one sample."""
    skew = baselines.inventory_skew
    return pd.DataFrame(
        {
            ("spread", "no quotes"): spreads(market, baselines.no_quotes, seed),
            ("spread", "inventory skew"): spreads(market, skew, seed),
            ("spread", "learned"): spreads(market, learned, seed),
            ("profit", "inventory skew"): profits(market, [skew] * makers, seed).mean(axis=1),
            ("profit", "learned"): profits(market, [learned] * makers, seed).mean(axis=1),
            # Would one of the learned makers do better to switch to the rule?
            ("profit", "skew among learned"): profits(market, [skew] + [learned] * (makers - 1), seed)[
                "trader_0"
            ],
        }
    )


def plot(means: pd.DataFrame, margins: pd.DataFrame, episodes: int) -> Figure:
    """The spread and the profit, from tables with a row for each number of makers."""
    styles = {
        "learned": {"color": "#2a6fb0", "fmt": "o-"},
        "inventory skew": {"color": "#e08a1e", "fmt": "s-"},
        "skew among learned": {"color": "#2e8b67", "fmt": "^--"},
        "no quotes": {"color": "#9aa0a6", "fmt": ":"},
    }
    labels = {
        "spread": "Mean spread (ticks)",
        "profit": "Profit per maker, less inventory penalty (ticks a session)",
    }
    figure = Figure(figsize=(10, 4.2), dpi=120, layout="constrained")
    for axes, (measure, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for name, style in styles.items():
            if (column := (measure, name)) in means:
                axes.errorbar(
                    means.index, means[column], margins[column], label=name, ms=4, capsize=3, **style
                )
        axes.set_xscale("log", base=2)
        axes.set_xticks(means.index, means.index.astype(str))
        axes.minorticks_off()
        axes.set_xlabel("Makers in the book")
        axes.set_title(label, loc="left", fontsize=11)
        axes.set_ylim(bottom=min(0, (means - margins)[measure].min().min()))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e8eaed")
        axes.legend(frameon=False, loc="lower left")
    figure.supxlabel(f"Bars are 95% confidence intervals over {episodes:,} fresh sessions.", fontsize=9)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1 and so on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--makers", type=int, nargs="+", default=[1, 2, 4, 8], help="the numbers to compare")
    parser.add_argument("--iterations", type=int, default=70, help="rollouts to train on, for each number")
    parser.add_argument("--traders", type=int, default=1024, help="makers in all the training books together")
    parser.add_argument("--test-episodes", type=int, default=1024, help="fresh sessions to score on")
    parser.add_argument("--session-length", type=float, default=100.0, help="decisions in an episode")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="step in plain torch")
    parser.add_argument("--plot", type=Path, default="competing_makers.png", help="where to save the figure")
    args = parser.parse_args()
    if min(args.iterations, args.traders, *args.makers) < 1 or args.seed < 0:
        parser.error("--iterations, --traders and --makers must be at least 1, and --seed at least 0")
    if args.test_episodes < 30:
        parser.error("--test-episodes must be at least 30, as the intervals take the means to be normal")
    formats = FigureCanvasBase.get_supported_filetypes()
    if not args.plot.parent.is_dir() or args.plot.suffix[1:].lower() not in formats:
        parser.error(f"--plot must be a .png, .pdf or other image in a folder that exists, got {args.plot}")
    try:
        # With more makers there are fewer books, so that every policy learns from as many decisions.
        markets = {
            makers: (
                make_market(math.ceil(args.traders / makers), makers, args, info=False),
                make_market(args.test_episodes, makers, args, info=True),
            )
            for makers in sorted(set(args.makers))
        }
    except ValueError as error:
        parser.exit(1, f"error: {error}\n")

    scores = {}
    for makers, (training, testing) in markets.items():
        learned = train(training, makers, args)
        scores[makers] = score(testing, makers, learned, args.seed + 1)

    sessions = pd.concat(scores, names=["makers"]).groupby("makers")
    means, margins = sessions.mean(), 1.96 * sessions.sem()
    table = means.map("{:.2f}".format) + margins.map(" ± {:.2f}".format)
    print(f"mean spread in ticks\n{table['spread'].reset_index().to_string(index=False)}")
    print("profit per maker in ticks, less the inventory penalty; no quotes earn 0")
    print(table["profit"].reset_index().to_string(index=False))
    print(f"{args.test_episodes:,} fresh sessions; ± is the 95% confidence interval, for one training run.")
    plot(means, margins, args.test_episodes).savefig(args.plot)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
