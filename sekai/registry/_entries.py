"""Registering ids and listing them, without importing torch."""

import difflib
import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gymnasium

from sekai.core._spec import REGISTERED, EntryPoint, EnvSpec
from sekai.errors import EnvAlreadyRegistered, EnvNotFound

_IMPORT_PATH = re.compile(r"[\w.]+:[\w.]+")

_MARKETS = {
    "Trading": "hold one asset, long or short",
    "Portfolio": "split wealth among several assets and cash",
    "Market": "invest in assets that list and delist",
    "MarketMaking": "quote a bid and an ask around a moving price",
    "OptimalExecution": "sell a block of shares by a deadline",
    "LimitOrderBook": "quote in a simulated order book",
    "BookReplay": "quote among recorded orders",
    "ExecutionReplay": "buy or sell a block among recorded orders",
    "Hedging": "hedge a sold option with its underlying",
    "SignalTrading": "trade on fading signals, at a cost",
}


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
    description: str = "",
) -> EnvSpec:
    """Add an environment under `id`, which reads `[namespace/]Name[-vN]`.

    An entry point is a callable, or `"module:Name"` to import on first use. A `Dynamics` subclass gets
    every kind of env from `entry_point` alone. `kwargs` are default constructor arguments, and `make`
    calls each of `additional_wrappers` on the env, innermost first. `description` is a few words for
    `sekai list` to show.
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
        kwargs=checked_keywords("kwargs", kwargs),
        additional_wrappers=checked_wrappers("additional_wrappers", additional_wrappers),
        vector_entry_point=vector_entry_point,
        tensor_entry_point=tensor_entry_point,
        description=description,
    )
    if id in REGISTERED:
        raise EnvAlreadyRegistered(id)
    REGISTERED[id] = added
    return added


def deregister(id: str) -> None:
    """Remove the environment registered under exactly `id`."""
    if id not in REGISTERED:
        raise _not_found(id)
    del REGISTERED[id]


def spec(id: str) -> EnvSpec:
    """The registration of `id`. An id without a version means the latest version."""
    if not isinstance(id, str):
        raise ValueError(f"id must be a string such as 'Trading-v0', got {id!r:.80}")
    if id in REGISTERED:
        return REGISTERED[id]
    versions = [known for known in REGISTERED.values() if known.id == f"{id}-v{known.version}"]
    if not versions:
        raise _not_found(id)
    return max(versions, key=lambda known: known.version or 0)


def all_specs() -> list[EnvSpec]:
    """Every registration, oldest first."""
    return list(REGISTERED.values())


def pprint_registry() -> None:
    """Print each id beside its entry point."""
    width = max(map(len, REGISTERED), default=0)
    for id in sorted(REGISTERED):
        entry = REGISTERED[id].entry_point
        print(f"{id:{width}}  {getattr(entry, '__qualname__', entry)}")


def obstacle_to_native(chosen: EnvSpec, wrappers: tuple[Any, ...] = ()) -> str | None:
    """Why `make_vec` cannot step this env with array operations, or None if it can."""
    if wrappers or chosen.additional_wrappers:
        return "a native batch has no single envs to put wrappers on"
    if chosen.vector_entry_point is None and not is_dynamics(load_entry_point(chosen.entry_point)):
        return f"{chosen.id} has no vector_entry_point and its entry point is not a Dynamics"
    return None


def _check_entry_point(name: str, entry: object) -> None:
    if not (callable(entry) or (isinstance(entry, str) and _IMPORT_PATH.fullmatch(entry))):
        raise ValueError(f"{name} must be a callable or 'module:Name', got {entry!r}")


def checked_keywords(name: str, keywords: Any) -> dict[str, Any]:
    if not isinstance(keywords, Mapping | None):
        raise ValueError(f"{name} must be a dict of constructor arguments, got {keywords!r:.80}")
    return dict(keywords or {})


def checked_wrappers(name: str, wrappers: Any) -> tuple[Callable[[Any], Any], ...]:
    listed = tuple(wrappers or ()) if isinstance(wrappers, Iterable | None) else None
    if listed is None or not all(map(callable, listed)):
        raise ValueError(f"{name} must be a list of callables that take an env, got {wrappers!r:.80}")
    return listed


def load_entry_point(entry: EntryPoint) -> Callable[..., Any]:
    return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry


def is_dynamics(entry: object) -> bool:
    from sekai.dynamics import Dynamics  # here, since it imports torch

    return isinstance(entry, type) and issubclass(entry, Dynamics)


def _not_found(id: str) -> EnvNotFound:
    by_lowercase = {known.lower(): known for known in REGISTERED}
    close = difflib.get_close_matches(str(id).lower(), by_lowercase)
    return EnvNotFound(id, tuple(by_lowercase[match] for match in close))


for _name, _description in _MARKETS.items():
    register(
        f"{_name}-v0",
        f"sekai.envs.finance:{_name}Env",
        vector_entry_point=f"sekai.envs.finance:{_name}VecEnv",
        tensor_entry_point=f"sekai.envs.finance:{_name}TensorEnv",
        description=_description,
    )
    if f"sekai/{_name}-v0" not in gymnasium.registry:
        gymnasium.register(
            f"sekai/{_name}-v0",
            entry_point="sekai.compat._gymnasium:RegisteredEnv",
            vector_entry_point="sekai.compat._gymnasium:RegisteredVectorEnv",
            kwargs={"sekai_id": f"{_name}-v0"},
        )
