"""Running a wrapper's layer in each kind of env.

In a tensor env the layer always joins the market's step. In a single or vector env it does so over one of
sekai's own markets and wrappers. Over anything else it is called on what the wrapped env has returned.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from sekai._engine.layer import Layer
from sekai._engine.runner import Runner
from sekai._engine.state import Frame
from sekai._tensors.built_in import is_built_in
from sekai._tensors.portable import constant
from sekai._tensors.trees import Tree, put_envs, tree_map, where_envs
from sekai.core import ResetResult, StepResult, VecResetResult, VecStepResult, Wrapper
from sekai.errors import ResetRequired
from sekai.single import DynamicsEnv
from sekai.spaces import space_utils
from sekai.spaces._parts import ARRAYS, map_space, part_at, parts_of, with_part
from sekai.utils.masking import flat_masks, flatten_action_mask
from sekai.vector import DynamicsVecEnv, VecWrapper
from sekai.vector._base import Options, Seeds
from sekai.vector._batches import select_envs
from sekai.vector._infos import Info
from sekai.wrappers._actions import MapsActions
from sekai.wrappers._layer_runner import LayerRunner

_REPLACED = frozenset({"step", "reset", "action_mask"})  # on an instance, by its user


class Layered:
    """The base of what a wrapper's three classes share. Their constructor makes a layer for `_add`."""

    unwrapped: Any
    _add: Callable[[Layer], None]

    def __init__(self, env: Any) -> None:
        super().__init__(env)  # type: ignore[call-arg]


def layer_dtype(env: Any) -> torch.dtype:
    """The dtype of the floats that a layer over `env` sees."""
    return env.dtype if env._kind == "tensor" else torch.float64


class Setting:
    """Reads the attribute of that name from the wrapper's layer, whose spaces and graphs depend on it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        return self if wrapper is None else getattr(wrapper._layer, self._name)

    def __set__(self, wrapper: Layered, value: object) -> None:
        raise AttributeError(f"{self._name} is read-only; make a new {type(wrapper).__name__} to change it")


class _Route(NamedTuple):
    """How a wrapper's step is taken."""

    runner: Any  # a `Runner` if the layer has joined a market, and else a `LayerRunner`
    recorders: tuple[Any, ...]  # the wrappers that get an entry of `Frame.episodes`, innermost first
    market: Any = None  # the env whose step the layer has joined
    action_maps: tuple[MapsActions, ...] = ()  # the action wrappers on the way to it, outermost first
    inner_runner: Runner | None = None  # the one that the layer was added to


class _OverNumpy(Layered):
    """What the single and the vector form share."""

    observation_space: Any
    action_space: Any
    _inner_env: Callable[[], Any]
    _route: Any = None
    _records = False  # whether the layer adds to `Frame.episodes`

    def _add(self, layer: Layer) -> None:
        self._layer = layer
        self._latest_parameters: dict[int, Info] = {}  # by sub-env
        if layer.space is not None:
            self.observation_space = layer.space
        self._update_route()

    def _update_route(self) -> _Route:
        """Look at what is wrapped. Every reset does, as a user may have changed that."""
        env, maps, below = self._inner_env(), [], None
        while _is_plain(env) and isinstance(env, MapsActions):
            maps.append(env)
            env = env._inner_env()
        if _is_plain(env) and isinstance(env, _OverNumpy):
            below = env._update_route()
        elif _is_plain(env) and isinstance(env, DynamicsEnv | DynamicsVecEnv):
            below = _Route(env._runner, (), env)
        if below is not None and below.market is not None:
            is_joined = self._route is not None and self._route.inner_runner is below.runner
            runner = self._route.runner if is_joined else below.runner.under(self._layer)
            recorders = below.recorders + (self,) * self._records
            self._route = _Route(runner, recorders, below.market, (*maps, *below.action_maps), below.runner)
        elif self._route is None or self._route.market is not None:
            self._run_alone()
        return self._route

    def _run_alone(self) -> None:
        if isinstance(self, VecWrapper):
            self.unwrapped._keeps_final_masks |= self._layer.reads_mask
        runner = LayerRunner(self._layer, getattr(self._inner_env(), "num_envs", 1))
        self._route = _Route(runner, (self,) * self._records)

    def _step_without_reset(self) -> None:
        """Raise, unless the wrapper only records: put around a running episode, it counts from there."""
        if not self._records:
            raise ResetRequired
        self._run_alone()
        self._route.runner.start(Frame(None, None, None))

    def _frame(self, observations: Any, infos: Sequence[Info]) -> Frame:
        """As much of the wrapped env's observations, mask and infos as the layer reads, as tensors."""
        layer, n, seen, allowed, info = self._layer, len(infos), None, None, None
        if layer.space is not None:
            seen = _as_tensors(self._inner_env().observation_space, observations, n)
        if layer.reads_mask:
            allowed = torch.from_numpy(flat_masks(self._inner_env()))
        if layer.parameter_names:
            # A sub-env that waits has an empty info, and one that has restarted shows its next episode.
            for i, one in enumerate(infos):
                if one:
                    self._latest_parameters[i] = one.get("reset_info", one)["parameters"]
            info = self._as_info([self._latest_parameters[i] for i in range(n)])
        return Frame(seen, allowed, info)

    def _as_info(self, parameters: list[Info]) -> Info:
        columns = {name: [one[name] for one in parameters] for name in self._layer.parameter_names}
        return {"parameters": {name: constant(column).double() for name, column in columns.items()}}

    def _observation(self, shown: Tree, inner: Any, index: int | slice = slice(None)) -> Any:
        """New arrays of the envs `index` in the layer's tensors `shown`, with the ragged parts of `inner`."""
        if self._layer.space is None:
            return inner
        arrays = map_space(lambda part, x: x.numpy()[index].astype(part.dtype, "C"), self._layer.space, shown)
        for path, part in parts_of(self._inner_env().observation_space):
            if not isinstance(part, ARRAYS):
                arrays = with_part(arrays, ("observation",) * self._layer._nests + path, part_at(inner, path))
        return arrays


class LayeredWrapper(_OverNumpy, Wrapper):
    """A single env under a layer."""

    _is_cut_off = False  # whether the layer runs alone, is a time limit, and its episode has ended

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        route = self._update_route()
        if route.market is not None:
            return route.market._reset_under(route.runner, seed, options)
        observation, info = self.env.reset(seed=seed, options=options)
        frame = route.runner.start(self._frame(observation, [info]))
        self._is_cut_off = False
        return ResetResult(self._observation(frame.observation, observation, 0), info)

    def step(self, action: Any) -> StepResult:
        if self._records and not self._route.runner.started:
            self._step_without_reset()
        runner, recorders, market, action_maps, _ = self._route
        if market is None:
            result, episodes = self._step_alone(runner, action)
        else:
            for wrapper in action_maps:
                action = wrapper.action(action)
            result, episodes = market._step_under(runner, action)
        if recorders and result.done:
            for recorder, totals in zip(recorders, episodes, strict=True):
                if totals[2] or totals[3]:  # it does not see the end that a time limit outside it sets
                    result = result._replace(info={**result.info, "episode": recorder._finish(*totals)})
        return result

    def _step_alone(self, runner: LayerRunner, action: Any) -> tuple[StepResult, Tree]:
        if self._is_cut_off or not runner.started:
            raise ResetRequired
        observation, reward, terminated, truncated, info = self.env.step(action)
        paid = float(reward) if self._layer.reads_reward else 0.0
        outcome = constant([paid]), constant([bool(terminated)]), constant([bool(truncated)])
        frame = runner.step(Frame(*self._frame(observation, [info])[:3], *outcome))
        reward = reward if frame.reward.item() == paid else frame.reward.item()
        truncated = frame.truncated.item()
        if self._layer.horizon and (terminated or truncated):
            self._is_cut_off = True
        observation = self._observation(frame.observation, observation, 0)
        return StepResult(observation, reward, terminated, truncated, info), frame.episodes


class LayeredVecWrapper(_OverNumpy, VecWrapper):
    """A vector env under a layer, which sees a sub-env's final observation and then its next first."""

    _waiting: np.ndarray | None = None  # bool (n,): the sub-envs that have finished and were not restarted
    _repeated: Tree = None  # the last observations, if some sub-env may have to show them again

    def reset(self, *, seed: Seeds = None, options: Options = None) -> VecResetResult:
        route = self._update_route()
        self._waiting = None
        if route.market is not None:
            return route.market._reset_under(route.runner, seed, options)
        observations, infos = self.venv.reset(seed=seed, options=options)
        frame = route.runner.start(self._frame(observations, infos))
        return VecResetResult(self._observation(frame.observation, observations), infos)

    def step(self, actions: Any) -> VecStepResult:
        if not self._route.runner.started:
            self._step_without_reset()
        runner, recorders, market, action_maps, _ = self._route
        held = self.unwrapped._paused
        if self._waiting is not None:
            held = self._waiting if held is None else held | self._waiting
        if market is None:
            result, episodes = self._step_alone(runner, actions, held)
        else:
            for wrapper in action_maps:
                actions = wrapper.action(actions)
            result, episodes = market._step_under(runner, actions)

        if held is not None and self._repeated is not None:  # although the statistics have changed since
            result = result._replace(observations=select_envs(held, self._repeated, result.observations))
        done, self._waiting, self._repeated = result.dones, None, None
        if np.count_nonzero(done):
            self._waiting = self._not_restarted(result)
            is_ragged = not all(isinstance(part, ARRAYS) for _, part in parts_of(self.observation_space))
            if not is_ragged and any(layer.store and layer.space is not None for layer in runner.layers):
                self._repeated = tree_map(np.array, result.observations)
            for recorder, (total, length, _, _) in zip(recorders, episodes, strict=True):
                recorder._finish_envs(result, total, length, done if held is None else done & ~held)
        return result

    def _not_restarted(self, result: VecStepResult) -> np.ndarray | None:
        waiting = result.dones.copy()
        if self._route.market is not None:
            return None if self.autoreset else waiting
        for i in np.flatnonzero(waiting).tolist():
            waiting[i] = "final_observation" not in result.infos[i]
        return waiting if waiting.any() else None

    def _step_alone(
        self, runner: LayerRunner, actions: Any, held: np.ndarray | None
    ) -> tuple[VecStepResult, Tree]:
        result = self.venv.step(actions)
        ended = np.flatnonzero(result.dones if held is None else result.dones & ~held).tolist()
        restarted = [i for i in ended if "final_observation" in result.infos[i]]
        current = self._frame(result.observations, result.infos)
        final = self._before_restart(current, restarted, result.infos) if restarted else current
        outcome = constant(result.rewards).double(), constant(result.terminated), constant(result.truncated)
        frame = runner.step(Frame(*final[:3], *outcome), tree_map(constant, held))
        shown = frame.observation
        if restarted:
            for i in restarted if self._layer.space is not None else ():
                info = result.infos[i]
                info["final_observation"] = self._observation(shown, info["final_observation"], i)
            chosen = constant(np.isin(np.arange(self.num_envs), restarted))
            shown = where_envs(chosen, runner.start(current, chosen).observation, shown)
        rewards = frame.reward.numpy() if self._layer.reads_reward else result.rewards
        result = result._replace(observations=self._observation(shown, result.observations), rewards=rewards)
        return result, tree_map(Tensor.numpy, frame.episodes)

    def _before_restart(self, current: Frame, restarted: list[int], infos: Sequence[Info]) -> Frame:
        """`current` as it was before the sub-envs `restarted` began anew."""
        (observation, mask, info), index = current[:3], constant(restarted)
        if observation is not None:
            space = self.venv.observation_space
            finals = space_utils.concatenate(space, [infos[i]["final_observation"] for i in restarted])
            observation = put_envs(index, _as_tensors(space, finals, len(restarted)), observation)
        if mask is not None and not self._wrapper_masks() and (masks := self.unwrapped._final_masks):
            flat = np.stack([flatten_action_mask(self.action_space, masks[i]) != 0 for i in restarted])
            mask = put_envs(index, torch.from_numpy(flat), mask)
        if info:
            info = put_envs(index, self._as_info([infos[i]["parameters"] for i in restarted]), info)
        return Frame(observation, mask, info)

    def _wrapper_masks(self) -> bool:
        """Whether the mask is a vector wrapper's, which cannot be asked about a moment that has passed."""
        venv = self.venv
        while isinstance(venv, VecWrapper) and not hasattr(type(venv), "action_mask"):
            venv = venv.venv
        return isinstance(venv, VecWrapper)


def working_dtype(space: gym.Space) -> type:
    """The dtype in which layers see an array of `space`."""
    if isinstance(space, gym.MultiBinary):
        return np.bool_
    return np.float64 if np.dtype(space.dtype).kind == "f" else np.int64


def _as_tensors(space: gym.Space, observations: Any, n: int) -> Tree:
    """New tensors [n, ...] from a batch of observations, or from one."""

    def converted(part: Any, values: object) -> Tensor:
        return torch.from_numpy(np.array(values, working_dtype(part), order="C").reshape(n, *part.shape))

    return map_space(converted, space, observations)


def _is_plain(env: object) -> bool:
    """Whether `env` is known to do only what its runner does."""
    return is_built_in(type(env)) and _REPLACED.isdisjoint(vars(env))
