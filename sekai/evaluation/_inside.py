"""Reaching the wrappers of an env and of its sub-envs, in this process or in a worker."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sekai._tensors.trees import tree_map
from sekai.core import Env
from sekai.dynamics import Dynamics
from sekai.vector._looped import LoopedVecEnv
from sekai.wrappers._normalize_observation import HoldsObservationStatistics
from sekai.wrappers._statistics import HoldsStatistics


def layers_of(env: Any, kind: type = object) -> list[Any]:
    """Those of `env` and all that it wraps that are of that `kind`, outermost first."""
    inner = vars(env).get("env") or vars(env).get("venv")
    inside = layers_of(inner, kind) if hasattr(type(inner), "_kind") else []
    return [env, *inside] if isinstance(env, kind) else inside


def observation_normalisers(env: Any) -> list[HoldsObservationStatistics]:
    """Those among the wrappers of `env`, outermost first."""
    return layers_of(env, HoldsObservationStatistics)


def in_sub_envs(env: Any, function: Callable[..., Any], arguments: Sequence[Any] | None = None) -> list[Any]:
    """`function(sub_env)`, or `function(sub_env, argument)`, wherever each single env of a batch lives.

    The list is empty for an env that is not made of single envs.
    """
    base = env.unwrapped
    each = [()] * getattr(base, "num_envs", 0) if arguments is None else [(one,) for one in arguments]
    if isinstance(base, LoopedVecEnv):
        base._require_open()
        return base._each("apply", [(function, *given) for given in each])
    lifted = getattr(base, "envs", ())
    if not (isinstance(lifted, Sequence) and all(isinstance(one, Env) for one in lifted)):
        return []
    return [function(one, *given) for one, given in zip(lifted, each, strict=False)]


def rules_of(env: Any) -> Any:
    """What holds the rules of an env without sub-envs: its `Dynamics`, or else the unwrapped env itself."""
    base = env.unwrapped
    market = getattr(base, "dynamics", None)
    if market is None and base._kind == "vec" and base.has_attr("dynamics"):  # a user's own kind of batch
        market = base.get_attr("dynamics")[0]
    return market if isinstance(market, Dynamics) else base


@contextlib.contextmanager
def frozen(env: Any) -> Iterator[None]:
    """Meanwhile no normaliser learns."""
    before = _learning(env)
    try:
        _set_learning(env, tree_map(lambda _: False, before))
        yield
    finally:
        _set_learning(env, before)


_Learning = tuple[tuple[bool, ...], tuple[Any, ...]]  # of each normaliser of an env, and of each sub-env


def _learning(env: Any) -> _Learning:
    own = tuple(one.update_running_mean for one in layers_of(env, HoldsStatistics))
    return own, tuple(in_sub_envs(env, _learning))


def _set_learning(env: Any, learning: _Learning) -> None:
    own, inner = learning
    for one, learns in zip(layers_of(env, HoldsStatistics), own, strict=True):
        one.update_running_mean = learns
    if inner and not getattr(env.unwrapped, "closed", False):  # an error in a worker closes the batch
        in_sub_envs(env, _set_learning, inner)
