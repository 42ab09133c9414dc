"""Learn to quote, or to work an order, in recorded order flow with masked PPO; score it on the later part."""

import argparse
import math
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from tqdm import tqdm

import sekai
from sekai import baselines
from sekai.compat import Collector, MaskedMultiCategorical
from sekai.finance import BookData, read_books
from sekai.tensor import ActionMaskObservation, NormalizeReward, TensorEnv

TRAINING_SHARE = 0.7
ROLLOUT_STEPS = 32
EPOCHS = 2
MINIBATCHES = 4
LEARNING_RATE = 3e-3
WIDTH = 32
HALF_LIVES = (2, 10)  # decisions over which order-flow imbalance is smoothed
SHARE_OF_VOLUME = 0.05  # that the default order is of an episode's usual volume
SLICES = 20  # in that order


class Part(NamedTuple):
    """The earlier or the later part of each instrument, and what the agent is shown beside its book."""

    data: list[BookData]
    features: list[pd.DataFrame]


class Scales(NamedTuple):
    """What is usual for the instruments."""

    spread: float  # in ticks
    variance: float  # of the mid, in squared ticks a second
    queue: float  # lots at a best price
    trade: int  # lots
    volume: float  # lots in an episode


def split(books: list[BookData], args: argparse.Namespace) -> tuple[Part, Part]:
    """The parts to train on and to test on. Features are scaled by the first alone."""
    earlier, later = map(list, zip(*(book.split(TRAINING_SHARE) for book in books), strict=True))
    features = []
    for book, known in zip(books, earlier, strict=True):
        bars = book.bars(args.decision_interval)
        imbalance = bars["order_flow_imbalance"]
        flow = pd.DataFrame({f"flow_{life}": imbalance.ewm(halflife=life).mean() for life in HALF_LIVES})
        usual = flow[: known.end].std().replace(0, 1)
        features.append((flow / usual).clip(-3, 3).assign(tick_in_bps=1e4 * book.tick_size / bars["mid"]))
    return Part(earlier, features), Part(later, features)


def measure(part: Part, args: argparse.Namespace) -> Scales:
    """Watch sessions without trading."""
    market = make_market("BookReplay-v0", part, 256, args)
    result = market.reset(seed=args.seed)
    touches, trades, mids = [], [], [result["info", "mid_price"]]
    for _ in range(market.n_steps):
        result = market.step(baselines.no_quotes(market, result["observation"]))
        touches.append(result["observation", "book"][:, 0])
        trades.append(result["observation", "trades", "values"][..., 1])
        mids.append(result["info", "mid_price"])
    touch, sizes = torch.cat(touches), torch.cat(trades)
    if not sizes.any():
        raise ValueError("there are no trades to learn from")
    volumes = [book.bars(args.decision_interval)["volume"].mean() / book.lot_size for book in part.data]
    return Scales(
        spread=(touch[:, 2] - touch[:, 0]).median().item(),
        variance=torch.stack(mids).diff(dim=0).square().mean().item() / args.decision_interval,
        queue=touch[:, 1::2].median().item(),
        trade=int(sizes[sizes > 0].median()),
        volume=market.n_steps * sum(volumes) / len(volumes),
    )


def quoting_terms(scales: Scales, args: argparse.Namespace) -> dict[str, Any]:
    """The dealer's size, limit and penalty: as the flags say, or else to suit the instrument."""
    size, limit, penalty = args.order_size, args.max_inventory, args.inventory_penalty
    if size is None:
        size = scales.trade if limit is None else min(scales.trade, limit)
    if limit is None:
        limit = 5 * size
    if penalty is None:
        # Holding an order until the mid has strayed by `reach` ticks costs a tenth of that for each lot.
        reach = max(scales.spread, math.sqrt(scales.variance))
        penalty = float(f"{0.1 * scales.variance / (reach * max(size, 1)):.3g}")
    return {"order_size": size, "max_inventory": limit, "inventory_penalty": penalty}


def execution_terms(scales: Scales, args: argparse.Namespace) -> dict[str, Any]:
    """Purchases and sales of one size, by quotes that may be up to five ticks inside the spread."""
    lots = args.initial_inventory
    if lots is None:
        lots = max(round(SHARE_OF_VOLUME * scales.volume), 1)
    size = math.ceil(lots / SLICES) if args.order_size is None else args.order_size
    return {"order_size": size, "initial_inventory": lots, "side": "both", "max_improvement": 5}


def make_market(id: str, part: Part, books: int, args: argparse.Namespace, **options: Any) -> TensorEnv:
    """`books` sessions at once, which start at random times in any of the instruments."""
    return sekai.make_tensor(
        id,
        books,
        device=args.device,
        data=part.data,
        features=part.features,
        session_length=args.session_length,
        decision_interval=args.decision_interval,
        latency=args.latency,
        maker_fee=args.maker_fee,
        taker_fee=args.taker_fee,
        **options,
    )


def network(inputs: int, start: list[float]) -> nn.Sequential:
    """Its outputs begin at `start`."""
    head = nn.Linear(WIDTH, len(start))
    with torch.no_grad():
        head.weight.zero_()
        head.bias.copy_(torch.tensor(start))
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), head)


def spread_and_imbalance(book: Tensor, scales: Scales) -> tuple[Tensor, Tensor]:
    """Each [..., 1] and of order one, from the book [..., levels, 4]."""
    bid, bid_size, ask, ask_size = book[..., 0, :].split(1, -1)
    spread = 2 * ((ask - bid).clamp(min=1) / scales.spread).log()
    return spread, 2 * (bid_size - ask_size) / (bid_size + ask_size).clamp(min=1)


class BothSides(nn.Module):
    """From a dealer's observation to numbers for each side, [..., 2, len(start)], that begin at `start`.

    The ask is treated as the bid of a mirrored book. A recording is one path of prices, and a network that
    could tell the sides apart would learn to bet on the way that this path happened to go.
    """

    keys = ("book", "agent", "features")

    def __init__(self, start: list[float], scales: Scales, orders_allowed: float) -> None:
        super().__init__()
        self.scales, self.orders_allowed, self.layers = scales, orders_allowed, network(13, start)

    def forward(self, book: Tensor, agent: Tensor, features: Tensor) -> Tensor:
        spread, imbalance = spread_and_imbalance(book, self.scales)
        signed = torch.cat([agent[..., :1] * self.orders_allowed, imbalance, features[..., :2]], -1)
        # Each row of `pairs` has a number for the bid, and the same for the ask.
        resting, ahead, depth = agent[..., None, 2:4], agent[..., None, 4:], book[..., :2, 1::2]
        pairs = torch.cat([resting, (torch.cat([ahead, depth], -2) / self.scales.queue).log1p()], -2)
        as_bid = torch.cat([spread, signed, pairs.flatten(-2)], -1)
        as_ask = torch.cat([spread, -signed, pairs.flip(-1).flatten(-2)], -1)
        return self.layers(torch.stack([as_bid, as_ask], -2))


class Dealer(BothSides):
    """The logits of the six bid levels, the six ask levels, and selling, waiting or buying at the market."""

    def __init__(self, scales: Scales, orders_allowed: float) -> None:
        # Every quote is equally likely at first. Market orders pay the spread, so they start rare.
        super().__init__([0.0] * 6 + [-4.0], scales, orders_allowed)

    def forward(self, book: Tensor, agent: Tensor, features: Tensor) -> Tensor:
        sides = super().forward(book, agent, features)
        buy, sell = sides[..., -1].split(1, -1)
        return torch.cat([sides[..., :-1].flatten(-2), sell, torch.zeros_like(buy), buy], -1)


class DealersCritic(BothSides):
    """The value of a state, which is that of its mirror image too."""

    def __init__(self, scales: Scales, orders_allowed: float) -> None:
        super().__init__([0.0], scales, orders_allowed)

    def forward(self, book: Tensor, agent: Tensor, features: Tensor) -> Tensor:
        return super().forward(book, agent, features).mean(-2)


class Seller(nn.Module):
    """From the observation of an execution to numbers that begin at `start`. A purchase shows as a sale."""

    keys = ("book", "agent", "features", "side")

    def __init__(self, start: list[float], scales: Scales) -> None:
        super().__init__()
        self.scales, self.layers = scales, network(11, start)

    def forward(self, book: Tensor, agent: Tensor, features: Tensor, side: Tensor) -> Tensor:
        left, time_left, resting, ahead, _ = agent.split(1, -1)
        lots = (torch.cat([ahead, book[..., 0, 1:2]], -1) / self.scales.queue).log1p()
        flow = -side * features[..., :2]  # the market mirrors all but the features
        market = [*spread_and_imbalance(book, self.scales), flow, features[..., 2:]]
        return self.layers(torch.cat([*market, left, time_left, 2 * (left - time_left), resting, lots], -1))


def paper_gain(seen: TensorDict) -> Tensor:
    """[..., 1] what the mid's move has made on the lots that are left, in basis points of the whole order."""
    return seen["agent"][..., :1] * seen["agent"][..., 4:] * seen["features"][..., 2:]


def train(market: TensorEnv, scales: Scales, args: argparse.Namespace) -> nn.Module:
    """Run PPO on sessions of the training part."""
    choices = market.action_space.nvec.tolist()
    if args.task == "quoting":
        units = (scales, market.max_inventory / market.order_size)
        policy, value, gamma = Dealer(*units), DealersCritic(*units), 0.95
        market = NormalizeReward(market, gamma)
    else:  # the whole order counts, however late it trades; market orders start rare
        start = [0.0] * choices[0] + [0.0] + [-5.0] * (choices[1] - 1)
        policy, value, gamma = Seller(start, scales), Seller([0.0], scales), 1.0
    env = sekai.compat.to_torchrl(ActionMaskObservation(market))
    env.set_seed(args.seed)

    actor = ProbabilisticActor(
        TensorDictModule(policy.to(market.device), in_keys=list(policy.keys), out_keys=["logits"]),
        in_keys={"logits": "logits", "mask": "action_mask"},
        distribution_class=MaskedMultiCategorical,
        distribution_kwargs={"nvec": choices},
        return_log_prob=True,
    )
    critic = ValueOperator(value.to(market.device), in_keys=list(value.keys))
    advantage = GAE(gamma=gamma, lmbda=0.8, value_network=critic, average_gae=True, device=market.device)
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False)
    optimizer = torch.optim.Adam(loss.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=args.iterations)

    frames = market.num_envs * ROLLOUT_STEPS
    collector = Collector(
        env,
        actor,
        frames_per_batch=frames,
        total_frames=frames * args.iterations,
        track_traj_ids=False,
        auto_register_policy_transforms=False,
    )
    progress = tqdm(collector, total=args.iterations, desc="training", disable=None)
    for rollout in progress:
        if args.task == "execution":  # a move of the mid then counts when it happens; the total is the same
            rollout["next", "reward"] += paper_gain(rollout["next"]) - paper_gain(rollout)
        with torch.no_grad():
            samples = advantage(rollout).exclude("next", "trades").reshape(-1)
        for _ in range(EPOCHS):
            for rows in torch.randperm(frames, device=market.device).chunk(MINIBATCHES):
                losses = loss(samples[rows])
                optimizer.zero_grad()
                (losses["loss_objective"] + losses["loss_critic"]).backward()
                optimizer.step()
        schedule.step()
        progress.set_postfix(reward=f"{rollout['next', 'reward'].mean():.4f}", refresh=False)
    collector.shutdown()
    return policy


def rivals(earlier: Part, later: Part, args: argparse.Namespace) -> dict[str, Any]:
    """The baselines of the task. The first is the one that differences are taken from."""
    if args.task == "quoting":
        names = ("inventory_skew", "no_quotes", "join_both_quotes")
        return {name.replace("_", " "): getattr(baselines, name) for name in names}
    # The beginning of a single day says nothing of the volume at its end. VWAP is then told that volume.
    if all(book.end - book.start > pd.Timedelta(days=1) for book in earlier.data):
        vwap = {"vwap": baselines.vwap(earlier.data)}
    else:
        vwap = {"vwap in hindsight": baselines.vwap(later.data)}
    return {"twap": baselines.twap, **vwap, "passive twap": baselines.passive_twap}


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--task", choices=("quoting", "execution"), default="quoting")
    add("--book", type=Path, action="append", metavar="FILE", help="repeat for more days or instruments")
    add("--symbol", help="the instrument, if the files hold several")
    add("--tick-size", type=float, help="in currency; default: inferred")
    add("--lot-size", type=float, help="in units; default: inferred")
    add("--session-length", type=float, default=300.0, help="seconds in an episode")
    add("--decision-interval", type=float, default=1.0, help="seconds between decisions")
    add("--latency", type=float, default=0.0, help="seconds until an action reaches the book")
    add("--maker-fee", type=float, default=0.0, help="share of a quote's traded value; below 0, a rebate")
    add("--taker-fee", type=float, default=0.0, help="share of a market order's traded value")
    add("--order-size", type=int, help="in lots; default: the median trade, or a 20th of the order")
    add("--initial-inventory", type=int, help="lots to execute; default: 5%% of an episode's volume")
    add("--max-inventory", type=int, help="lots, for quoting; default: five orders")
    add("--inventory-penalty", type=float, help="ticks a squared lot and second; default: by volatility")
    add("--device", default="cpu", help="cpu, cuda, cuda:1 and so on")
    add("--seed", type=int, default=0)
    add("--iterations", type=int, default=150, help="rollouts to train on")
    add("--books", type=int, default=512, help="sessions that step at once, and episodes in the test")
    add("--compile", action=argparse.BooleanOptionalAction, help="as in make_tensor, for the training market")
    add("--plot", type=Path, metavar="PATH", help="where to save a figure of one test episode")
    args = parser.parse_args()
    if args.iterations < 1 or args.books < 2 or args.seed < 0:
        parser.error("--iterations must be at least 1, --books at least 2, and --seed at least 0")
    if args.plot and (not args.plot.parent.is_dir() or args.plot.suffix not in (".png", ".pdf", ".svg")):
        parser.error(f"--plot must be a .png, .pdf or .svg in a folder that exists, got {args.plot}")
    return parser, args


def main() -> None:
    parser, args = parse_arguments()
    try:
        reading = {"symbol": args.symbol, "tick_size": args.tick_size, "lot_size": args.lot_size}
        earlier, later = split(read_books(args.book, **reading) if args.book else [BookData.simulate()], args)
        scales = measure(earlier, args)
        if args.task == "quoting":
            id, terms = "BookReplay-v0", quoting_terms(scales, args)
        else:
            id, terms = "ExecutionReplay-v0", execution_terms(scales, args)
        training = make_market(id, earlier, args.books, args, compile=args.compile, info=False, **terms)
        testing = make_market(id, later, args.books, args, info=False, **terms)
    except (ValueError, OSError, ImportError) as error:
        parser.exit(1, f"error: {error}\n")

    for first, second in zip(earlier.data, later.data, strict=True):
        print(f"trained on {first}\ntested on  {second}")
    print(", ".join(f"{name} {value}" for name, value in terms.items()))
    torch.manual_seed(args.seed)
    policy = train(training, scales, args)

    def learned(seen: TensorDict) -> Tensor:
        logits = policy(*(seen[key] for key in policy.keys))
        return MaskedMultiCategorical(logits, seen["action_mask"], testing.action_space.nvec.tolist()).mode

    policies = rivals(earlier, later, args) | {"learned": learned}
    result = sekai.evaluate(ActionMaskObservation(testing), policies, args.books, args.seed + 1)
    unit = "and the penalty, in ticks times lots" if args.task == "quoting" else "in basis points"
    print(f"\nreturn after fees {unit}\n{result}")
    if args.plot:
        result.plot_episode("learned").savefig(args.plot)
        print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
