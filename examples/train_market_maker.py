"""Learn bid and ask quotes with PPO, then score them beside Avellaneda-Stoikov and the exact optimum."""

import argparse

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.modules import IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from tqdm import tqdm

import sekai
from sekai import baselines
from sekai.compat import Collector

NUM_ENVS = 1024
ROLLOUT_STEPS = 25
EPOCHS = 2
MINIBATCHES = 4
LEARNING_RATE = 2e-3
TEST_EPISODES = 20_000


class Network(nn.Module):
    """From (inventory as a fraction of its limit, fraction of time left) to `outputs` numbers."""

    def __init__(self, outputs: int, gain: float) -> None:
        super().__init__()
        self.gain = gain
        # A good dealer holds a few units of the 50 allowed, so this brings the inventory to order one.
        self.register_buffer("input_scale", torch.tensor([20.0, 1.0]))
        self.layers = nn.Sequential(
            nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, outputs)
        )

    def forward(self, observation: Tensor) -> Tensor:
        return self.gain * self.layers(observation * self.input_scale)


class Quoter(nn.Module):
    """The mean and deviation of the bid and ask distances. The market clips them to its range."""

    def __init__(self) -> None:
        super().__init__()
        self.network = Network(2, gain=0.5)
        self.log_deviation = nn.Parameter(torch.full((2,), -1.2))

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        mean = 1.0 + self.network(observation)
        return mean, self.log_deviation.exp().expand_as(mean).clone()


def train(args: argparse.Namespace) -> Quoter:
    """Run PPO on simulated sessions."""
    market = sekai.make_tensor(
        "MarketMaking-v0", NUM_ENVS, device=args.device, compile=args.compile, info=False
    )

    quoter = Quoter().to(market.device)
    actor = ProbabilisticActor(
        TensorDictModule(quoter, in_keys=["observation"], out_keys=["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )
    critic = ValueOperator(Network(1, gain=20.0).to(market.device), in_keys=["observation"])
    advantage = GAE(gamma=0.99, lmbda=0.9, value_network=critic, average_gae=True, device=market.device)
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False)
    optimizer = torch.optim.Adam(loss.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=args.iterations)

    frames = NUM_ENVS * ROLLOUT_STEPS
    collector = Collector(
        market,
        actor,
        frames_per_batch=frames,
        total_frames=frames * args.iterations,
        auto_register_policy_transforms=False,
    )
    collector.set_seed(args.seed)
    progress = tqdm(collector, total=args.iterations, desc="training", disable=None)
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
        progress.set_postfix(reward_per_step=f"{rollout['next', 'reward'].mean():.3f}", refresh=False)
    collector.shutdown()
    return quoter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1 and so on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=160, help="rollouts to train on")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="step in plain torch")
    parser.add_argument("--plot", default="market_maker.png", help="where to save the comparison")
    args = parser.parse_args()
    if args.iterations < 1 or args.seed < 0:
        parser.error("--iterations must be at least 1, and --seed at least 0")
    try:
        market = sekai.make_tensor("MarketMaking-v0", TEST_EPISODES, device=args.device, info=False)
    except ValueError as error:
        parser.exit(1, f"error: {error}\n")

    torch.manual_seed(args.seed)
    quoter = train(args)

    policies = {"avellaneda-stoikov": baselines.avellaneda_stoikov, "learned": lambda seen: quoter(seen)[0]}
    result = sekai.evaluate(market, policies, episodes=TEST_EPISODES, seed=args.seed + 1)
    exact = market.exact_value(policies["learned"])
    print(result)
    print(f"Without sampling, the learned quotes earn {exact:.3f}: a regret of {result.optimum - exact:.3f}.")
    result.plot().savefig(args.plot)
    print(f"saved {args.plot}")
    for name in policies:
        print(f"{name} {result[name]['mean']:.2f}")


if __name__ == "__main__":
    main()
