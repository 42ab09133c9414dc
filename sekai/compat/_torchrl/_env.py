"""A tensor env as a batched TorchRL `EnvBase`."""

from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from sekai._engine.agents import agent_names
from sekai._engine.state import Frame, rows_that_carry_on
from sekai._engine.streams import Seed, interrupted, reseeded
from sekai._tensors.internals import new_tensordict
from sekai._tensors.trees import Tree, per_env
from sekai.compat._common._parameters import PassesParameters
from sekai.tensor import TensorEnv
from sekai.tensor._env import runner_of
from sekai.tensor._wrapper import mask_of

_FLAGS = ("done", "terminated", "truncated")
_RESERVED = (*_FLAGS, "action", "reward", "next", "info")
_DISPLACED_MASK = "observed_action_mask"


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
        self._width, self._leading_shape = runner_of(env).actions.width, runner_of(env).actions.rows
        self._group = ("agents",) if len(self._leading_shape) > 1 else ()  # the key above an agent's entries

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
        return self._beginning(Frame(shown["observation"], env._runner.mask(), shown.get("info")))

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        return self._outcome(self._advance(tensordict, restarts=False)[0])

    def _step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """TorchRL's own version gives the same data, but reads the flags back from the device."""
        if tensordict.device != self.device:
            tensordict = tensordict.to(self.device)
        self._assert_tensordict_shape(tensordict)
        frame, fresh = self._advance(tensordict, restarts=True)
        outcome, preset = self._outcome(frame), tensordict.get("next", None)
        if preset is not None:
            outcome.update(preset.exclude(*outcome.keys(True, True)))
        following = self._step_mdp(tensordict.set("next", outcome))
        if self._post_step_mdp_hooks is not None:
            tensordict, following = self._post_step_mdp_hooks(tensordict, following)

        if fresh is None:
            return tensordict, following
        beginning = self._beginning(fresh)
        carried = following.exclude(*beginning.keys(bool(self._group), bool(self._group)))
        if not carried.is_empty():
            kept = rows_that_carry_on(frame.done) if fresh.carries_on is None else fresh.carries_on
            beginning.update(carried.apply(partial(self._zeroed_but_for, kept)))
        return tensordict, beginning

    def _zeroed_but_for(self, kept: torch.Tensor, entry: torch.Tensor) -> torch.Tensor:
        """The zero is kept on the device, since sending one there would stall it."""
        if entry.dtype not in self._zeros:
            with torch.inference_mode(False):
                self._zeros[entry.dtype] = entry.new_zeros(())
        return torch.where(per_env(kept, entry), entry, self._zeros[entry.dtype])

    def _advance(self, tensordict: TensorDictBase, restarts: bool) -> tuple[Frame, Frame | None]:
        action, moving = tensordict[*self._group, "action"], tensordict.get("_step", None)
        if self._first_action is not None:
            action = action + self._first_action
        runner, paused = (
            runner_of(self.tensor_env),
            None if moving is None else ~moving.reshape(self.batch_size),
        )
        return runner.step((runner.actions.read(action),), paused, restarts)

    def _outcome(self, frame: Frame) -> TensorDict:
        entries = self._entries(frame) | {"reward": frame.reward[..., None]}
        if self._group:  # a finished env may have restarted since
            entries["acting"] = self._acting() & ~frame.done[:, None, None]
        flags = {name: getattr(frame, name)[:, None] for name in _FLAGS}
        return new_tensordict(self._grouped(entries) | flags, self.batch_size, self.device)

    def _beginning(self, frame: Frame) -> TensorDict:
        if frame.done is None:
            shape = (*self.batch_size, 1)
            flags = {name: torch.zeros(shape, dtype=torch.bool, device=self.device) for name in _FLAGS}
        else:
            flags = {name: getattr(frame, name)[:, None] for name in _FLAGS}
        entries = self._entries(frame)
        if self._group:
            entries["acting"] = self._acting()
        return new_tensordict(self._grouped(entries) | flags, self.batch_size, self.device)

    def _acting(self) -> torch.Tensor:
        return self.tensor_env._runner.acting()[..., None]

    def _grouped(self, entries: dict[str, Any]) -> dict[str, Any]:
        if not self._group:
            return entries
        return {"agents": new_tensordict(entries, torch.Size(self._leading_shape), self.device)}

    def _grouped_spec(self, spec: Composite) -> Composite:
        return Composite(agents=spec, shape=self.batch_size) if self._group else spec

    def _entries(self, frame: Frame) -> dict[str, Any]:
        entries = _at_root(frame.observation)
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
    is_nested = isinstance(observation, dict | gym.Dict)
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
