"""Evaluating an env of several agents: each plays its own policy, and all play at once."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai._engine.actions import Actions
from sekai._engine.agents import agent_names
from sekai._tensors.trees import per_env
from sekai.baselines import for_env
from sekai.compat._policies import Policy, acts_for_a_group
from sekai.evaluation._policies import acting, named_policies
from sekai.tensor._seat import Seat


def agents_of(env: Any) -> int | None:
    """How many agents each env of a batch has; None if there is no axis of agents."""
    return env._runner.market._agents if env._kind == "tensor" else None


def seated(policies: Any, env: Any, n_agents: int) -> dict[str, Any]:
    """A policy for each agent in order, by name. One policy, by default the main baseline, plays them all."""
    names = agent_names(n_agents)
    if not isinstance(policies, Mapping | list | tuple):
        one = next(iter(for_env(env).values())) if policies is None else policies
        policies = dict.fromkeys(names, one)
    named = named_policies(policies)
    if len(named) != n_agents:
        raise ValueError(
            f"give one policy for each of the {n_agents} traders or one for all, got {len(named)}"
        )
    # A dict by the traders' own names need not be in their order.
    return {name: named[name] for name in names} if named.keys() == set(names) else named


def seats_of(names: list[str], paths: np.ndarray) -> np.ndarray:
    """[paths, policies] the agent that each policy plays.

    The order in which traders act favours some seats, so the policies move on by one seat with each path.
    Those that are named after the agents stay in their own.
    """
    moves = paths * (names != list(agent_names(len(names))))
    return (np.arange(len(names)) + moves[:, None]) % len(names)


@contextlib.contextmanager
def acting_together(policies: dict[str, Any], env: Any, first: int) -> Iterator[Policy]:
    """One policy for all agents, on the paths from number `first` on.

    Each of `policies` sees its own agent's observation, without that axis. An actor for TorchRL's group sees
    them all, and its own agent's action is taken.
    """
    actions = Actions(env.action_space, env.num_envs).to(env.device, env.dtype)
    agents = torch.from_numpy(seats_of(list(policies), first + np.arange(env.num_envs))).to(env.device)
    seats, by_agent = [Seat(env, own) for own in agents.unbind(1)], agents.argsort(1)
    with contextlib.ExitStack() as stack:
        for_groups = {id(one): one for one in policies.values() if acts_for_a_group(one)}
        for_groups = {key: stack.enter_context(acting(one, env)) for key, one in for_groups.items()}
        alone = {
            seat: stack.enter_context(acting(one, seat))
            for seat, one in zip(seats, policies.values(), strict=True)
            if id(one) not in for_groups
        }

        def act(_: Any, observation: Any) -> Tensor:
            of_groups = {key: one(env, observation) for key, one in for_groups.items()}
            chosen = [
                alone[seat](seat, seat.own_observation(observation))
                if seat in alone
                else seat.own(of_groups[id(one)])
                for seat, one in zip(seats, policies.values(), strict=True)
            ]
            by_policy = torch.stack([actions.read(action) for action in chosen], 1)
            return by_policy.take_along_dim(per_env(by_agent, by_policy), 1)

        yield act
