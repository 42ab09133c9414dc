"""Learn to make markets in recorded order flow with masked PPO, then score it on the part it never saw."""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from tqdm import tqdm

import sekai
from sekai import baselines
from sekai.compat import MaskedMultiCategorical
from sekai.finance import BookData, read_book
from sekai.tensor import ActionMaskObservation, NormalizeReward, TensorEnv

TRAINING_SHARE = 0.7
ROLLOUT_STEPS = 32
EPOCHS = 2
MINIBATCHES = 4
LEARNING_RATE = 3e-3
GAMMA = 0.95
WIDTH = 32
OBSERVATION = ["book", "agent"]

# An action is a bid level, an ask level and a market order.
CHOICES = [6, 6, 3]


class Scales(NamedTuple):
    """What is usual for an instrument."""

    spread: float  # in ticks
    variance: float  # of the mid, in squared ticks a second
    queue: float  # lots at a best price
    trade: int  # lots


def measure(data: BookData, args: argparse.Namespace) -> Scales:
    """Watch sessions of `data` without trading."""
    market = make_market(data, 256, args)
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
    return Scales(
        spread=(touch[:, 2] - touch[:, 0]).median().item(),
        variance=torch.stack(mids).diff(dim=0).square().mean().item() / args.decision_interval,
        queue=touch[:, 1::2].median().item(),
        trade=int(sizes[sizes > 0].median()),
    )


def choose_terms(scales: Scales, args: argparse.Namespace) -> dict[str, float]:
    """The dealer's size, limit and penalty: as the flags say, or else to suit the instrument."""
    size, limit, penalty = args.order_size, args.max_inventory, args.inventory_penalty
    if size is None:
        size = scales.trade if limit is None else min(scales.trade, limit)
    if limit is None:
        limit = 5 * size
    if penalty is None:
        # Holding an order until the mid has strayed by `reach` ticks costs a tenth of that for each lot.
        reach = max(scales.spread, math.sqrt(scales.variance))
        penalty = 0.1 * scales.variance / (reach * max(size, 1))
    return {"order_size": size, "max_inventory": limit, "inventory_penalty": penalty}


def make_market(data: BookData, books: int, args: argparse.Namespace, **options: float) -> TensorEnv:
    """`books` sessions at once, which start at random times in `data`."""
    return sekai.make_tensor(
        "BookReplay-v0",
        books,
        device=args.device,
        data=data,
        session_length=args.session_length,
        decision_interval=args.decision_interval,
        latency=args.latency,
        maker_fee=args.maker_fee,
        taker_fee=args.taker_fee,
        **options,
    )


class Network(nn.Module):
    """From an observation to numbers for each side, [..., 2, len(start)], that begin at `start`.

    The ask is treated as the bid of a mirrored book. A recording is one path of prices, and a network that
    could tell the sides apart would learn to bet on the way that this path happened to go.
    """

    def __init__(self, start: list[float], scales: Scales, orders_allowed: float) -> None:
        super().__init__()
        self.scales, self.orders_allowed = scales, orders_allowed
        self.body = nn.Sequential(nn.Linear(11, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.head = nn.Linear(WIDTH, len(start))
        with torch.no_grad():
            self.head.weight.zero_()
            self.head.bias.copy_(torch.tensor(start))

    def features(self, book: Tensor, agent: Tensor) -> Tensor:
        """[..., 2, 11] numbers of order one, from the book [..., levels, 4] and own state [..., 6]."""
        bid, bid_size, ask, ask_size = book[..., 0, :].split(1, -1)
        spread = 2 * ((ask - bid).clamp(min=1) / self.scales.spread).log()
        imbalance = 2 * (bid_size - ask_size) / (bid_size + ask_size).clamp(min=1)
        signed = torch.cat([agent[..., :1] * self.orders_allowed, imbalance], -1)
        # Each row of `pairs` has a number for the bid, and the same for the ask.
        resting, ahead, depth = agent[..., None, 2:4], agent[..., None, 4:], book[..., :2, 1::2]
        pairs = torch.cat([resting, (torch.cat([ahead, depth], -2) / self.scales.queue).log1p()], -2)
        as_bid = torch.cat([spread, signed, pairs.flatten(-2)], -1)
        as_ask = torch.cat([spread, -signed, pairs.flip(-1).flatten(-2)], -1)
        return torch.stack([as_bid, as_ask], -2)

    def forward(self, book: Tensor, agent: Tensor) -> Tensor:
        return self.head(self.body(self.features(book, agent)))


class Dealer(Network):
    """The logits of the bid levels, the ask levels, and selling, waiting or buying at the market."""

    def __init__(self, scales: Scales, orders_allowed: float) -> None:
        # Every quote is equally likely at first. Market orders pay the spread, so they start rare.
        super().__init__([0.0] * CHOICES[0] + [-4.0], scales, orders_allowed)

    def forward(self, book: Tensor, agent: Tensor) -> Tensor:
        sides = super().forward(book, agent)
        buy, sell = sides[..., -1].split(1, -1)
        return torch.cat([sides[..., :-1].flatten(-2), sell, torch.zeros_like(buy), buy], -1)


class Critic(Network):
    """The value of a state, which is that of its mirror image too."""

    def __init__(self, scales: Scales, orders_allowed: float) -> None:
        super().__init__([0.0], scales, orders_allowed)

    def forward(self, book: Tensor, agent: Tensor) -> Tensor:
        return super().forward(book, agent).mean(-2)


def train(market: TensorEnv, scales: Scales, args: argparse.Namespace) -> Dealer:
    """Run PPO on sessions of the training part."""
    env = sekai.compat.to_torchrl(ActionMaskObservation(NormalizeReward(market, GAMMA)))
    env.set_seed(args.seed)

    units = (scales, market.max_inventory / market.order_size)
    dealer = Dealer(*units).to(market.device)
    actor = ProbabilisticActor(
        TensorDictModule(dealer, in_keys=OBSERVATION, out_keys=["logits"]),
        in_keys={"logits": "logits", "mask": "action_mask"},
        distribution_class=MaskedMultiCategorical,
        distribution_kwargs={"nvec": CHOICES},
        return_log_prob=True,
    )
    critic = ValueOperator(Critic(*units).to(market.device), in_keys=OBSERVATION)
    advantage = GAE(gamma=GAMMA, lmbda=0.8, value_network=critic, average_gae=True, device=market.device)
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
    progress = tqdm(collector, total=args.iterations, desc="training")
    for rollout in progress:
        with torch.no_grad():
            samples = advantage(rollout).exclude("next", "trades").reshape(-1)
        for _ in range(EPOCHS):
            for rows in torch.randperm(frames, device=market.device).chunk(MINIBATCHES):
                losses = loss(samples[rows])
                optimizer.zero_grad()
                (losses["loss_objective"] + losses["loss_critic"]).backward()
                optimizer.step()
        schedule.step()
        progress.set_postfix(scaled_reward=f"{rollout['next', 'reward'].mean():.4f}", refresh=False)
    collector.shutdown()
    return dealer


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--book", type=Path, action="append", metavar="FILE", help="repeat for more files; default: made up")
    add("--symbol", help="the instrument, if the files hold several")
    add("--tick-size", type=float, help="in currency; default: inferred")
    add("--lot-size", type=float, help="in units; default: inferred")
    add("--session-length", type=float, default=300.0, help="seconds in an episode")
    add("--decision-interval", type=float, default=1.0, help="seconds between decisions")
    add("--latency", type=float, default=0.0, help="seconds until an action reaches the book")
    add("--maker-fee", type=float, default=0.0, help="share of a quote's traded value; below 0, a rebate")
    add("--taker-fee", type=float, default=0.0, help="share of a market order's traded value")
    add("--order-size", type=int, help="in lots; default: the training part's median trade")
    add("--max-inventory", type=int, help="in lots; default: five orders")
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
        if args.book:
            data = read_book(args.book, symbol=args.symbol, tick_size=args.tick_size, lot_size=args.lot_size)
        else:
            data = BookData.simulate()
        earlier, later = data.split(TRAINING_SHARE)
        scales = measure(earlier, args)
        terms = choose_terms(scales, args)
        training = make_market(earlier, args.books, args, compile=args.compile, info=False, **terms)
        testing = make_market(later, args.books, args, info=False, **terms)
    except (ValueError, OSError, ImportError) as error:
        parser.exit(1, f"error: {error}\n")

    print(f"trained on {earlier}\ntested on  {later}")
    print(
        f"order size {training.order_size}, inventory limit {training.max_inventory}, "
        f"inventory penalty {training.inventory_penalty:.3g}"
    )
    torch.manual_seed(args.seed)
    dealer = train(training, scales, args)

    def learned(seen: TensorDict) -> Tensor:
        logits = dealer(seen["book"], seen["agent"])
        return MaskedMultiCategorical(logits, seen["action_mask"], CHOICES).mode

    policies = {
        "no quotes": baselines.no_quotes,
        "inventory skew": baselines.inventory_skew,
        "join both quotes": baselines.join_both_quotes,
        "learned": learned,
    }
    result = sekai.evaluate(
        ActionMaskObservation(testing), policies, args.books, args.seed + 1, baseline="inventory skew"
    )
    unit = data.tick_size * data.lot_size
    print(f"\nreturn after fees and the penalty, in ticks times lots ({unit:g} in currency)\n{result}")
    if args.plot:
        result.plot_episode("learned").savefig(args.plot)
        print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
