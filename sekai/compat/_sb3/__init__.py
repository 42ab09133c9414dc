"""The way into Stable-Baselines3, which is loaded on the first call."""

from typing import Any

from sekai.utils._extras import require
from sekai.vector import VecEnv


def to_sb3(vec: VecEnv, *, render_mode: str | None = None) -> Any:
    """A Stable-Baselines3 `VecEnv` that steps `vec` as one batch.

    The keys of nested observations are joined with "_", and discrete spaces start at 0. If `vec` has an
    action mask, MaskablePPO finds it. `render_mode="rgb_array"` turns on `render` and `get_images`.
    """
    if not isinstance(vec, VecEnv):
        raise TypeError(
            f"to_sb3 takes a vector env from sekai.make_vec, got {type(vec).__name__}; "
            "for a single env use to_gymnasium(env, flatten_keys=True)"
        )
    require("stable_baselines3", "sb3")
    from sekai.compat._sb3._env import SB3VecEnv

    return SB3VecEnv(vec, render_mode)
