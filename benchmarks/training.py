"""How quickly batches are collected, and where the time of a PPO iteration goes. One thread, in CPU time."""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torchrl import collectors
from torchrl.modules import IndependentNormal, NormalParamExtractor, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import sekai
from benchmarks.timing import BASELINES, IN_JAX, actions, threads
from sekai.tensor import TensorEnv

# The entries of each market's observation that a network reads.
INPUTS: dict[str, list[Any]] = {
    "MarketMaking-v0": ["observation"],
    "Portfolio-v0": ["returns", "weights"],
    "Market-v0": [("assets", "values"), "portfolio", "account"],
}
HIDDEN, EPOCHS, MINIBATCHES = 64, 2, 4
Job = Callable[[], object]  # handles one batch


class Network(nn.Module):
    """One hidden layer on all of `market`'s inputs, side by side."""

    def __init__(self, market: str, outputs: int) -> None:
        super().__init__()
        seen = sekai.compat.to_torchrl(sekai.make_tensor(market, 1, compile=False)).observation_spec.zero()
        self.axes = [seen[key].ndim - 1 for key in INPUTS[market]]
        width = sum(seen[key].numel() for key in INPUTS[market])
        self.layers = nn.Sequential(nn.Linear(width, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, outputs))

    def forward(self, *entries: Tensor) -> Tensor:
        flat = [entry.flatten(-axes) for entry, axes in zip(entries, self.axes, strict=True)]
        return self.layers(torch.cat(flat, -1))


def make(market: str, args: argparse.Namespace) -> TensorEnv:
    env = sekai.make_tensor(market, args.envs, info=False)
    env.reset(seed=0)
    return env


def constant(market: str, args: argparse.Namespace) -> Callable[[TensorDictBase], TensorDictBase]:
    action = torch.as_tensor(actions(market, args.envs)[0])
    return lambda td: td.set("action", action)


def small_actor(market: str, width: int) -> TensorDictModuleBase:
    """It writes the action and nothing else."""
    network = Network(market, width)
    network.layers.append(nn.Sigmoid())
    return TensorDictModule(network, INPUTS[market], ["action"])


def stepping(market: str, args: argparse.Namespace) -> Job:
    env, action = make(market, args), torch.as_tensor(actions(market, args.envs)[0])

    def steps() -> None:
        for _ in range(args.steps):
            env.step(action)

    return steps


def collecting(kind: Any, market: str, policy: Any, args: argparse.Namespace) -> Job:
    """As in a training loop, each batch is held while the next is collected."""
    bridge, frames, held = sekai.compat.to_torchrl(make(market, args)), args.envs * args.steps, [None]
    batches = iter(kind(bridge, policy, frames_per_batch=frames, auto_register_policy_transforms=False))

    def collect() -> Any:
        held[0] = next(batches)
        return held[0]

    return collect


def seconds_a_batch(jobs: dict[str, Job], market: str, args: argparse.Namespace) -> dict[str, float]:
    """Medians over alternating rounds, each of at least an episode, after one that warms up."""
    count, rounds = -(-BASELINES[market].horizon // args.steps), {name: list[float]() for name in jobs}
    for _ in range(1 + args.rounds):
        for name, job in jobs.items():
            began = time.process_time()
            for _ in range(count):
                job()
            rounds[name].append((time.process_time() - began) / count)
    return {name: statistics.median(times[1:]) for name, times in rounds.items()}


def collection(args: argparse.Namespace) -> None:
    print("| Market | Policy | The env alone | sekai's collector | TorchRL's | JAX, under scan |")
    print("|---|---|--:|--:|--:|--:|")
    for market in args.markets:
        width = actions(market, 1)[0].shape[1]
        for name, policy in (
            ("constant", constant(market, args)),
            ("small actor", small_actor(market, width)),
        ):
            jobs = {"env": stepping(market, args)}
            for label, kind in (("sekai", sekai.compat.Collector), ("torchrl", collectors.Collector)):
                jobs[label] = collecting(kind, market, policy, args)
            if market in IN_JAX and importlib.util.find_spec("jax") and not args.no_jax:
                from benchmarks import in_jax

                hidden = None if name == "constant" else HIDDEN
                jobs["jax"] = in_jax.collecting(market, actions(market, args.envs)[0], args.steps, hidden)
            seconds = seconds_a_batch(jobs, market, args)
            rates = {label: f"{args.envs * args.steps / one / 1e6:.2f}" for label, one in seconds.items()}
            cells = [rates.get(label, "") for label in ("env", "sekai", "torchrl", "jax")]
            print(f"| {market} | {name} | {' | '.join(cells)} |", flush=True)


def ppo_jobs(market: str, args: argparse.Namespace) -> dict[str, Job]:
    """Each but the last does the work of the one before it, and more."""
    network = Network(market, 2 * actions(market, 1)[0].shape[1])
    network.layers.append(NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, INPUTS[market], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )
    critic = TensorDictModule(Network(market, 1), INPUTS[market], ["state_value"])
    advantage, loss = GAE(gamma=0.99, lmbda=0.9, value_network=critic), ClipPPOLoss(actor, critic)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-4)
    collect = collecting(sekai.compat.Collector, market, actor, args)
    batch: Any = collect()

    def update() -> None:
        with torch.no_grad():
            samples = advantage(batch.copy()).exclude("next").reshape(-1)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(samples)).chunk(MINIBATCHES):
                losses = loss(samples[rows])
                optimizer.zero_grad()
                (losses["loss_objective"] + losses["loss_critic"]).backward()
                optimizer.step()

    return {
        "env": stepping(market, args),
        "collector": collecting(sekai.compat.Collector, market, constant(market, args), args),
        "policy": collect,
        "update": update,
    }


def ppo(args: argparse.Namespace) -> None:
    print("| Market | An iteration | Env | Collector | Policy | Update |")
    print("|---|--:|--:|--:|--:|--:|")
    for market in args.markets:
        *collected, update = seconds_a_batch(ppo_jobs(market, args), market, args).values()
        parts = np.append(np.diff(collected, prepend=0), update)
        shares = " | ".join(f"{share:.0%}" for share in parts / parts.sum())
        print(f"| {market} | {1000 * parts.sum():,.0f} ms | {shares} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    measures = {"collection": collection, "ppo": ppo}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    add = parser.add_argument
    add("name", choices=list(measures), help="millions of env steps a second, or the split of an iteration")
    add("--markets", nargs="+", choices=list(INPUTS), default=list(INPUTS))
    add("--envs", type=int, default=1024)
    add("--steps", type=int, default=32, help="in a batch")
    add("--rounds", type=int, default=3, help="timed, after one that warms up")
    add("--no-jax", action="store_true", help="leave that column empty")
    args = parser.parse_args(argv)
    if min(args.envs, args.steps, args.rounds) < 1:
        parser.error("--envs, --steps and --rounds must be at least 1")
    with threads(1):
        measures[args.name](args)


if __name__ == "__main__":
    main()
