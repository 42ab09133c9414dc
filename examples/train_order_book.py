"""Learn to make markets in a limit order book with masked PPO, then score it beside two simple rules."""

import argparse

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
from sekai.tensor import ActionMaskObservation, TensorEnv

ROLLOUT_STEPS = 16
EPOCHS = 2
MINIBATCHES = 4
LEARNING_RATE = 5e-3
GAMMA = 0.95
WIDTH = 64
OBSERVATION = ["book", "agent"]

# An action is a bid level, an ask level and a market order.
CHOICES = [6, 6, 3]


def features(book: Tensor, agent: Tensor) -> Tensor:
    """[..., 11] numbers of order one, from the book [..., levels, 4] and the trader's own state [..., 6]."""
    inventory = 10 * agent[..., :1]  # a good dealer holds a lot or two of the 20 allowed
    resting, queues = agent[..., 2:4], agent[..., 4:].log1p() / 2
    depth = book[..., :2, 1::2].flatten(-2).log1p() - 2
    bid, bid_size, ask, ask_size = book[..., 0, :].split(1, -1)
    imbalance = (bid_size - ask_size) / (bid_size + ask_size).clamp(min=1)
    return torch.cat([inventory, resting, queues, depth, 2 * imbalance, ask - bid - 1], -1)


class Network(nn.Module):
    """From an observation to numbers that begin at `start`."""

    def __init__(self, start: list[float]) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(11, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.head = nn.Linear(WIDTH, len(start))
        with torch.no_grad():
            self.head.weight.zero_()
            self.head.bias.copy_(torch.tensor(start))

    def forward(self, book: Tensor, agent: Tensor) -> Tensor:
        return self.head(self.body(features(book, agent)))


def train(market: TensorEnv, args: argparse.Namespace) -> Network:
    """Run PPO on simulated sessions."""
    env = sekai.compat.to_torchrl(market)
    env.set_seed(args.seed)

    # Every quote is equally likely at first. Market orders pay the spread, so they start rare.
    dealer = Network([0.0] * 12 + [-3.0, 0.0, -3.0]).to(market.device)
    actor = ProbabilisticActor(
        TensorDictModule(dealer, in_keys=OBSERVATION, out_keys=["logits"]),
        in_keys={"logits": "logits", "mask": "action_mask"},
        distribution_class=MaskedMultiCategorical,
        distribution_kwargs={"nvec": CHOICES},
        return_log_prob=True,
    )
    critic = ValueOperator(Network([0.0]).to(market.device), in_keys=OBSERVATION)
    advantage = GAE(gamma=GAMMA, lmbda=0.7, value_network=critic, average_gae=True, device=market.device)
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
        progress.set_postfix(reward_per_step=f"{rollout['next', 'reward'].mean():.3f}", refresh=False)
    collector.shutdown()
    return dealer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1 and so on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=80, help="rollouts to train on")
    parser.add_argument("--books", type=int, default=1024, help="books that step at once")
    parser.add_argument("--session-length", type=float, default=300.0, help="decisions in an episode")
    parser.add_argument("--warmup", type=float, default=20.0, help="time that a book runs before a session")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="run the market eagerly")
    args = parser.parse_args()
    if args.iterations < 1 or args.seed < 0:
        parser.error("--iterations must be at least 1, and --seed at least 0")
    try:
        books = sekai.make_tensor(
            "LimitOrderBook-v0",
            args.books,
            device=args.device,
            compile=args.compile,
            info=False,
            session_length=args.session_length,
            warmup=args.warmup,
        )
    except ValueError as error:
        parser.exit(1, f"error: {error}\n")

    # Training and scoring share one batch, so that it is compiled once.
    market = ActionMaskObservation(books)
    torch.manual_seed(args.seed)
    dealer = train(market, args)

    def learned(seen: TensorDict) -> Tensor:
        logits = dealer(seen["book"], seen["agent"])
        return MaskedMultiCategorical(logits, seen["action_mask"], CHOICES).mode

    policies = {
        "no quotes": baselines.no_quotes,
        "inventory skew": baselines.inventory_skew,
        "learned": learned,
    }
    result = sekai.evaluate(
        market, policies, episodes=args.books, seed=args.seed + 1, baseline="inventory skew"
    )
    print(f"return in ticks, on fresh episodes\n{result}")
    for name in policies:
        print(f"{name} {result[name]['mean']:.2f}")


if __name__ == "__main__":
    main()
