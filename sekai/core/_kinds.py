"""Single, vector and tensor envs each have their own wrappers. This names the right one."""

from typing import Any, NamedTuple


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
    if wrapper.__module__.startswith("sekai."):
        _wrappers.add((kind, wrapper.__name__.removeprefix("Vec")))


def require_kind(wrapper: object, env: Any, kind: str) -> None:
    """Raise a TypeError unless `env` is of the `kind` that `wrapper` takes."""
    given = getattr(type(env), "_kind", None)
    if given == kind and not isinstance(env, type):
        return
    name = type(wrapper).__name__
    message = f"{name} wraps {_KINDS[kind].description}, got {type(env).__name__}"
    if given in _KINDS and (given, name.removeprefix("Vec")) in _wrappers:
        message += f"; use {_KINDS[given].prefix}{name.removeprefix('Vec')}"
    elif given == "vec" and kind == "single":
        message += f"; use make_vec(..., wrappers=[{name}])"
    raise TypeError(message)
