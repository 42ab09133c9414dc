"""Learn to quote on several processes: torchrun --nproc-per-node 2 examples/train_distributed.py"""

import argparse
import os

import torch
from tensordict import TensorDict
from torch import Tensor, distributed, nn
from tqdm import tqdm

import sekai
from sekai.compat import Collector
from sekai.tensor import NormalizeObservation

ENVS_PER_RANK = 512
DISCOUNT = 0.9
EXPLORATION = 0.25
LEARNING_RATE = 1e-2


def quotes(policy: nn.Module, observation: Tensor) -> torch.distributions.Normal:
    """The distribution of the bid and ask distances, while exploring."""
    return torch.distributions.Normal(1 + policy(observation), EXPLORATION, validate_args=False)


def policy_gradient(policy: nn.Module, episodes: TensorDict) -> Tensor:
    """The loss on one whole episode in each of this rank's envs, [envs, time]."""
    to_go = episodes["next", "reward"].squeeze(-1).clone()
    for step in reversed(range(to_go.shape[1] - 1)):
        to_go[:, step] += DISCOUNT * to_go[:, step + 1]
    log_probs = quotes(policy, episodes["observation"]).log_prob(episodes["action"]).sum(-1)
    return -(log_probs * (to_go - to_go.mean(0))).mean()


def average(values: Tensor) -> Tensor:
    """Replace `values` by their mean over the ranks."""
    distributed.all_reduce(values)
    return values.div_(distributed.get_world_size())


def train(args: argparse.Namespace, device: torch.device) -> None:
    rank = distributed.get_rank()
    market = sekai.make_tensor(
        "MarketMaking-v0",
        ENVS_PER_RANK,
        env_offset=rank * ENVS_PER_RANK,
        device=device,
        compile=args.compile,
        info=False,
    )
    env = NormalizeObservation(market, clip=5.0)

    torch.manual_seed(args.seed)  # the same weights on every rank
    policy = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2)).to(device)
    torch.manual_seed(args.seed + 1 + rank)  # and its own exploration
    optimizer = torch.optim.Adam(policy.parameters(), LEARNING_RATE)

    def explore(td: TensorDict) -> TensorDict:
        return td.set("action", quotes(policy, td["observation"]).sample())

    frames = ENVS_PER_RANK * market.n_steps
    collector = Collector(env, explore, frames_per_batch=frames, total_frames=frames * args.iterations)
    collector.set_seed(args.seed)
    progress = tqdm(collector, total=args.iterations, desc="training", disable=None if rank == 0 else True)
    for episodes in progress:
        earned = episodes["next", "reward"].sum(1).mean()
        optimizer.zero_grad()
        policy_gradient(policy, episodes).backward()
        for parameter in policy.parameters():
            average(parameter.grad)
        optimizer.step()
        env.sync()
        progress.set_postfix(mean_return=f"{average(earned):.2f}", refresh=False)
    if rank == 0:
        print(f"{distributed.get_world_size()} ranks saw {env.obs_rms.count:,.0f} observations")
        print(f"mean return while exploring {earned:.2f}, optimum {market.optimal_value():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"), help="cuda takes a GPU a rank")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=60, help="batches of episodes to train on")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="step in plain torch")
    args = parser.parse_args()
    if args.iterations < 1 or args.seed < 0:
        parser.error("--iterations must be at least 1, and --seed at least 0")

    device = torch.device(args.device)
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            parser.error(f"there is no {device}; --device cuda needs a GPU for each rank")
        torch.cuda.set_device(device)
    # Without torchrun, this process is the only rank.
    alone = {} if "RANK" in os.environ else {"store": distributed.HashStore(), "rank": 0, "world_size": 1}
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", **alone)
    try:
        train(args, device)
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
