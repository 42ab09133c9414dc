"""Making a registered id as each kind of env."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from sekai import tensor
from sekai.core._spec import EnvSpec
from sekai.errors import VecEnvWorkerError
from sekai.registry._entries import (
    checked_keywords,
    checked_wrappers,
    is_dynamics,
    load_entry_point,
    obstacle_to_native,
    spec,
)
from sekai.single import DynamicsEnv
from sekai.utils import _checks
from sekai.utils._planned import sharing_arguments
from sekai.vector import DynamicsVecEnv, ProcVecEnv, SyncVecEnv
from sekai.vector._looped import MAX_SUB_ENVS
from sekai.wrappers import TimeLimit


def make(id: str, *, max_episode_steps: int | None = None, **kwargs: Any) -> Any:
    """One env with NumPy observations. It is wrapped in `TimeLimit` only when a limit is set.

    `kwargs` are the env's parameters. A market that is written in torch also takes `compile=False`, with
    which it runs in plain torch, for debugging.
    """
    return _make_single(_with_overrides(id, max_episode_steps, kwargs))


def make_vec(
    id: str,
    num_envs: int = 1,
    *,
    vectorization_mode: str | None = None,
    vector_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Callable[[Any], Any]] = (),
    autoreset: bool | None = None,
    max_episode_steps: int | None = None,
    compile: bool | None = None,
    **env_kwargs: Any,
) -> Any:
    """`num_envs` envs stepped as one NumPy batch.

    `vectorization_mode` is "native" (array operations), "sync" (a loop over single envs) or "proc" (single
    envs in processes). The default is "native", unless the env has no such form or there are `wrappers`,
    which are called on each single env.

    `vector_kwargs` go to the vector env and `env_kwargs` to the market. `autoreset` (on by default) and
    `max_episode_steps` take precedence over the same keys in `vector_kwargs`. `compile` is as in
    `make_tensor`; an env with a parameter of that name is given it instead.
    """
    options = checked_keywords("vector_kwargs", vector_kwargs)
    if autoreset is not None:
        options["autoreset"] = _checks.flag("autoreset", autoreset)
    limit = options.pop("max_episode_steps", None)
    listed = checked_wrappers("wrappers", wrappers)
    mode = _vectorization_mode(spec(id), vectorization_mode, listed)
    most = _checks.MAX_ENVS if mode == "native" else MAX_SUB_ENVS
    num_envs = _checks.count("num_envs", num_envs, at_most=most)
    if compile is not None:
        entry = load_entry_point(spec(id).entry_point)
        if mode == "native" and not _has_its_own_compile(entry):
            options["compile"] = compile
        elif _has_its_own_compile(entry) or is_dynamics(entry) or _is_a_markets_env(entry):
            env_kwargs["compile"] = compile
        elif _checks.flag("compile", compile):
            raise ValueError(f"compile=True needs a market that is written in torch, and {id} is not")
    chosen = _with_overrides(id, limit if max_episode_steps is None else max_episode_steps, env_kwargs)
    if mode == "native":
        if chosen.max_episode_steps is not None:
            options["max_episode_steps"] = chosen.max_episode_steps
        return _make_batch(chosen, "vector_entry_point", DynamicsVecEnv, num_envs, options)

    env_fns = [partial(_make_own_copy, chosen, env_kwargs, listed, num_envs)] * num_envs
    try:
        env = (SyncVecEnv if mode == "sync" else ProcVecEnv)(env_fns, **options)
    except VecEnvWorkerError as error:
        if isinstance(error.__cause__, ValueError | TypeError):  # a bad argument, as in the other modes
            raise error.__cause__ from None
        raise
    env.spec = chosen
    return env


def make_tensor(
    id: str,
    num_envs: int = 1,
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    compile: bool | None = None,
    info: bool = True,
    autoreset: bool = True,
    env_offset: int = 0,
    differentiable: bool = False,
    max_episode_steps: int | None = None,
    **env_kwargs: Any,
) -> Any:
    """`num_envs` envs stepped as one batch of tensors on `device`, with TensorDict results.

    `compile=False` runs plain torch in place of the CPU's kernel, and where there can be no kernel, as on a
    GPU, `compile=True` uses `torch.compile`. `info=False` skips computing the info. With
    `autoreset=False`, finished envs wait for `reset(mask=...)`. `env_offset` is the index of the first
    env, so that several processes can hold slices of one batch. `differentiable` keeps the graph from
    actions to rewards. An env that exists only in NumPy is lifted by `sekai.tensor.from_numpy`.
    """
    chosen = _with_overrides(id, max_episode_steps, env_kwargs)
    num_envs = _checks.count("num_envs", num_envs, at_most=_checks.MAX_ENVS)
    _checks.count("env_offset", env_offset, at_least=0, at_most=2**62)
    if "wrappers" in env_kwargs:
        raise ValueError("make_tensor takes no wrappers; put those of sekai.tensor around its result")
    options = {
        "device": device,
        "dtype": dtype,
        "compile": compile,
        "info": info,
        "autoreset": autoreset,
        "env_offset": env_offset,
    }
    if _checks.flag("differentiable", differentiable):  # a tensor_entry_point need not know of it
        options["differentiable"] = True
    is_native = chosen.tensor_entry_point is not None or is_dynamics(load_entry_point(chosen.entry_point))
    if is_native and not chosen.additional_wrappers:
        env = _make_batch(chosen, "tensor_entry_point", tensor.DynamicsTensorEnv, num_envs, options)
        return env if chosen.max_episode_steps is None else tensor.TimeLimit(env, chosen.max_episode_steps)
    lifted = tensor.from_numpy(partial(_make_single, chosen), num_envs, **options)
    lifted.spec = chosen
    return lifted


def _make_own_copy(chosen: EnvSpec, given: Mapping[str, Any], wrappers: Any, num_envs: int) -> Any:
    """One of several envs, which share what the caller gave but none of the registered defaults."""
    kwargs = {name: value if name in given else copy.deepcopy(value) for name, value in chosen.kwargs.items()}
    with sharing_arguments(num_envs):
        return _make_single(dataclasses.replace(chosen, kwargs=kwargs), wrappers)


def _make_single(chosen: EnvSpec, wrappers: Iterable[Callable[[Any], Any]] = ()) -> Any:
    entry = load_entry_point(chosen.entry_point)
    if is_dynamics(entry):
        kwargs = dict(chosen.kwargs)
        compile = None if _has_its_own_compile(entry) else kwargs.pop("compile", None)
        env: Any = DynamicsEnv(entry(**kwargs), compile=compile)
    else:
        env = entry(**chosen.kwargs)
    env.unwrapped.spec = chosen
    if chosen.max_episode_steps is not None:
        env = TimeLimit(env, chosen.max_episode_steps)
    for wrap in (*chosen.additional_wrappers, *wrappers):
        env = wrap(env)
    return env


def _is_a_markets_env(entry: object) -> bool:
    return isinstance(entry, type) and issubclass(entry, DynamicsEnv)


def _has_its_own_compile(entry: Any) -> bool:
    """Whether an entry point has a parameter of that name, which need not mean what sekai's does."""
    return "compile" in inspect.signature(entry).parameters and not _is_a_markets_env(entry)


def _vectorization_mode(chosen: EnvSpec, asked: str | None, wrappers: tuple[Any, ...]) -> str:
    if asked is None:
        return "sync" if obstacle_to_native(chosen, wrappers) else "native"
    _checks.choice("vectorization_mode", asked, ("native", "sync", "proc"))
    if asked == "native" and (obstacle := obstacle_to_native(chosen, wrappers)):
        raise ValueError(f"vectorization_mode cannot be 'native': {obstacle}; use 'sync' or 'proc'")
    return asked


def _make_batch(
    chosen: EnvSpec, entry_name: str, kind: Callable[..., Any], num_envs: int, options: dict[str, Any]
) -> Any:
    """Call the registration's batched entry point or, without one, run its dynamics in the class `kind`."""
    batched_entry = getattr(chosen, entry_name)
    entry = load_entry_point(batched_entry or chosen.entry_point)
    if is_dynamics(entry):
        env = kind(entry(**chosen.kwargs), num_envs, **options)
    else:
        env = entry(num_envs=num_envs, **options, **chosen.kwargs)
    env.spec = chosen
    return env


def _with_overrides(id: str, max_episode_steps: int | None, kwargs: dict[str, Any]) -> EnvSpec:
    """The registration as one call amends it. Defaults are copied, so that no env can change them."""
    registered = spec(id)
    return dataclasses.replace(
        registered,
        max_episode_steps=registered.max_episode_steps if max_episode_steps is None else max_episode_steps,
        kwargs=copy.deepcopy(registered.kwargs) | kwargs,
    )
