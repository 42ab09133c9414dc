"""Learn weights over a universe whose assets list and delist, with PPO and a masked set encoder."""

import argparse
import math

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
from sekai.compat import MaskedDirichlet
from sekai.tensor import ActionMaskObservation, NormalizeObservation, NormalizeReward

NUM_ENVS = 512
ROLLOUT_STEPS = 16
EPOCHS = 2
MINIBATCHES = 4
LEARNING_RATE = 2e-3
GAMMA = 0.9
WIDTH = 16
CLIP = 10.0
OBSERVATION = [("assets", "values"), ("assets", "mask"), "portfolio"]


class SetEncoder(nn.Module):
    """One network for every slot, and its mean over the occupied ones, whatever their order."""

    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(4, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def forward(self, windows: Tensor, occupied: Tensor, portfolio: Tensor) -> tuple[Tensor, Tensor]:
        """[..., slots, WIDTH] and [..., WIDTH], from standardised windows [..., slots, lookback, 2]."""
        returns = windows[..., 0]
        trend = returns.sum(-1) / math.sqrt(returns.shape[-1])
        swings = returns.abs()
        features = [trend, swings.mean(-1), swings[..., -5:].mean(-1), portfolio[..., :-1]]
        slots = self.network(torch.stack(features, -1)) * occupied[..., None]
        return slots, slots.sum(-2) / occupied.sum(-1, keepdim=True).clamp(min=1)


class Allocator(nn.Module):
    """A Dirichlet concentration for each slot, and then for cash, which sees the pooled set."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = SetEncoder()
        self.asset, self.cash = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 1)
        for parameter in (*self.asset.parameters(), *self.cash.parameters()):
            nn.init.zeros_(parameter)  # start from equal weights

    def forward(self, *observation: Tensor) -> Tensor:
        slots, pooled = self.encoder(*observation)
        # Cash is weighed against all the assets together, so it needs the wider range.
        scores = torch.cat([self.asset(slots)[..., 0], 4 * self.cash(pooled)], -1)
        # Exploring costs turnover, so the samples stay near their mean.
        return 1 + 30 * scores.clamp(max=5).exp()


class Critic(nn.Module):
    """The discounted, normalised reward to come."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.value = SetEncoder(), nn.Linear(WIDTH, 1)

    def forward(self, *observation: Tensor) -> Tensor:
        return self.value(self.encoder(*observation)[1])


def train(args: argparse.Namespace) -> tuple[Allocator, NormalizeObservation]:
    """Run PPO on simulated markets. The policy is of use only with the normaliser that it learned under."""
    market = sekai.make_tensor("Market-v0", NUM_ENVS, device=args.device, compile=args.compile, info=False)
    normalizer = NormalizeObservation(market, clip=CLIP)
    env = sekai.compat.to_torchrl(ActionMaskObservation(NormalizeReward(normalizer, gamma=GAMMA)))
    env.set_seed(args.seed)

    allocator = Allocator().to(market.device)
    actor = ProbabilisticActor(
        TensorDictModule(allocator, in_keys=OBSERVATION, out_keys=["concentration"]),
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
        progress.set_postfix(scaled_reward=f"{rollout['next', 'reward'].mean():.4f}", refresh=False)
    collector.shutdown()
    return allocator, normalizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1 and so on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=200, help="rollouts to train on")
    parser.add_argument("--test-episodes", type=int, default=2048, help="fresh episodes to score on")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="run the market eagerly")
    args = parser.parse_args()
    if args.iterations < 1 or args.test_episodes < 2 or args.seed < 0:
        parser.error("--iterations must be at least 1, --test-episodes at least 2, and --seed at least 0")
    try:
        market = sekai.make_tensor("Market-v0", args.test_episodes, device=args.device, info=False)
    except ValueError as error:
        parser.exit(1, f"error: {error}\n")

    torch.manual_seed(args.seed)
    allocator, normalizer = train(args)

    # The test market shows what the policy is used to, and pays the raw reward.
    frozen = NormalizeObservation(market, clip=CLIP)
    frozen.load_statistics(normalizer.statistics())
    test = ActionMaskObservation(frozen)

    def learned(seen: TensorDict) -> Tensor:
        return MaskedDirichlet(allocator(*(seen[key] for key in OBSERVATION)), seen["action_mask"]).mean

    policies = {"equal weight": sekai.baselines.equal_weight, "learned": learned}
    print("log return after costs, on fresh one-year episodes")
    print(sekai.evaluate(test, policies, episodes=args.test_episodes, seed=args.seed + 1))


if __name__ == "__main__":
    main()
