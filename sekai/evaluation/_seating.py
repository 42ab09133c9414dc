"""Evaluating an env of several agents: each plays its own policy, and all play at once."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from sekai._engine.actions import Actions
from sekai._engine.agents import agent_names
from sekai.baselines import for_env
from sekai.evaluation._policies import Policy, acting, acts_for_a_group, named_policies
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


@contextlib.contextmanager
def acting_together(policies: list[Any], env: Any) -> Iterator[Policy]:
    """One policy for all agents.

    Each of `policies` sees its own agent's observation, without that axis. An actor for TorchRL's group sees
    them all, and its own agent's action is taken.
    """
    actions = Actions(env.action_space, env.num_envs).to(env.device, env.dtype)
    with contextlib.ExitStack() as stack:
        for_groups = {id(one): one for one in policies if acts_for_a_group(one)}
        for_groups = {key: stack.enter_context(acting(one, env)) for key, one in for_groups.items()}
        alone = {
            agent: stack.enter_context(acting(one, Seat(env, agent)))
            for agent, one in enumerate(policies)
            if id(one) not in for_groups
        }

        def act(_: Any, observation: Any) -> Tensor:
            of_groups = {key: one(env, observation) for key, one in for_groups.items()}
            chosen = [
                alone[agent](Seat(env, agent), _own(observation, agent))
                if agent in alone
                else of_groups[id(policy)][:, agent]
                for agent, policy in enumerate(policies)
            ]
            return torch.stack([actions.read(action) for action in chosen], 1)

        yield act


def _own(observation: Any, agent: int) -> Any:
    if isinstance(observation, Tensor):
        return observation[:, agent]
    return observation.apply(lambda leaf: leaf[:, agent])
