"""Single, vector and tensor envs each have their own wrappers. This names the right one."""

import importlib
from typing import NamedTuple


class _Kind(NamedTuple):
    description: str
    package: str  # which exports its wrappers
    prefix: str  # of their names there

    def wrapper_like(self, wrapper: type) -> str | None:
        """The public name of the wrapper that does for this kind of env what `wrapper` does for another."""
        name = self.prefix + wrapper.__name__.removeprefix("Vec").removeprefix("Tensor")
        return f"{self.package}.{name}" if name in importlib.import_module(self.package).__all__ else None


_KINDS = {
    "single": _Kind("a single env (sekai.Env)", "sekai", ""),
    "vec": _Kind("a vector env (sekai.VecEnv)", "sekai", "Vec"),
    "tensor": _Kind("a tensor env (from make_tensor)", "sekai.tensor", ""),
}


def require_kind(wrapper: object, env: object, kind: str) -> None:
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
    if alike := _KINDS[given].wrapper_like(wrapper):
        return f"use {alike}"
    if given == "vec" and wrapper.__name__.endswith("TimeLimit"):
        return "use make_vec(..., max_episode_steps=n)"
    if given == "vec" and kind == "single":
        return f"use make_vec(..., wrappers=[{wrapper.__name__}])"
    if given == "tensor" and _KINDS[kind].wrapper_like(wrapper):
        return "wrap the single envs, and batch them with sekai.tensor.from_numpy"
    bases = filter(None, map(_KINDS[given].wrapper_like, wrapper.__mro__))
    return next((f"subclass {base}" for base in bases), None)
