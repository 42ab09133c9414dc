"""Running a layer over a NumPy env, single or vector.

Over one of sekai's own markets, and through its own wrappers, the layer joins the market's step. Over
anything else it runs as a step of its own, on what the wrapped env returned.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from sekai._engine.backends import Settings, as_arrays, as_numbers
from sekai._engine.layer import Layer
from sekai._engine.runner import Runner
from sekai._tensors.portable import constant, is_built_in
from sekai._tensors.trees import put_rows, tree_map
from sekai.core import ResetResult, StepResult, VecResetResult, VecStepResult, Wrapper
from sekai.dynamics import Noise
from sekai.errors import ResetRequired
from sekai.single import DynamicsEnv
from sekai.single._env import require_running
from sekai.spaces import space_utils
from sekai.spaces._parts import ARRAYS, part_at, parts_of, with_part
from sekai.utils.masking import action_mask_space, flatten_action_mask, get_action_mask
from sekai.vector import DynamicsVecEnv, VecWrapper
from sekai.vector._base import Options, Seeds
from sekai.vector._batches import row_of, select_rows
from sekai.wrappers._actions import MapsActions
from sekai.wrappers._relay import Relay, Shown, as_tensors

CPU = torch.device("cpu")
_NO_NOISE = Noise(*[constant([[]])] * 2)
_REPLACED = frozenset({"step", "reset", "action_mask"})  # on an instance, by its user


class _Route(NamedTuple):
    """How a wrapper's step is taken."""

    inner: Any  # the runner that the layer was added to; None over a relay
    runner: Any
    market: Any = None  # the env whose step the layer has joined
    action_maps: tuple[Any, ...] = ()  # the action wrappers on the way to it, outermost first
    recorders: tuple[Any, ...] = ()  # the wrappers that get an entry of `Frame.episodes`, innermost first


class _Layered:
    """What the single and the vector form share."""

    observation_space: Any
    action_space: Any
    _inner: Any  # the wrapped env
    _route: Any = None
    _records = False

    def _use(self, layer: Layer) -> None:
        self._layer = layer
        self._latest_parameters: dict[int, dict[str, Any]] = {}  # by row, over a relay
        if layer.space is not None:
            self.observation_space = layer.space
        self._update_route()

    def _update_route(self) -> _Route:
        """Look at what is wrapped. Every reset does, as a user may have changed that."""
        env, maps, below = self._inner, [], None
        while _is_plain(env) and isinstance(env, MapsActions):
            maps.append(env)
            env = vars(env)["venv" if isinstance(env, VecWrapper) else "env"]
        if _is_plain(env) and isinstance(env, _Layered):
            below = env._update_route()
        elif _is_plain(env) and isinstance(env, DynamicsEnv | DynamicsVecEnv):
            below = _Route(None, env._runner, env)
        if below is None or below.market is None:
            if self._route is None or self._route.market is not None:
                self._route = self._over_a_relay()
        else:
            is_joined = self._route is not None and self._route.inner is below.runner
            runner = self._route.runner if is_joined else below.runner.under(self._layer)
            recorders = below.recorders + (self,) * self._records
            self._route = _Route(below.runner, runner, below.market, (*maps, *below.action_maps), recorders)
        return self._route

    def _over_a_relay(self) -> _Route:
        runner = Runner(Relay(), None, Settings(as_numbers))
        if isinstance(self, VecWrapper):
            self.unwrapped._keeps_final_masks |= self._layer.reads_mask
            runner = Runner(Relay(), self.num_envs, Settings(as_arrays))
        return _Route(None, runner.under(self._layer), recorders=(self,) * self._records)

    def _given(self, observations: Any, rows: int, infos: Sequence[Any]) -> Shown:
        """As much of the wrapped env's observations, mask and infos as the layer reads."""
        layer, seen, allowed = self._layer, None, None
        if layer.space is not None:
            seen = as_tensors(self._inner.observation_space, observations, rows)
        if layer.reads_mask:
            flat = flatten_action_mask(self.action_space, get_action_mask(self._inner))
            width = action_mask_space(self.action_space).shape[0]
            allowed = torch.from_numpy(np.broadcast_to(flat, (rows, width)) != 0)
        return Shown(seen, allowed, self._parameters_in(infos))

    def _parameters_in(self, infos: Sequence[Any]) -> dict[str, Any]:
        """An info with the parameters [rows, ...] that the layer reads."""
        if not self._layer.parameter_names:
            return {}
        # A row that rests has an empty info, and one that has restarted shows its next episode already.
        for row, info in enumerate(infos):
            if info:
                self._latest_parameters[row] = info.get("reset_info", info)["parameters"]
        return self._as_info([self._latest_parameters[row] for row in range(len(infos))])

    def _as_info(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        columns = {name: [row[name] for row in rows] for name in self._layer.parameter_names}
        return {"parameters": {name: constant(column).double() for name, column in columns.items()}}

    def _shown(self, seen: Any, inner: Any) -> Any:
        """The layer's observation, with the parts of the wrapped env's that no tensor can hold."""
        if self._layer.space is None:
            return inner
        for path, part in parts_of(self._inner.observation_space):
            if not isinstance(part, ARRAYS):
                seen = with_part(seen, ("observation",) * self._layer._nests + path, part_at(inner, path))
        return seen

    def _require_started(self) -> None:
        raise ResetRequired


def _is_plain(env: Any) -> bool:
    """Whether `env` is known to do only what its runner does."""
    return is_built_in(type(env)) and _REPLACED.isdisjoint(vars(env))


class LayeredWrapper(_Layered, Wrapper):
    """A single env under a layer."""

    @property
    def _inner(self) -> Any:
        return self.env

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        route = self._update_route()
        if route.market is not None:
            return route.market._reset_under(route.runner, seed, options)
        observation, info = self.env.reset(seed=seed, options=options)
        return ResetResult(self._shown(self._start_relay(observation, info), observation), info)

    def step(self, action: Any) -> StepResult:
        if self._records and not self._route.runner.started:
            self._require_started()
        _, runner, market, action_maps, recorders = self._route
        if market is not None:
            for wrapper in action_maps:
                action = wrapper.action(action)
            result, episodes = market._step_under(runner, action)
        else:
            result, episodes = self._relayed(runner, action)
        for recorder, totals in zip(recorders, episodes, strict=True) if recorders else ():
            if totals[2] or totals[3]:
                result = result._replace(info={**result.info, "episode": recorder._finish(*totals)})
        return result

    def _start_relay(self, observation: Any, info: Any) -> Any:
        return self._route.runner.begin((self._given(observation, 1, [info]), _NO_NOISE, {})).observation

    def _relayed(self, runner: Runner, action: Any) -> tuple[StepResult, Any]:
        require_running(runner)
        observation, reward, terminated, truncated, info = self.env.step(action)
        paid = float(reward) if self._layer.reads_reward else 0.0
        outcome = map(constant, ([paid], [bool(terminated)], [bool(truncated)]))
        frame = runner.step(((self._given(observation, 1, [info]), *outcome), _NO_NOISE))[0]
        reward = reward if frame.reward == paid else frame.reward
        observation = self._shown(frame.observation, observation)
        return StepResult(observation, reward, terminated, frame.truncated, info), frame.episodes


class LayeredVecWrapper(_Layered, VecWrapper):
    """A vector env under a layer, which sees a finished row's final observation and then its next first."""

    _resting: Any = None  # bool (n,): the sub-envs that have finished and were not restarted
    _repeated: Any = None  # the last observations, if some row may have to show them again

    @property
    def _inner(self) -> Any:
        return self.venv

    def reset(self, *, seed: Seeds = None, options: Options = None) -> VecResetResult:
        route = self._update_route()
        self._resting = None
        if route.market is not None:
            return route.market._reset_under(route.runner, seed, options)
        observations, infos = self.venv.reset(seed=seed, options=options)
        return VecResetResult(self._shown(self._start_relay(observations, infos), observations), infos)

    def step(self, actions: Any) -> VecStepResult:
        if not self._route.runner.started:
            self._require_started()
        _, runner, market, action_maps, recorders = self._route
        held = getattr(self.unwrapped, "_paused", None)
        if self._resting is not None:
            held = self._resting if held is None else held | self._resting
        if market is not None:
            for wrapper in action_maps:
                actions = wrapper.action(actions)
            result, episodes = market._step_under(runner, actions)
        else:
            result, episodes = self._relayed(runner, actions, held)

        if held is not None and self._repeated is not None:  # although the statistics have changed since
            result = result._replace(observations=select_rows(held, self._repeated, result.observations))
        done, self._resting, self._repeated = result.dones, None, None
        if np.count_nonzero(done):
            self._resting = self._rows_at_rest(result)
            is_ragged = not all(isinstance(part, ARRAYS) for _, part in parts_of(self.observation_space))
            if not is_ragged and any(layer.store and layer.space is not None for layer in runner.layers):
                self._repeated = tree_map(np.array, result.observations)
            for recorder, (total, length, _, _) in zip(recorders, episodes, strict=True):
                recorder._finish_rows(result, total, length, done if held is None else done & ~held)
        return result

    def _rows_at_rest(self, result: VecStepResult) -> np.ndarray | None:
        resting = result.dones.copy()
        if self._route.market is not None:
            return None if self.autoreset else resting
        for row in np.flatnonzero(resting).tolist():
            resting[row] = "final_observation" not in result.infos[row]
        return resting if resting.any() else None

    def _start_relay(self, observations: Any, infos: Any) -> Any:
        runner = self._route.runner
        runner.common.opener.shown = self._given(observations, self.num_envs, infos)
        return runner.reset().observation

    def _relayed(self, runner: Any, actions: Any, held: np.ndarray | None) -> tuple[VecStepResult, Any]:
        result, n = self.venv.step(actions), self.num_envs
        ended = np.flatnonzero(result.dones if held is None else result.dones & ~held).tolist()
        restarted = [row for row in ended if "final_observation" in result.infos[row]]
        current = self._given(result.observations, n, result.infos)
        final = self._before_restart(current, restarted, result.infos) if restarted else current

        # The wrapped env decides which rows rest, so the relay is told that none ends.
        rewards, never = (
            torch.from_numpy(np.array(result.rewards, np.float64)),
            torch.from_numpy(np.zeros(n, bool)),
        )
        frame, _ = runner.step(
            ((final, rewards, never, never),), None if held is None else torch.from_numpy(held)
        )
        seen = frame.observation
        if restarted:
            finals, mask = seen, torch.from_numpy(np.isin(np.arange(n), restarted))
            for row in restarted if self._layer.space is not None else ():
                info = result.infos[row]
                info["final_observation"] = self._shown(row_of(finals, row), info["final_observation"])
            runner.common.opener.shown = current
            seen = runner.reset(mask, around=frame).observation
        observations = self._shown(seen, result.observations)
        paid = frame.reward if self._layer.reads_reward else result.rewards
        return result._replace(observations=observations, rewards=paid), frame.episodes

    def _before_restart(self, current: Shown, rows: list[int], infos: Any) -> Shown:
        """`current` as it was before `rows` restarted."""
        (observation, mask, info), index = current, torch.tensor(rows, device=CPU)
        if observation is not None:
            space = self.venv.observation_space
            finals = space_utils.concatenate(space, [infos[row]["final_observation"] for row in rows])
            observation = put_rows(index, as_tensors(space, finals, len(rows)), observation)
        if mask is not None and not self._wrapper_masks() and (masks := self.unwrapped._final_masks):
            flat = np.stack([flatten_action_mask(self.action_space, masks[row]) != 0 for row in rows])
            mask = put_rows(index, torch.from_numpy(flat), mask)
        if info:
            info = put_rows(index, self._as_info([infos[row]["parameters"] for row in rows]), info)
        return Shown(observation, mask, info)

    def _wrapper_masks(self) -> bool:
        """Whether the mask is a vector wrapper's, which cannot be asked about a moment that has passed."""
        venv = self.venv
        while isinstance(venv, VecWrapper) and not hasattr(type(venv), "action_mask"):
            venv = venv.venv
        return isinstance(venv, VecWrapper)
