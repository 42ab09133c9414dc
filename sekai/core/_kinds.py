"""Single, vector and tensor envs each have their own wrappers. This names the right one."""

from typing import Any, NamedTuple

from sekai._tensors.built_in import is_built_in


class _Kind(NamedTuple):
    description: str
    prefix: str  # of its wrappers' names


_KINDS = {
    "single": _Kind("a single env (sekai.Env)", "sekai."),
    "vec": _Kind("a vector env (sekai.VecEnv)", "sekai.Vec"),
    "tensor": _Kind("a tensor env (from make_tensor)", "sekai.tensor."),
}
_wrappers: set[tuple[str, str]] = set()


def enrol(wrapper: type, kind: str) -> None:
    """Note that sekai has this wrapper for envs of `kind`."""
    if is_built_in(wrapper):
        _wrappers.add((kind, wrapper.__name__.removeprefix("Vec")))


def require_kind(wrapper: object, env: Any, kind: str) -> None:
    """Raise a TypeError unless `env` is of the `kind` that `wrapper` takes."""
    given = getattr(type(env), "_kind", None)
    if given == kind and not isinstance(env, type):
        return
    got = f"the class {env.__name__}" if isinstance(env, type) else type(env).__name__
    message = f"{type(wrapper).__name__} wraps {_KINDS[kind].description}, got {got}"
    advice = _advice(type(wrapper), kind, given) if given in _KINDS and given != kind else None
    raise TypeError(f"{message}; {advice}" if advice else message)


def _advice(wrapper: type, kind: str, given: str) -> str | None:
    """How to get the effect of `wrapper` on an env of the kind `given`."""
    prefix, name = _KINDS[given].prefix, wrapper.__name__.removeprefix("Vec")
    if (given, name) in _wrappers:
        return f"use {prefix}{name}"
    if given == "vec" and name == "TimeLimit":
        return "use make_vec(..., max_episode_steps=n)"
    if given == "vec" and kind == "single":
        return f"use make_vec(..., wrappers=[{wrapper.__name__}])"
    if is_built_in(wrapper):
        return (
            "wrap the single envs, and batch them with sekai.tensor.from_numpy" if given == "tensor" else None
        )
    bases = (base.__name__.removeprefix("Vec") for base in wrapper.__mro__)
    return next((f"subclass {prefix}{base}" for base in bases if (given, base) in _wrappers), None)
