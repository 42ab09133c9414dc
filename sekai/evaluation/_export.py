"""A policy and its env's wrappers as one torch module, for serving."""

import copy
import itertools
import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModuleBase, set_interaction_type
from torch import Tensor, nn

from sekai._engine.layer import Layer
from sekai._engine.state import Frame
from sekai._tensors.portable import constant
from sekai._tensors.trees import Tree, leaves, tree_map, with_leaves
from sekai.compat._policies import action_in, acts_for_a_group, as_tensors
from sekai.dynamics._allocation.market import Market
from sekai.evaluation._inside import in_sub_envs, layers_of, rules_of
from sekai.evaluation._kept import Kept
from sekai.spaces._parts import part_at, parts_of
from sekai.tensor._step_wrapper import StepWrapper
from sekai.tensor._wrapper import mask_of
from sekai.utils._acting import takes_env
from sekai.utils.masking import action_mask_space
from sekai.wrappers._appended import ShowParameters, TimeAware
from sekai.wrappers._frame_stack import FrameStack

_TRIAL_ENVS = 16


def export(policy: Any, env: Any) -> nn.Module:
    """A module whose `module(observation, mask=None)` is the action that `evaluate` would send to the market.

    It takes a batch of the market's own observations, as a tensor or a dict of tensors, and the market's flat
    mask. It holds copies of the policy and of the wrappers' statistics, and passes `torch.export.export`.

    Args:
        policy: a module, a TorchRL actor, or a function of a batch of observations in torch.
        env: the env that it acts in, with its wrappers.
    """
    env = getattr(env, "tensor_env", env)  # of a TorchRL bridge
    if not hasattr(type(env), "_kind"):
        raise TypeError(f"export takes one of sekai's envs, got {type(env).__name__}")
    _require_exportable(policy)
    if any(in_sub_envs(env, lambda one: one is not one.unwrapped)):
        raise ValueError("export cannot reach the wrappers of sub-envs; give it one such env")
    layers = [_layer_of(wrapper) for wrapper in layers_of(env)[-2::-1]]
    own = copy.deepcopy(policy) if isinstance(policy, nn.Module) else Kept(policy).policy()
    served = ServedPolicy(own, [one for one in layers if one is not None], env).eval()
    served.requires_grad_(False)
    _try_out(served, env.unwrapped)
    return served


class ServedPolicy(nn.Module):
    """What `export` returns. `layers` are those of the wrappers, innermost first."""

    def __init__(self, policy: Any, layers: list[Layer], env: Any) -> None:
        super().__init__()
        self.policy, self._layers = policy, layers
        self._statistics = tuple(layer.store and layer.store.value for layer in layers)
        for place, tensor in enumerate(leaves(self._statistics)):
            self.register_buffer(f"statistic_{place}", tensor.clone())
        market = rules_of(env)
        self._dtype = env.dtype if env._kind == "tensor" else torch.float32
        self._path, part = next(iter(parts_of(env.unwrapped.observation_space)))
        self._entry_axes, self._width = len(part.shape or ()), action_mask_space(env.action_space).shape[0]
        self._first_choice = np.asarray(getattr(env.action_space, "start", 0)).tolist()
        reads_mask = any(key in _keys_of(policy) for key in ("action_mask", ("agents", "action_mask")))
        reads_mask |= any(layer.reads_mask for layer in layers)
        self._needs_mask = reads_mask and getattr(market, "masks_actions", False)
        # The observation of Market-v0 says which of its slots can be traded.
        self._unmasked_entries = int(not market.allow_short) if isinstance(market, Market) else None

    def forward(self, observation: Tree, mask: Tensor | None = None) -> Tensor:
        """Actions [N, ...]. In a market of several agents, all three may have a second axis for those."""
        observation = observation.to_dict() if isinstance(observation, TensorDict) else observation
        first = part_at(observation, self._path)
        batch = first.shape[: first.ndim - self._entry_axes]
        if not batch:
            raise ValueError(f"the observation must be a batch, with the envs first, got {[*first.shape]}")
        if mask is None and self._needs_mask:
            mask = self._mask_in(observation)
        seen = _in_dtype(observation, self._dtype)
        flat = tree_map(lambda x: x.flatten(0, len(batch) - 1), (seen, None if mask is None else mask != 0))
        frame = Frame(observation=flat[0], mask=flat[1], info=None)

        layers = [layer.to(first.device, self._dtype) for layer in self._layers]
        statistics = with_leaves(self._statistics, self.buffers(recurse=False))
        for layer, shared in zip(layers, statistics, strict=True):
            frame = layer.view(None, shared, frame)
        action = self._act(frame, batch)
        action = action.to(self._dtype) if action.is_floating_point() else action.long()
        for layer in layers[::-1]:
            action = layer.action_with(None, action)
        return action.unflatten(0, batch) if len(batch) > 1 else action

    def _mask_in(self, observation: Tree) -> Tensor:
        if self._unmasked_entries is None:
            raise ValueError("this policy reads the action mask, so pass the market's as mask")
        slots = observation["assets"]["mask"] != 0
        return torch.cat([slots, torch.ones_like(slots[..., : self._unmasked_entries])], -1)

    def _act(self, frame: Frame, batch: torch.Size) -> Tensor:
        """The policy's actions, with one axis for envs and agents."""
        weights = next(filter(Tensor.is_floating_point, self.parameters()), None)
        seen = _in_dtype(frame.observation, self._dtype if weights is None else weights.dtype)
        mask = mask_of(frame, self._width)
        if not isinstance(self.policy, TensorDictModuleBase):
            action = self.policy(TensorDict(seen, mask.shape[:1]) if isinstance(seen, dict) else seen)
            if not isinstance(action, Tensor):
                raise ValueError(f"an exported policy must return a tensor, got {type(action).__name__}")
            return action
        entries = {**(seen if isinstance(seen, dict) else {"observation": seen}), "action_mask": mask}
        if is_group := acts_for_a_group(self.policy):
            entries["acting"] = torch.ones_like(mask[:, :1])
            entries = {"agents": TensorDict(tree_map(lambda x: x.unflatten(0, batch), entries), batch)}
        with set_interaction_type(InteractionType.DETERMINISTIC):
            td = self.policy(TensorDict(entries, batch[:1] if is_group else mask.shape[:1]))
        action = action_in(td, self.policy, self._first_choice)
        return action.flatten(0, 1) if is_group else action


def _in_dtype(tree: Tree, dtype: torch.dtype) -> Tree:
    return tree_map(lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


def _name(policy: Any) -> str:
    return getattr(policy, "__name__", type(policy).__name__)


def _keys_of(policy: Any) -> list[Any]:
    return [*policy.in_keys, *policy.out_keys] if isinstance(policy, TensorDictModuleBase) else []


def _require_exportable(policy: Any) -> None:
    if not callable(policy) or takes_env(policy):
        raise ValueError(
            f"export needs a module or a function of the observation alone, and {_name(policy)} is none"
        )
    for part in reversed(list(policy.modules())) if isinstance(policy, nn.Module) else ():
        if any(key == "is_init" or key[0] == "next" for key in _keys_of(part)):
            raise ValueError(f"{_name(part)} keeps memory from step to step, so it cannot be exported")


def _layer_of(wrapper: Any) -> Layer | None:
    """A copy of the wrapper's layer, or None if it bears on neither observations nor actions."""
    layer, name = vars(wrapper).get("_layer"), type(wrapper).__name__
    if layer is None:
        raise ValueError(
            f"{name} is not written in torch, so it cannot be exported; use sekai.tensor's wrappers"
        )
    has_memory = isinstance(wrapper, StepWrapper) and type(wrapper).start is not StepWrapper.start
    if has_memory or isinstance(layer, FrameStack | TimeAware):
        raise ValueError(f"{name} keeps memory from step to step, so it cannot be exported")
    if isinstance(layer, ShowParameters):
        raise ValueError(f"{name} shows what the market's observation lacks, so it cannot be exported")
    if not isinstance(wrapper, StepWrapper) and (layer.reads_reward or layer.horizon):
        return None
    # A user's layer leads to its wrapper, whose own attributes are copied, and on to the env, which is not.
    beyond = (vars(wrapper).get(name) for name in ("env", "venv", "_runner"))
    layer = copy.deepcopy(layer, {id(one): one for one in beyond})
    vars(layer).update({name: constant(x) for name, x in vars(layer).items() if isinstance(x, np.ndarray)})
    return layer


def _try_out(served: ServedPolicy, market_env: Any) -> None:
    """Refuse a policy whose actions do not fit the market, or depend on what it was shown before."""
    trial = copy.deepcopy(served, {id(served._layers): served._layers})
    space, name = copy.deepcopy(market_env.observation_space), _name(served.policy)
    space.seed(0)
    agents = getattr(rules_of(market_env), "_agents", None)
    batch = (_TRIAL_ENVS,) if agents is None else (_TRIAL_ENVS, agents)
    device = next(itertools.chain(served.parameters(), served.buffers()), torch.empty(0)).device
    wanted = market_env.action_space
    mask = torch.ones(*batch, *action_mask_space(wanted).shape, dtype=torch.bool, device=device)

    def sampled() -> Tree:
        each = [as_tensors(space, space.sample(), True) for _ in range(math.prod(batch))]
        return tree_map(lambda *parts: torch.cat(parts).unflatten(0, batch).to(device), *each)

    one, other = sampled(), sampled()
    actions = torch.stack([trial(observation, mask).clone() for observation in (one, other, other, one)])
    has_its_dtype = wanted.dtype.kind == "f" or not actions.is_floating_point()
    if actions.shape[1:] != (*batch, *wanted.shape) or not has_its_dtype:
        raise ValueError(
            f"{name} must give an action in {wanted} for each env, but for {[*batch]} of them it gave "
            f"{actions.dtype} {[*actions.shape[1:]]}"
        )
    if not torch.allclose(actions, actions.flip(0), equal_nan=True):
        raise ValueError(f"{name} keeps memory or draws at random, so it cannot be exported")
