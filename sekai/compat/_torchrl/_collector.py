"""TorchRL's collector, without its stacking and cloning of each batch.

It is a subclass, so it shares the protected attributes of TorchRL's: above all `_carrier`, the TensorDict
[N] that the policy is given next, and `_final_rollout`, whose entries a batch has.
"""

import copy
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_leaf_nontensor
from torch import Tensor
from torchrl import collectors
from torchrl.envs import EnvBase, set_exploration_type

from sekai._tensors.internals import Unavailable, fall_back
from sekai._tensors.trees import Tree, copied, leaves
from sekai.compat._torchrl._batches import BatchWriter, Step
from sekai.compat._torchrl._captured import CapturedSteps
from sekai.compat._torchrl._env import EnvStep, TorchRLEnv, bridge_in, to_torchrl
from sekai.compat._torchrl._policy import suits_torchrl, torchrl_policy
from sekai.tensor import TensorEnv

_IDS = ("collector", "traj_ids")


class Collector(collectors.Collector):
    """Takes the arguments of TorchRL's `Collector`, and yields the same batches [envs, time] in less time.

    The env is a tensor env, its `to_torchrl` bridge, a `TransformedEnv` around that, or a function that
    makes one of these. The policy is one of TorchRL's, a baseline, or any other that `evaluate` takes.
    No later batch changes one that you hold. With `cudagraph_policy=True`, from the second batch on the
    policy, the step and the writes are one CUDA graph.
    """

    _carrier: TensorDictBase
    _final_rollout: TensorDictBase

    def __init__(
        self,
        create_env_fn: TensorEnv | EnvBase | Callable[..., TensorEnv | EnvBase],
        policy: object = None,
        *,
        create_env_kwargs: dict[str, Any] | None = None,
        policy_factory: Callable[[], Any] | None = None,
        cudagraph_policy: bool | dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        env, self._bridge = _opened(create_env_fn, create_env_kwargs or {})
        if policy is None and policy_factory is not None:
            policy, policy_factory = policy_factory(), None
        if not suits_torchrl(policy, env, bool(options.get("trust_policy"))):
            policy = torchrl_policy(policy, env)
            options.setdefault("auto_register_policy_transforms", False)  # it needs none
        self._runner = self._bridge.tensor_env._runner
        before = copied(self._lasting_state())
        super().__init__(env, policy, policy_factory=policy_factory, **options)
        self._around_first_reset: Any = before, self._lasting_state()  # None once it has been used
        self._loaded_trajectories: Any = None

        self._writer = self._new_writer()
        self._captured: CapturedSteps | None = None
        self._is_bare = self._writer is not None and self.env is self._bridge
        self._wants_a_graph = self._is_bare and cudagraph_policy not in (None, False)
        if cudagraph_policy not in (None, False) and not self._is_bare:  # TorchRL captures the policy alone
            self._read_compile_kwargs(options.get("compile_policy"), cudagraph_policy)
            self._wrapped_policy, self._writer = self._wrapped_policy_uncompiled, None

    def iterator(self) -> Iterator[TensorDictBase]:
        if self._loaded_trajectories is not None:
            self._resume_trajectories()
        if self._writer is None or (self.replay_buffer is not None and not self._ignore_rb):
            yield from super().iterator()
            return
        while self._frames < self.total_frames:  # as TorchRL's, which would clone each batch
            self._iter += 1
            batch = self.rollout()
            self._increment_frames(batch.numel())
            batch = self._processed(batch)
            if self.post_collect_hook is not None:
                self.post_collect_hook(batch)
            yield batch

    @torch.no_grad()
    def rollout(self) -> TensorDictBase:
        """The next batch, before any `postproc`."""
        self._around_first_reset = self._loaded_trajectories = None
        if self._writer is None:
            return super().rollout()
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        if self._carrier.device is None:
            self._carrier = self._carrier.to(self.env.device)
        if self.reset_at_each_iter:
            self._carrier.update(self.env.reset())
            self._start_new_trajectories()
        with set_exploration_type(self.exploration_type), self._weight_update_lock:
            batch = self._collected(self._writer)
        self._record_stepped_frames(batch.numel())
        return self._maybe_set_truncated(batch)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the env and begin new episodes. Before the first batch, that is like seeding it beforehand."""
        next_seed, is_unused = super().set_seed(seed, static_seed), self._around_first_reset is not None
        if is_unused:
            # The constructor's reset has entered the normalisers' statistics, and moved a sampler on.
            before, after = self._around_first_reset
            if all(map(operator.is_, leaves(after), leaves(self._lasting_state()))):  # or a user set them
                self._runner.commit(self._runner.state._replace(**copied(before)))
            before = copied(self._lasting_state())
        self._count_trajectories(from_zero=is_unused)
        self._flush_trajectory_assembly()
        self._make_carrier()
        if is_unused:
            self._around_first_reset = before, self._lasting_state()
        return next_seed

    def state_dict(self) -> OrderedDict[str, Any]:
        """A whole checkpoint, which `torch.load(weights_only=True)` reads.

        Beside TorchRL's entries it has the env's snapshot, the episodes under way with what the policy
        carries, and the state of torch's random numbers, from which an actor samples.
        """
        self._count_trajectories()
        state = super().state_dict()
        state["snapshot"], state["carrier"] = self._bridge.tensor_env.state_dict(), _packed(self._carrier)
        state["random"] = {"cpu": torch.get_rng_state()}
        if self._runner.device.type == "cuda":
            state["random"]["cuda"] = torch.cuda.get_rng_state(self._runner.device)
        unfinished, finished = getattr(self, "_traj_assembly", None) or ({}, [])  # under `trajs_per_batch`
        state["trajectories"] = self._loaded_trajectories or (
            {number: [*map(_packed, pieces)] for number, pieces in unfinished.items()},
            [*map(_packed, finished)],
        )
        return copy.deepcopy(state)

    def load_state_dict(self, state_dict: OrderedDict[str, Any], **kwargs: Any) -> None:
        """Go on as the collector of `state_dict` would have, or raise and change nothing."""
        if missing := [name for name in ("snapshot", "carrier", "random") if name not in state_dict]:
            raise ValueError(f"this is no checkpoint of a sekai.compat.Collector: it lacks {missing[0]!r}")
        before = self.state_dict()
        try:
            self._load(state_dict, kwargs)
        except Exception:
            self._load(before, {})
            raise
        self._around_first_reset = None

    def _load(self, state: OrderedDict[str, Any], options: dict[str, Any]) -> None:
        self._bridge.tensor_env.load_state_dict(state["snapshot"])
        if "policy_state_dict" not in state and not hasattr(self, "_policy_w_state_dict"):
            options = options | {"strict": False}  # TorchRL would insist on the weights of a function
        super().load_state_dict(state, **options)
        self._carrier = _unpacked(state["carrier"], self.env.device)
        if self._carrier_has_no_device:
            self._carrier.clear_device_()
        if self.track_traj_ids and _IDS not in self._carrier.keys(True):
            raise ValueError("the checkpoint is of a collector with track_traj_ids=False")
        self._loaded_trajectories = state["trajectories"]
        self._resume_trajectories()
        torch.set_rng_state(state["random"]["cpu"].cpu())
        if "cuda" in state["random"] and self._runner.device.type == "cuda":
            torch.cuda.set_rng_state(state["random"]["cuda"].cpu(), self._runner.device)

    def _lasting_state(self) -> dict[str, Tree]:
        """What of the env's state outlives a seeded reset."""
        return {"shared": self._runner.state.shared, "opener": self._runner.state.opener}

    def _count_trajectories(self, from_zero: bool = False) -> None:
        """Bring TorchRL's count up to date, which `_renumbered` does without."""
        if self.track_traj_ids:
            count = torch.tensor(0) if from_zero else self._carrier[_IDS].max() + 1
            self._traj_pool.load_state_dict({"traj_id": count})

    def _new_writer(self) -> BatchWriter | None:
        """None if the options leave the batches to TorchRL's own code."""
        env, writes_each_step = self.env, self.replay_buffer is not None and not self.extend_buffer
        on_one_device = all(one in (None, env.device) for one in (self.policy_device, self.storing_device))
        is_rectangular = env.batch_size == self._bridge.batch_size and not env._has_dynamic_specs
        if writes_each_step or self.interruptor is not None or not (on_one_device and is_rectangular):
            return None
        if not self._use_buffers:  # the first step will bring the keys
            return self._writer_like(self._carrier)
        first = self._final_rollout[:, 0].clone()
        # Only its structure is needed from here on, and not a whole batch of memory.
        self._final_rollout = first.unsqueeze(1).expand(self._final_rollout.shape).refine_names(None, "time")
        return self._writer_like(first)

    def _writer_like(self, step: TensorDictBase) -> BatchWriter:
        like = step.apply(lambda leaf: torch.zeros_like(leaf, device=self.env.device))
        return BatchWriter(like, self.frames_per_batch, self.storing_device)

    def _collected(self, writer: BatchWriter) -> TensorDictBase:
        is_random = self._should_use_random_frames()
        if self._captured is not None and not is_random and self._captured.fits(self._carrier):
            batch, self._carrier = self._captured.collect(self._carrier)
            return batch
        policy = self._random_policy if is_random else self._policy
        for time in range(self.frames_per_batch):
            step, self._carrier = self._stepped(policy(self._carrier))
            if time == 0 and not self._use_buffers:  # a batch has the keys of its steps, whichever they are
                step = step.exclude(*self._compact_next_keys)
                writer = self._writer = writer if writer.fits(step) else self._writer_like(step)
            writer.write(time, step)
            del step  # so that the next step can write its results where the last but one did
        batch = writer.finish()
        if self.replay_buffer is None or self._ignore_rb:  # TorchRL names no axis for a buffer
            batch.names = [None, "time"]
        if self._wants_a_graph and not is_random:  # only now does the carrier have all the policy's entries
            try:
                self._captured = CapturedSteps(self._runner, self._policy_and_step, self._carrier, batch)
            except Unavailable as reason:
                fall_back(reason)
                self._wants_a_graph = False
        return batch

    def _random_policy(self, carrier: TensorDictBase) -> TensorDictBase:
        self.env.rand_action(carrier)
        return carrier

    def _policy(self, carrier: TensorDictBase) -> TensorDictBase:
        if self.compiled_policy:
            torch.compiler.cudagraph_mark_step_begin()
        output = self._wrapped_policy(carrier)
        if self.compiled_policy:  # its next call may overwrite these
            output = output.select(*self._policy_output_keys, strict=False).clone()
        return (
            carrier if output is carrier else carrier.update(output, keys_to_update=self._policy_output_keys)
        )

    def _policy_and_step(self, carrier: TensorDictBase, env_step: EnvStep) -> tuple[Step, TensorDictBase]:
        return self._stepped(self._policy(carrier), env_step)

    def _stepped(
        self, carrier: TensorDictBase, env_step: EnvStep | None = None
    ) -> tuple[Any, TensorDictBase]:
        """(the whole `Step`, the next carrier), from a carrier that holds the action."""
        step: Any
        entries = dict(carrier.items())
        if self._is_bare and self._use_buffers and "next" not in entries:
            step, following, ended = self._bridge.step_in_dicts(entries, env_step)
        else:
            if self._is_bare:
                step, following = self._bridge._step_and_maybe_reset(carrier, env_step)
            else:
                step, following = self.env.step_and_maybe_reset(carrier)
            flags = [step["next"][key].reshape(self.n_env, -1) for key in self.env.done_keys]
            ended = torch.cat(flags, 1).any(1)
        if self.track_traj_ids and ended is not None:
            following.set(_IDS, _renumbered(carrier[_IDS], ended))
        return step, following

    def _start_new_trajectories(self, reset_mask: Tensor | None = None) -> Tensor | None:
        """As TorchRL's, which takes its numbers from a count on the host."""
        if self._writer is None or not self.track_traj_ids:
            return super()._start_new_trajectories(reset_mask)
        ids = self._carrier[_IDS].to(self.env.device)
        ended = (
            torch.ones_like(ids, dtype=torch.bool)
            if reset_mask is None
            else reset_mask.reshape(len(ids), -1).any(1)
        )
        self._carrier.set(_IDS, _renumbered(ids, ended))
        return ids if reset_mask is None else ids[ended]

    def _processed(self, batch: TensorDictBase) -> TensorDictBase:
        """The batch after `postproc`, with a copy of each entry that this may share with anything else."""
        own = {id(leaf): leaf for leaf in batch.values(True, True)}
        with self._weight_update_lock:
            batch = self._postproc(batch)
        if self.postproc is None:
            return batch
        return batch.apply(lambda leaf: leaf.clone() if own.pop(id(leaf), None) is None else leaf)

    def _flush_trajectory_assembly(self) -> None:
        self._loaded_trajectories = None
        super()._flush_trajectory_assembly()

    def _resume_trajectories(self) -> None:
        """Hand the loaded trajectories to the loop that serves `trajs_per_batch`, once that has begun."""
        if (assembly := getattr(self, "_traj_assembly", None)) is not None:
            (unfinished, finished), device = self._loaded_trajectories, self.storing_device or self.env.device
            for number, pieces in unfinished.items():
                assembly[0][number] = [_unpacked(piece, device) for piece in pieces]
            assembly[1][:] = [_unpacked(one, device) for one in finished]


def _opened(env: Any, arguments: dict[str, Any]) -> tuple[EnvBase, TorchRLEnv]:
    """(the TorchRL env that a collector steps, the bridge in it)."""
    if callable(env) and not isinstance(env, EnvBase):
        env = env(**arguments)
    elif arguments:
        raise TypeError("create_env_kwargs are for a function that makes the env, but an env was given")
    env = to_torchrl(env) if isinstance(env, TensorEnv) else env
    if (bridge := bridge_in(env)) is None:
        raise TypeError(
            f"Collector needs an env from sekai.make_tensor, or its bridge, got {type(env).__name__}"
        )
    return env, bridge


def _renumbered(ids: Tensor, ended: Tensor) -> Tensor:
    """[N] new numbers where episodes have `ended`. Some env still has the highest, so no count is needed."""
    return torch.where(ended, ids.max() + ended.cumsum(0), ids)


def _packed(entry: Any) -> Any:
    """A TensorDict as (batch size, entries), which a file of weights can hold."""
    if is_leaf_nontensor(type(entry)):
        return entry
    return tuple(entry.batch_size), {key: _packed(inner) for key, inner in entry.items()}


def _unpacked(saved: Any, device: torch.device) -> Any:
    if not isinstance(saved, tuple):
        return saved.clone()
    return TensorDict({key: _unpacked(inner, device) for key, inner in saved[1].items()}, saved[0], device)
