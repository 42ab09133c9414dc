"""One of sekai's multi-agent envs as a parallel env of PettingZoo's."""

import copy
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces as gym
from pettingzoo import ParallelEnv  # type: ignore[import-untyped]

from sekai.compat._common._spaces import Observations, sampling_mask, space_to_gymnasium
from sekai.core import MultiAgentEnv
from sekai.utils.masking import get_action_mask

_ByAgent = dict[str, Any]
# PettingZoo's API tests reset with this option, which means nothing, and expect no error.
_PROBE_OPTION = "options"


class PettingZooEnv(ParallelEnv[str, Any, Any]):
    """`sekai_env` under PettingZoo's parallel API."""

    render_mode = None

    def __init__(self, env: MultiAgentEnv, *, dense: bool) -> None:
        self.sekai_env = env
        self.metadata = {"name": type(env).__name__, **env.metadata, "render_modes": []}
        self.possible_agents = list(env.possible_agents)
        self.agents: list[str] = []
        self._converters = {
            agent: Observations(env.observation_space(agent), flatten_keys=False)
            for agent in self.possible_agents
        }
        self.observation_spaces = {agent: converter.space for agent, converter in self._converters.items()}
        self.action_spaces = {
            agent: space_to_gymnasium(env.action_space(agent)) for agent in self.possible_agents
        }
        self._dense = dense
        self._acting: set[str] = set()
        self._last_seen: _ByAgent = {}

    def observation_space(self, agent: str) -> gym.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> gym.Space:
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[_ByAgent, _ByAgent]:
        if isinstance(options, Mapping) and _PROBE_OPTION in options:
            options = {key: value for key, value in options.items() if key != _PROBE_OPTION} or None
        observations, infos = self.sekai_env.reset(seed=seed, options=options)
        self._last_seen = {}
        present = self._begin_turn(observations, before=[])
        return self._observations(observations, present), self._infos(infos, present)

    def step(self, actions: _ByAgent) -> tuple[_ByAgent, _ByAgent, _ByAgent, _ByAgent, _ByAgent]:
        if self._dense and isinstance(actions, Mapping):
            idle = set(self.possible_agents) - self._acting
            actions = {agent: action for agent, action in actions.items() if agent not in idle}
        observations, rewards, terminated, truncated, infos = self.sekai_env.step(actions)
        present = self._begin_turn(observations, before=self.agents)
        return (
            self._observations(observations, present),
            {agent: float(rewards.get(agent, 0.0)) for agent in present},
            {agent: bool(terminated.get(agent, False)) for agent in present},
            {agent: bool(truncated.get(agent, False)) for agent in present},
            self._infos(infos, present),
        )

    def render(self) -> None:
        return None

    def close(self) -> None:
        self.sekai_env.close()

    def _begin_turn(self, observations: _ByAgent, before: list[str]) -> list[str]:
        """Note who is live and who acts. Returns those to report on: the live and the newly finished."""
        self.agents = list(self.sekai_env.agents)
        self._acting = observations.keys() & set(self.agents)
        return list(dict.fromkeys(before + self.agents))

    def _observations(self, observations: _ByAgent, present: list[str]) -> _ByAgent:
        if self._dense:
            observations = {
                agent: observations[agent] if agent in observations else self._idle_view(agent)
                for agent in present
            }
            self._last_seen = self._copied(observations)
        return self._copied(observations)

    def _copied(self, observations: _ByAgent) -> _ByAgent:
        return {agent: self._converters[agent].one(seen) for agent, seen in observations.items()}

    def _idle_view(self, agent: str) -> Any:
        if hasattr(self.sekai_env, "observe"):
            return self.sekai_env.observe(agent)
        if agent not in self._last_seen:
            raise ValueError(
                f"dense=True needs an observation for {agent!r}, which is live but has had none; "
                f"give {type(self.sekai_env).__name__} a method observe(agent)"
            )
        return self._last_seen[agent]

    def _infos(self, infos: _ByAgent, present: list[str]) -> _ByAgent:
        infos = {agent: copy.deepcopy(infos.get(agent, {})) for agent in present}
        for agent, info in infos.items():
            info.setdefault("acting", agent in self._acting)
            mask = get_action_mask(self.sekai_env, agent) if agent in self.agents else None
            mask = info.get("action_mask") if mask is None else copy.deepcopy(mask)
            if mask is not None:
                info["action_mask"] = sampling_mask(self.action_spaces[agent], mask)
        return infos
