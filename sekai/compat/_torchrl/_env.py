"""A tensor env as a batched TorchRL `EnvBase`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded
from torchrl.envs import EnvBase, TransformedEnv

from sekai._engine.agents import agent_names
from sekai._engine.state import Frame, envs_that_carry_on
from sekai._engine.streams import Seed, interrupted, reseeded
from sekai._tensors.internals import new_tensordict, set_unchecked
from sekai._tensors.trees import Tree, per_env
from sekai.compat._common._parameters import PassesParameters
from sekai.tensor import TensorEnv
from sekai.tensor._env import runner_of
from sekai.tensor._wrapper import mask_of

_FLAGS = ("done", "terminated", "truncated")
_RESERVED = (*_FLAGS, "action", "reward", "next", "info")
_DISPLACED_MASK = "observed_action_mask"

EnvStep = Callable[..., tuple[Frame, Frame | None]]  # stands in for `Runner.step`


def to_torchrl(env: TensorEnv) -> EnvBase:
    """`env` as a TorchRL env of batch size [num_envs], which keeps it as `tensor_env`.

    The entries of a Dict observation sit at the root, and any other observation is "observation". Beside
    them are "action_mask", bool [N, k], if the market masks actions, and "info" unless it is turned off.
    Reward and flags are [N, 1]. Discrete actions count from 0, whatever the `start` of their space.

    "action_mask" is always the mask of the next action. An observation's entry of that name with another
    shape, such as a stack of masks, becomes "observed_action_mask".

    Where an env has several agents, all but the flags sit in the group "agents", of batch size [N, agents],
    beside "acting", bool [N, agents, 1].

    TorchRL decides when envs restart, so `env.autoreset` has no effect, and "next" always holds the true
    final observation. `reset` also takes the `seed` and `options` of `env.reset`.
    """
    if not isinstance(env, TensorEnv):
        raise TypeError(f"to_torchrl needs an env from sekai.make_tensor, got {type(env).__name__}")
    return TorchRLEnv(env)


def bridge_in(env: Any) -> "TorchRLEnv | None":
    """`env` if it is a bridge, or the bridge that it transforms. None for anything else."""
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env if isinstance(env, TorchRLEnv) else None


class TorchRLEnv(PassesParameters, EnvBase):
    """What `to_torchrl` returns."""

    _held_as = "tensor_env"

    def __init__(self, env: TensorEnv) -> None:
        super().__init__(device=env.device, batch_size=[env.num_envs])
        self.tensor_env, self._made_compiled = env, env._runner.settings.compile
        self._zeros = {
            dtype: torch.zeros((), dtype=dtype, device=env.device) for dtype in (env.dtype, torch.int64)
        }
        self.register_load_state_dict_pre_hook(_allow_no_snapshot)
        n, device = env.num_envs, env.device
        with torch.no_grad():
            frame = runner_of(env).example()[1]
        self._width, self._leading_shape = runner_of(env).actions.width, runner_of(env).actions.batch_shape
        self._group = ("agents",) if len(self._leading_shape) > 1 else ()  # the key above an agent's entries
        self._agents_size = torch.Size(self._leading_shape)

        spaces = _at_root(env.observation_space)
        observed = _at_root(frame.observation).get("action_mask")
        mask_shape = (1, *self._leading_shape[1:], self._width)
        self._moves_mask = observed is not None and getattr(observed, "shape", ()) != mask_shape
        for name in (*_RESERVED, *[_DISPLACED_MASK] * self._moves_mask, *["acting"] * len(self._group)):
            if name in spaces:
                raise ValueError(f"the observation has an entry {name!r}, a key that TorchRL envs reserve")
        if self._moves_mask:
            spaces[_DISPLACED_MASK] = spaces.get("action_mask")
        entries, batch = self._entries(frame), self._leading_shape
        if "action_mask" in entries:
            spaces["action_mask"] = gym.MultiBinary(self._width)
        if self._group:
            entries["acting"] = torch.ones(1, batch[1], 1, dtype=torch.bool, device=device)
        self.observation_spec = self._grouped_spec(_spec(spaces, entries, batch))
        self.full_action_spec = self._grouped_spec(Composite(action=_action_spec(env, batch), shape=batch))
        reward = Unbounded((*batch, 1), dtype=env.dtype, device=device)
        self.full_reward_spec = self._grouped_spec(Composite(reward=reward, shape=batch))
        flags = {name: Categorical(2, (n, 1), dtype=torch.bool, device=device) for name in _FLAGS}
        self.full_done_spec = Composite(flags, shape=(n,), device=device)

        start = getattr(env.action_space, "start", 0)
        self._first_action = torch.tensor(start, device=device) if np.any(start) else None
        if env.masks_actions:
            # On the instance, as a TransformedEnv that changes actions refuses a class that overrides this.
            self.rand_action = self._allowed_action

    @property
    def group_map(self) -> dict[str, list[str]]:
        """The names of the agents in each group, as TorchRL's multi-agent envs have them."""
        return {group: agent_names(self._leading_shape[1]) for group in self._group}

    def observation_keys_by_name(self) -> dict[str, tuple[str, ...]]:
        """Where each entry of the tensor env's Dict observation is, or else its "observation"."""
        moved = {"action_mask": _DISPLACED_MASK} if self._moves_mask else {}
        names = _at_root(self.tensor_env.observation_space)
        return {name: (*self._group, moved.get(name, name)) for name in names}

    def to(self, device: Any) -> "TorchRLEnv":
        """A market stays on the device that it was made on."""
        if torch.empty(0, device=device).device != self.device:
            raise ValueError(f"the env is on {self.device}; give device={str(device)!r} to sekai.make_tensor")
        return self

    def compile(self, *, warmup: int | None = None, **kwargs: Any) -> "TorchRLEnv":
        """Run the market as `make_tensor(compile=True)` does, until `eager` is called.

        That is always one whole graph, and is built at the next step, so the arguments are not needed.
        """
        self.tensor_env._runner.set_compile(True)
        return self

    def eager(self) -> "TorchRLEnv":
        """Undo `compile`."""
        self.tensor_env._runner.set_compile(self._made_compiled)
        return self

    def _allowed_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """A uniform action among those that the mask allows: the one in `tensordict`, or else the env's."""
        env = self.tensor_env
        mask = None if tensordict is None else tensordict.get((*self._group, "action_mask"), None)
        if mask is None and not env._runner.started:
            return super().rand_action(tensordict)
        keys = torch.randint(2**62, self.batch_size, device=self.device)
        mask = env.action_mask() if mask is None else mask.to(self.device)
        action = runner_of(env).actions.sample(keys, mask, env.dtype)
        if tensordict is None:
            tensordict = TensorDict(batch_size=self.batch_size, device=self.device)
        action = action if self._first_action is None else action - self._first_action
        return tensordict.update(self._grouped({"action": action}))

    def get_extra_state(self) -> dict[str, Any] | None:
        """What `state_dict` holds: the tensor env's snapshot, or None before its first reset."""
        return self.tensor_env.state_dict() if self.tensor_env._runner.started else None

    def set_extra_state(self, state: dict[str, Any] | None) -> None:
        """Continue from what `get_extra_state` returned."""
        if state is not None:
            self.tensor_env.load_state_dict(state)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.tensor_env.close()
        super().close(raise_if_closed=raise_if_closed)

    def _set_seed(self, seed: int | None) -> None:
        # A collector is seeded after its first reset, so the running episodes get new noise too.
        if seed is not None:
            runner = self.tensor_env._runner
            state = runner.state
            streams = interrupted(reseeded(state.streams, seed, runner.settings.env_offset))
            runner.commit(state._replace(streams=streams, samples=torch.zeros_like(state.samples)))

    def _reset(self, tensordict: TensorDictBase | None, seed: Seed = None, options: Any = None) -> TensorDict:
        env = self.tensor_env
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        shown = env.reset(seed, options, None if chosen is None else chosen.reshape(-1)).to_dict()
        frame = Frame(shown["observation"], env._runner.mask(), shown.get("info"))
        return self._carried({}, self._shown(frame) | self._flags(frame), None, self.batch_size)

    def _reset_check_done(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> None:
        if tensordict is not None:  # no env is done after a full reset, and a check would read the device
            super()._reset_check_done(tensordict, tensordict_reset)

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        frame, _ = self._advance(dict(tensordict.items()), restarts=False)
        return self._outcome(self._shown(frame, frame.done) | self._flags(frame), frame)

    def _step_and_maybe_reset(
        self, tensordict: TensorDictBase, step: EnvStep | None = None
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """TorchRL's own version gives the same data, but is slower and reads the flags from the device."""
        if tensordict.device != self.device:
            tensordict = tensordict.to(self.device)
        if tensordict.batch_size != self.batch_size:
            self._assert_tensordict_shape(tensordict)
        before = dict(tensordict.items())
        frame, fresh = self._advance(before, True, step)
        shown = self._shown(frame, frame.done) | self._flags(frame)
        outcome, preset = self._outcome(shown, frame), before.pop("next", None)
        if preset is not None:
            outcome.update(preset.exclude(*outcome.keys(True, True)))
        set_unchecked(tensordict, "next", outcome)
        if preset is not None:  # those of its entries that the user has added to the specs are carried
            before = dict(self._step_mdp(tensordict).items())
        return tensordict, self._following(before, shown, frame, fresh)

    def step_in_dicts(
        self, before: dict[str, Any], step: EnvStep | None = None
    ) -> tuple[dict[str, Any], TensorDict, Tensor | None]:
        """`step_and_maybe_reset` in less time, from entries without "next" whose flags are all False.

        Returns the step as nested dicts, where reward and flags lack their last axis, the policy's next
        input, and which envs [N] restarted, or None if it is certain that none did.
        """
        frame, fresh = self._advance(before, True, step)
        shown = self._shown(frame, frame.done)
        outcome = {"done": frame.done, "terminated": frame.terminated, "truncated": frame.truncated, **shown}
        if self._group:
            outcome["agents"] = shown["agents"] | {"reward": frame.reward}
        else:
            outcome["reward"] = frame.reward
        entries = before | {"next": outcome}
        return entries, self._following(before, shown, frame, fresh), fresh and frame.done

    def _following(
        self, before: dict[str, Any], shown: dict[str, Any], frame: Frame, fresh: Frame | None
    ) -> TensorDict:
        """The policy's next input. It has what `frame` has `shown`, unless a restart shows `fresh`."""
        before.pop("_reset", None)
        if not self._group:
            before.pop("reward", None)
        if fresh is None:
            return self._carried(before, shown, None, self.batch_size)
        kept = envs_that_carry_on(frame.done) if fresh.carries_on is None else fresh.carries_on
        return self._carried(before, self._shown(fresh) | self._flags(fresh), kept, self.batch_size)

    def _carried(
        self, before: dict[str, Any], shown: dict[str, Any], kept: Tensor | None, batch_size: torch.Size
    ) -> TensorDict:
        """The entries `shown`, and the others of `before`, which become zero outside the envs `kept` [N]."""
        entries = before | shown
        for key, entry in entries.items():
            if type(entry) is Tensor:
                if kept is not None and key not in shown:
                    entries[key] = self._zeroed_but_for(kept, entry)
            elif key in shown:
                inner, is_group = dict(before[key].items()) if key in before else {}, (key,) == self._group
                if is_group:
                    inner.pop("reward", None)
                entries[key] = self._carried(
                    inner, entry, kept, self._agents_size if is_group else batch_size
                )
            elif kept is not None and not is_non_tensor(entry):
                entries[key] = entry.apply(partial(self._zeroed_but_for, kept))
            elif type(entry) is TensorDict:  # the policy may set entries in it. This is quicker than `copy`
                entries[key] = self._carried(dict(entry.items()), {}, None, entry.batch_size)
            else:
                entries[key] = entry.copy()
        return new_tensordict(entries, batch_size, self.device)

    def _zeroed_but_for(self, kept: Tensor, entry: Tensor) -> Tensor:
        """The zero is kept on the device, since sending one there would stall it."""
        if entry.dtype not in self._zeros:
            with torch.inference_mode(False):
                self._zeros[entry.dtype] = entry.new_zeros(())
        return torch.where(per_env(kept, entry), entry, self._zeros[entry.dtype])

    def _advance(
        self, entries: dict[str, Any], restarts: bool, step: EnvStep | None = None
    ) -> tuple[Frame, Frame | None]:
        action = (entries["agents"] if self._group else entries)["action"]
        if self._first_action is not None:
            action = action + self._first_action
        paused = ~entries["_step"].reshape(self.batch_size) if "_step" in entries else None
        runner = runner_of(self.tensor_env)
        return (step or runner.step)((runner.actions.read(action),), paused, restarts)

    def _shown(self, frame: Frame, ended: Tensor | None = None) -> dict[str, Any]:
        """The entries of the observation spec, as nested dicts. No agent acts in the envs `ended` [N]."""
        entries = self._entries(frame)
        if not self._group:
            return entries
        acting = self.tensor_env._runner.acting()[..., None]  # an env that ended may have restarted since
        return {"agents": entries | {"acting": acting if ended is None else acting & ~ended[:, None, None]}}

    def _flags(self, frame: Frame) -> dict[str, Tensor]:
        if frame.done is None:
            shape = (*self.batch_size, 1)
            return {name: torch.zeros(shape, dtype=torch.bool, device=self.device) for name in _FLAGS}
        terminated, truncated = frame.terminated.unsqueeze(1), frame.truncated.unsqueeze(1)
        return {"done": frame.done.unsqueeze(1), "terminated": terminated, "truncated": truncated}

    def _outcome(self, shown: dict[str, Any], frame: Frame) -> TensorDict:
        reward = {"reward": frame.reward.unsqueeze(-1)}
        entries = shown | (self._grouped(shown["agents"] | reward) if self._group else reward)
        return new_tensordict(entries, self.batch_size, self.device)

    def _grouped(self, entries: dict[str, Any]) -> dict[str, Any]:
        if not self._group:
            return entries
        return {"agents": new_tensordict(entries, self._agents_size, self.device)}

    def _grouped_spec(self, spec: Composite) -> Composite:
        return Composite(agents=spec, shape=self.batch_size) if self._group else spec

    def _entries(self, frame: Frame) -> dict[str, Any]:
        observation = frame.observation
        entries = observation.copy() if type(observation) is dict else {"observation": observation}
        if self._moves_mask:
            entries[_DISPLACED_MASK] = entries["action_mask"]
        if self._moves_mask or frame.mask is not None:
            entries["action_mask"] = mask_of(frame, self._width)
        if frame.info:
            entries["info"] = frame.info
        return entries


def _allow_no_snapshot(env: TorchRLEnv, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A collector's checkpoint has an empty state for its env, which must load and change nothing."""
    state.setdefault(f"{prefix}_extra_state", None)


def _at_root(observation: Any) -> dict[str, Any]:
    """An observation, or its space, by root key."""
    is_nested = isinstance(observation, (dict, gym.Dict))
    return dict(observation.items()) if is_nested else {"observation": observation}


def _action_spec(env: TensorEnv, batch: tuple[int, ...]) -> TensorSpec:
    space = env.action_space
    if isinstance(space, gym.Discrete):
        space = gym.Discrete(int(space.n))
    elif isinstance(space, gym.MultiDiscrete):
        space = gym.MultiDiscrete(space.nvec)
    dtype = env.dtype if isinstance(space, gym.Box) else torch.int64
    return _spec(space, torch.empty((1, *batch[1:], *space.shape), dtype=dtype, device=env.device), batch)


def _spec(space: Any, example: Tree, batch: tuple[int, ...]) -> TensorSpec:
    """The spec, of batch size `batch`, of envs like the one in `example`. Without `space`, any value fits."""
    if isinstance(example, dict):
        parts = dict(space.items()) if space is not None else {}
        return Composite(
            {key: _spec(parts.get(key), part, batch) for key, part in example.items()}, shape=batch
        )
    like = {
        "shape": torch.Size((batch[0], *example.shape[1:])),
        "dtype": example.dtype,
        "device": example.device,
    }
    if isinstance(space, gym.MultiBinary):
        return Binary(example.shape[-1], **like)
    if example.dtype == torch.bool:
        return Categorical(2, **like)
    if space is None:
        return Unbounded(**like)
    if isinstance(space, gym.Box):
        return _interval(space.low, space.high, like) if space.is_bounded() else Unbounded(**like)
    sizes = space.n if isinstance(space, gym.Discrete) else space.nvec
    if np.any(space.start):
        return _interval(space.start, space.start + sizes - 1, like)
    if isinstance(space, gym.Discrete):
        return Categorical(int(sizes), **like)
    return MultiCategorical(sizes.tolist(), **like)


def _interval(low: Any, high: Any, like: dict[str, Any]) -> Bounded:
    return Bounded(*(torch.tensor(bound).expand(like["shape"]) for bound in (low, high)), **like)
