"""A walk-forward study: PPO learns portfolio weights on past prices, and trades the years that follow."""

import argparse
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import sekai
from sekai import baselines
from sekai.compat import Collector, MaskedDirichlet
from sekai.finance import ActiveReturn, MarketData, MaxWeight, features, read_prices
from sekai.tensor import ActionMaskObservation, NormalizeObservation, NormalizeReward

WINDOW = 120  # rows that the features and the classic strategies look back on
TRAINING_SHARE = 0.4  # of the rows, in each fold
EPISODE_LENGTH = 63
FEWEST_ROWS = WINDOW + math.ceil((EPISODE_LENGTH + 2) / TRAINING_SHARE)
MONTH = 21
NUM_ENVS = 128
ROLLOUT_STEPS = 16
EPOCHS = 2
MINIBATCHES = 2
LEARNING_RATE = 3e-3
GAMMA = 0.9
WIDTH = 16
TRAINING_SLOTS = 10  # each episode draws so many of the assets, which makes one history go further
COSTS = (0.001, 0.0, 0.005)  # that of training, and two more to report at

# The same market and the same wrappers serve for training, for the study and for today's decision.
# Only the assets' entries are scaled: scaling each slot's weight by itself would tell the slots apart.
MARKET: dict[str, Any] = {"lookback": 1, "features": ["trend", "month", "volatility"], "defined_flags": True}
WRAPPERS = [partial(NormalizeObservation, clip=5.0, keys=["assets"]), ActionMaskObservation]
OBSERVATION = [("assets", "values"), ("assets", "mask"), "portfolio"]


def with_features(data: MarketData) -> MarketData:
    """Each feature is causal: its row depends on no later one. The first `WINDOW` rows only warm them up."""
    fields = {
        "trend": features.momentum(data.prices, WINDOW),
        "month": features.momentum(data.prices, MONTH),
        "volatility": features.rolling_std(features.log_returns(data.prices), 3 * MONTH),
    }
    return MarketData(
        data.prices, fields=fields, timestamps=data.timestamps, assets=data.assets, warmup=WINDOW
    )


class SetEncoder(nn.Module):
    """One small network for every asset, which leaves little room to memorise the history."""

    def __init__(self) -> None:
        super().__init__()
        columns = 2 + 2 * len(MARKET["features"])  # the return and each feature, and whether they are defined
        self.network = nn.Sequential(nn.Linear(columns + 1, WIDTH), nn.Tanh())

    def forward(self, values: Tensor, listed: Tensor, portfolio: Tensor) -> tuple[Tensor, Tensor]:
        """[..., assets, WIDTH], and its mean [..., WIDTH] over the assets that are listed."""
        inputs = torch.cat([values[..., -1, :], portfolio[..., :-1, None]], -1)
        assets = self.network(inputs) * listed[..., None]
        return assets, assets.sum(-2) / listed.sum(-1, keepdim=True).clamp(min=1)


class Allocator(nn.Module):
    """Weights over the assets and then cash. It explores by a Dirichlet distribution around them."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.asset, self.cash = SetEncoder(), nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 1)
        for parameter in (*self.asset.parameters(), *self.cash.parameters()):
            nn.init.zeros_(parameter)  # start from equal weights

    def concentration(self, *observation: Tensor) -> Tensor:
        """[..., assets + 1]. Exploring costs turnover, so the samples stay near their mean."""
        assets, pooled = self.encoder(*observation)
        scores = torch.cat([self.asset(assets)[..., 0], self.cash(pooled)], -1)
        return 1 + 30 * scores.clamp(max=5).exp()

    def forward(self, seen: TensorDict) -> Tensor:
        concentration = self.concentration(*(seen[key] for key in OBSERVATION))
        return MaskedDirichlet(concentration, seen["action_mask"]).mean


class Critic(nn.Module):
    """The discounted, normalised reward to come."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.value = SetEncoder(), nn.Linear(WIDTH, 1)

    def forward(self, *observation: Tensor) -> Tensor:
        return self.value(self.encoder(*observation)[1])


def train(args: argparse.Namespace, data: MarketData, seed: int) -> tuple[Allocator, dict[str, Any]]:
    """Run PPO on random windows of `data`. The policy needs the statistics that it learned under."""
    torch.manual_seed(seed)
    market = sekai.make_tensor(
        "Market-v0",
        NUM_ENVS,
        data=data,
        episode_length=EPISODE_LENGTH,
        max_assets=min(TRAINING_SLOTS, data.n_assets),
        universe="random",
        gaps="halt",
        reward=ActiveReturn(),  # the market's own moves would only be noise in the reward
        transaction_cost=COSTS[0],
        constraints=[MaxWeight(args.max_weight)],
        device=args.device,
        compile=args.compile,
        info=False,
        **MARKET,
    )
    normalize, show_mask = WRAPPERS
    normalizer = normalize(market)
    env = sekai.compat.to_torchrl(show_mask(NormalizeReward(normalizer, gamma=GAMMA)))
    env.set_seed(seed)

    allocator = Allocator().to(market.device)
    actor = ProbabilisticActor(
        TensorDictModule(allocator, method="concentration", in_keys=OBSERVATION, out_keys=["concentration"]),
        in_keys={"concentration": "concentration", "mask": "action_mask"},
        distribution_class=MaskedDirichlet,
        return_log_prob=True,
    )
    critic = ValueOperator(Critic().to(market.device), in_keys=OBSERVATION)
    advantage = GAE(gamma=GAMMA, lmbda=0.5, value_network=critic, average_gae=True, device=market.device)
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False)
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
    for rollout in collector:
        with torch.no_grad():
            samples = advantage(rollout).exclude("next").reshape(-1)
        for _ in range(EPOCHS):
            for rows in torch.randperm(frames, device=market.device).chunk(MINIBATCHES):
                losses = loss(samples[rows])
                optimizer.zero_grad()
                (losses["loss_objective"] + losses["loss_critic"]).backward()
                optimizer.step()
        schedule.step()
    collector.shutdown()
    return allocator, normalizer.statistics()


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prices", help="a file or folder of daily prices; default: made-up assets that list and delist")
    add("--price", help="the column of prices, where the file leaves it open")
    add("--names", nargs="+", help="the columns' names, for a file without a header")
    add("--dayfirst", action=argparse.BooleanOptionalAction, help="01/02 is in February")
    add("--decimal", help="the decimal mark, where the file leaves it open")
    add("--encoding", default="utf-8-sig")
    add("--device", default="cpu", help="cpu, cuda, cuda:1 and so on")
    add("--seed", type=int, default=0, help="the first of the seeds")
    add("--seeds", type=int, default=2, help="how many times to repeat the study")
    add("--folds", type=int, default=3, help="how many times to train within it")
    add("--iterations", type=int, default=60, help="rollouts to train on, each time")
    add("--max-weight", type=float, help="the cap on each weight; default: 0.25, or two equal shares")
    add("--no-compile", dest="compile", action="store_false", help="step in plain torch")
    add("--save", type=Path, default=Path("portfolio.pt"), help="where to put the policy and its statistics")
    add("--export", type=Path, help="where to put the program that serves it; default: --save as .pt2")
    add("--plot", type=Path, help="where to save a picture of the study, such as study.png")
    args = parser.parse_args()
    if min(args.iterations, args.seeds, args.folds) < 1 or args.seed < 0:
        parser.error("--iterations, --seeds and --folds must be at least 1, and --seed at least 0")
    if args.max_weight is not None and not args.max_weight > 0:
        parser.error("--max-weight must be above 0")
    if not all(path.parent.is_dir() for path in (args.save, args.export, args.plot) if path):
        parser.error("--save, --export and --plot must name files in folders that exist")
    return parser, args


def load(args: argparse.Namespace) -> MarketData:
    """The prices, with their features."""
    if args.prices is None:
        return with_features(sekai.finance.default_market().history(4000, seed=args.seed))
    options = ("price", "names", "dayfirst", "decimal", "encoding")
    data = read_prices(args.prices, **{name: getattr(args, name) for name in options})
    if not data.is_datetime:
        raise ValueError("it has no column of dates")
    if len(data) < FEWEST_ROWS:
        raise ValueError(f"it has {len(data)} rows, and training and testing need {FEWEST_ROWS}")
    return with_features(data)


def main() -> None:
    parser, args = parse_arguments()
    try:
        data = load(args)
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"error: cannot train on {args.prices}: {' '.join(str(error).split())}\n")

    args.max_weight = args.max_weight or max(0.25, 2 / data.n_assets)
    train_size = int(TRAINING_SHARE * (len(data) - WINDOW))
    classic = {
        "equal weight": baselines.equal_weight,
        "inverse volatility": baselines.inverse_volatility(window=WINDOW),
        "min variance": baselines.min_variance(window=WINDOW),
        "risk parity": baselines.risk_parity(window=WINDOW),
        "top momentum": baselines.top_momentum(window=WINDOW),
    }
    study = sekai.walk_forward(
        {"learned": partial(train, args)},
        data,
        train_size=train_size,
        test_size=math.ceil((len(data) - WINDOW - train_size) / args.folds),
        seeds=range(args.seed, args.seed + args.seeds),
        baselines=classic,
        rebalance_every=dict.fromkeys(classic, MONTH),
        market="Market-v0",
        wrappers=WRAPPERS,
        episode_length=EPISODE_LENGTH,
        transaction_cost=COSTS[0],
        constraints=[MaxWeight(args.max_weight)],
        **MARKET,
    )
    print(f"At a transaction cost of {COSTS[0]:.1%}\n{study}")
    for cost in COSTS[1:]:
        print(f"\nThe same policies at {cost:.1%}\n{study.rerun(transaction_cost=cost)}")
    if args.plot:
        study.plot().savefig(args.plot)

    # Today's policy is trained as each fold's was, on the latest rows.
    latest = data[-train_size:]
    policy, statistics = train(args, latest, args.seed)
    torch.save({"policy": policy.state_dict(), "statistics": statistics}, args.save)
    print(f"\nsaved the policy and its statistics as {args.save}")

    def normalized(env: Any) -> NormalizeObservation:
        env = WRAPPERS[0](env)
        env.load_statistics(statistics)
        return env

    # The exported program takes the market's own observations, and needs only torch.
    bare = sekai.make_tensor("Market-v0", 2, data=latest, episode_length=1, **MARKET)
    served = sekai.export(policy.cpu(), WRAPPERS[1](normalized(bare)))
    example = bare.reset(seed=0)["observation"].to_dict()
    shapes = torch.export.ShapesCollection()
    for entry in TensorDict(example).values(include_nested=True, leaves_only=True):
        shapes[entry] = {0: torch.export.Dim.DYNAMIC}
    program = args.export or args.save.with_suffix(".pt2")
    torch.export.save(torch.export.export(served, (example,), dynamic_shapes=shapes), program)
    print(f"exported it as {program}")

    options = {"market": "Market-v0", "wrappers": [normalized, WRAPPERS[1]], **MARKET}
    weights = sekai.decide(policy, latest[-2:], constraints=[MaxWeight(args.max_weight)], **options)
    print(f"\nweights for {weights.name}, starting from cash")
    print(weights.to_string(float_format="{:.1%}".format, header=False))


if __name__ == "__main__":
    main()
