"""Environments by id: register one once, then make it on any of the three fronts."""

import copy
import dataclasses
import difflib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import gymnasium
import torch

from sekai.core._spec import EntryPoint, EnvSpec
from sekai.dynamics import Dynamics
from sekai.errors import EnvAlreadyRegistered, EnvNotFound, VecEnvWorkerError
from sekai.single import DynamicsEnv
from sekai.utils import _checks
from sekai.utils._planned import making_sub_env
from sekai.vector import DynamicsVecEnv, ProcVecEnv, SyncVecEnv
from sekai.vector._looped import MAX_SUB_ENVS
from sekai.vector._worker import state_sources
from sekai.wrappers import TimeLimit

__all__ = [
    "all_specs",
    "deregister",
    "make",
    "make_tensor",
    "make_vec",
    "pprint_registry",
    "register",
    "spec",
]

_IMPORT_PATH = re.compile(r"[\w.]+:[\w.]+")

_specs: dict[str, EnvSpec] = {}


def register(
    id: str,
    entry_point: EntryPoint,
    *,
    reward_threshold: float | None = None,
    nondeterministic: bool = False,
    max_episode_steps: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
    additional_wrappers: Iterable[Callable[[Any], Any]] = (),
    vector_entry_point: EntryPoint | None = None,
    tensor_entry_point: EntryPoint | None = None,
) -> EnvSpec:
    """Add an environment under `id`, which reads `[namespace/]Name[-vN]`.

    An entry point is a callable, or `"module:Name"` to import on first use. A `Dynamics` subclass gets
    all three fronts from `entry_point` alone. `kwargs` are default constructor arguments, and `make`
    calls each of `additional_wrappers` on the env, innermost first.
    """
    _check_entry_point("entry_point", entry_point)
    if vector_entry_point is not None:
        _check_entry_point("vector_entry_point", vector_entry_point)
    if tensor_entry_point is not None:
        _check_entry_point("tensor_entry_point", tensor_entry_point)
    added = EnvSpec(
        id=id,
        entry_point=entry_point,
        reward_threshold=reward_threshold,
        nondeterministic=nondeterministic,
        max_episode_steps=max_episode_steps,
        kwargs=_checked_keywords("kwargs", kwargs),
        additional_wrappers=_checked_wrappers("additional_wrappers", additional_wrappers),
        vector_entry_point=vector_entry_point,
        tensor_entry_point=tensor_entry_point,
    )
    if id in _specs:
        raise EnvAlreadyRegistered(id)
    _specs[id] = added
    return added


def deregister(id: str) -> None:
    """Remove the environment registered under exactly `id`."""
    if id not in _specs:
        raise _not_found(id)
    del _specs[id]


def spec(id: str) -> EnvSpec:
    """The registration of `id`. An id without a version means the latest version."""
    if not isinstance(id, str):
        raise ValueError(f"id must be a string such as 'Trading-v0', got {id!r:.80}")
    if id in _specs:
        return _specs[id]
    versions = [known for known in _specs.values() if known.id == f"{id}-v{known.version}"]
    if not versions:
        raise _not_found(id)
    return max(versions, key=lambda known: known.version or 0)


def all_specs() -> list[EnvSpec]:
    """Every registration, oldest first."""
    return list(_specs.values())


def pprint_registry() -> None:
    """Print each id beside its entry point."""
    width = max(map(len, _specs), default=0)
    for id in sorted(_specs):
        entry = _specs[id].entry_point
        print(f"{id:{width}}  {getattr(entry, '__qualname__', entry)}")


def make(id: str, *, max_episode_steps: int | None = None, **kwargs: Any) -> Any:
    """One env with NumPy observations. It is wrapped in `TimeLimit` only when a limit is set."""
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
    `max_episode_steps` take precedence over the same keys in `vector_kwargs`. `compile=True` builds the
    step of a native batch as `make_tensor` does; an env with a parameter of that name is given it instead.
    """
    if compile is not None and "compile" in inspect.signature(_load(spec(id).entry_point)).parameters:
        env_kwargs, compile = env_kwargs | {"compile": compile}, None
    options = _checked_keywords("vector_kwargs", vector_kwargs)
    limit = options.pop("max_episode_steps", None)
    limit = limit if max_episode_steps is None else max_episode_steps
    chosen = _with_overrides(id, limit, env_kwargs)
    listed = _checked_wrappers("wrappers", wrappers)
    mode = _vectorization_mode(chosen, vectorization_mode, listed)
    num_envs = _checks.count(
        "num_envs", num_envs, at_most=_checks.MAX_ENVS if mode == "native" else MAX_SUB_ENVS
    )
    if autoreset is not None:
        options["autoreset"] = _checks.flag("autoreset", autoreset)
    if compile is not None and _checks.flag("compile", compile):
        if mode != "native":
            reason = obstacle_to_native(chosen, listed) or f"vectorization_mode is {mode!r}"
            raise ValueError(f"compile=True needs a native batch, but {reason}")
        options["compile"] = True
    if mode == "native":
        if chosen.max_episode_steps is not None:
            options["max_episode_steps"] = chosen.max_episode_steps
        return _make_batch(chosen, "vector_entry_point", DynamicsVecEnv, num_envs, options)

    env_fns = [partial(_make_own_copy, chosen, env_kwargs, listed, i, num_envs) for i in range(num_envs)]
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
    compile: bool = False,
    info: bool = True,
    autoreset: bool = True,
    env_offset: int = 0,
    differentiable: bool = False,
    max_episode_steps: int | None = None,
    **env_kwargs: Any,
) -> Any:
    """`num_envs` envs stepped as one batch of tensors on `device`, with TensorDict results.

    `compile` builds the step into machine code, and `info=False` skips computing the info. With
    `autoreset=False`, finished rows wait for `reset(mask=...)`. `env_offset` is the index of the first
    env, so that several processes can hold slices of one batch. `differentiable` keeps the graph from
    actions to rewards. An env that exists only in NumPy is lifted by `sekai.tensor.from_numpy`.
    """
    from sekai import tensor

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
    is_native = chosen.tensor_entry_point is not None or _is_dynamics(_load(chosen.entry_point))
    if is_native and not chosen.additional_wrappers:
        env = _make_batch(chosen, "tensor_entry_point", tensor.DynamicsTensorEnv, num_envs, options)
        return env if chosen.max_episode_steps is None else tensor.TimeLimit(env, chosen.max_episode_steps)
    lifted = tensor.from_numpy(partial(_make_single, chosen), num_envs, **options)
    lifted.spec = chosen
    return lifted


def _make_own_copy(chosen: EnvSpec, given: Mapping[str, Any], wrappers: Any, place: int, count: int) -> Any:
    """One of several envs, which share what the caller gave but none of the registered defaults."""
    kwargs = {name: value if name in given else copy.deepcopy(value) for name, value in chosen.kwargs.items()}
    with making_sub_env(place, count):
        return _make_single(dataclasses.replace(chosen, kwargs=kwargs), wrappers)


def _make_single(chosen: EnvSpec, wrappers: Iterable[Callable[[Any], Any]] = ()) -> Any:
    entry = _load(chosen.entry_point)
    env = DynamicsEnv(entry(**chosen.kwargs)) if _is_dynamics(entry) else entry(**chosen.kwargs)
    env.unwrapped.spec = chosen
    if chosen.max_episode_steps is not None:
        env = TimeLimit(env, chosen.max_episode_steps)
    for wrap in (*chosen.additional_wrappers, *wrappers):
        env = wrap(env)
    return env


def _vectorization_mode(chosen: EnvSpec, asked: str | None, wrappers: tuple[Any, ...]) -> str:
    if (
        asked is not None
        and _checks.choice("vectorization_mode", asked, ("native", "sync", "proc")) != "native"
    ):
        return asked
    obstacle = obstacle_to_native(chosen, wrappers)
    if obstacle is None:
        return "native"
    if asked is not None:
        raise ValueError(f"vectorization_mode cannot be 'native': {obstacle}; use 'sync' or 'proc'")
    return "sync"


def obstacle_to_native(chosen: EnvSpec, wrappers: tuple[Any, ...] = ()) -> str | None:
    """Why `make_vec` cannot step this env with array operations, or None if it can."""
    if wrappers or chosen.additional_wrappers:
        return "a native batch has no single envs to put wrappers on"
    if chosen.vector_entry_point is None and not _is_dynamics(_load(chosen.entry_point)):
        return f"{chosen.id} has no vector_entry_point and its entry point is not a Dynamics"
    return None


def _make_batch(
    chosen: EnvSpec, entry_name: str, front: Callable[..., Any], num_envs: int, options: dict[str, Any]
) -> Any:
    """Call the registration's batched entry point or, without one, put its dynamics behind `front`."""
    batched_entry = getattr(chosen, entry_name)
    entry = _load(batched_entry or chosen.entry_point)
    if _is_dynamics(entry):
        env = front(entry(**chosen.kwargs), num_envs, **options)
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


def _check_entry_point(name: str, entry: Any) -> None:
    if not (callable(entry) or (isinstance(entry, str) and _IMPORT_PATH.fullmatch(entry))):
        raise ValueError(f"{name} must be a callable or 'module:Name', got {entry!r}")


def _checked_keywords(name: str, keywords: Any) -> dict[str, Any]:
    if not isinstance(keywords, Mapping | None):
        raise ValueError(f"{name} must be a dict of constructor arguments, got {keywords!r:.80}")
    return dict(keywords or {})


def _checked_wrappers(name: str, wrappers: Any) -> tuple[Callable[[Any], Any], ...]:
    listed = tuple(wrappers or ()) if isinstance(wrappers, Iterable | None) else None
    if listed is None or not all(map(callable, listed)):
        raise ValueError(f"{name} must be a list of callables that take an env, got {wrappers!r:.80}")
    return listed


def _load(entry: EntryPoint) -> Callable[..., Any]:
    return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry


def _is_dynamics(entry: Any) -> bool:
    return isinstance(entry, type) and issubclass(entry, Dynamics)


def _not_found(id: str) -> EnvNotFound:
    by_lowercase = {known.lower(): known for known in _specs}
    close = difflib.get_close_matches(str(id).lower(), by_lowercase)
    return EnvNotFound(id, tuple(by_lowercase[match] for match in close))


def _register_with_gymnasium(id: str) -> None:
    """Offer `id` to `gymnasium.make` and `gymnasium.make_vec` as `sekai/<id>`."""
    if f"sekai/{id}" not in gymnasium.registry:
        gymnasium.register(
            f"sekai/{id}",
            entry_point="sekai.compat._gymnasium:RegisteredEnv",
            vector_entry_point="sekai.compat._gymnasium:RegisteredVectorEnv",
            kwargs={"sekai_id": id},
        )


def _adopt(registered: EnvSpec) -> None:
    _specs[registered.id] = registered


# A worker that starts afresh can make whatever is registered here.
state_sources.append(lambda: [partial(_adopt, registered) for registered in _specs.values()])

for _name in (
    "Trading",
    "Portfolio",
    "Market",
    "MarketMaking",
    "OptimalExecution",
    "LimitOrderBook",
    "BookReplay",
    "ExecutionReplay",
    "Hedging",
    "SignalTrading",
):
    register(
        f"{_name}-v0",
        f"sekai.envs.finance:{_name}Env",
        vector_entry_point=f"sekai.envs.finance:{_name}VecEnv",
        tensor_entry_point=f"sekai.envs.finance:{_name}TensorEnv",
    )
    _register_with_gymnasium(f"{_name}-v0")
