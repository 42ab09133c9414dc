"""The way into Gymnasium: `to_gymnasium`, and the entry points of the ids under `sekai/`."""

from typing import Any

from gymnasium.vector import AutoresetMode

from sekai import registry
from sekai.compat._gymnasium._env import GymnasiumEnv
from sekai.compat._gymnasium._vector import GymnasiumVectorEnv, checked_mode
from sekai.core import Env
from sekai.vector import VecEnv


def to_gymnasium(
    env: Env | VecEnv,
    *,
    flatten_keys: bool = False,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    render_mode: str | None = None,
) -> Any:
    """A `gymnasium.Env` for an `Env`, or a `gymnasium.vector.VectorEnv` for a `VecEnv`.

    `flatten_keys` joins the keys of nested observations with "_". `autoreset_mode`, for a vector env, is
    NEXT_STEP or SAME_STEP. If `env` has an action mask, `action_masks()` returns it as flat bools.
    With `render_mode="rgb_array"`, `render()` draws the episode so far.
    """
    mode = checked_mode(autoreset_mode)
    if isinstance(env, Env):
        return GymnasiumEnv(env, flatten_keys=flatten_keys, render_mode=render_mode)
    if isinstance(env, VecEnv):
        return GymnasiumVectorEnv(
            env, flatten_keys=flatten_keys, autoreset_mode=mode, render_mode=render_mode
        )
    raise TypeError(f"to_gymnasium takes an env from sekai.make or sekai.make_vec, got {type(env).__name__}")


class RegisteredEnv(GymnasiumEnv):
    """What `gymnasium.make` builds. Other keywords go to `sekai.make`."""

    def __init__(
        self, sekai_id: str, *, flatten_keys: bool = False, render_mode: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(
            registry.make(sekai_id, **kwargs), flatten_keys=flatten_keys, render_mode=render_mode
        )


class RegisteredVectorEnv(GymnasiumVectorEnv):
    """What `gymnasium.make_vec` builds. Other keywords go to `sekai.make_vec`."""

    def __init__(
        self,
        sekai_id: str,
        num_envs: int,
        *,
        flatten_keys: bool = False,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        env = registry.make_vec(sekai_id, num_envs, **kwargs)
        super().__init__(
            env, flatten_keys=flatten_keys, autoreset_mode=autoreset_mode, render_mode=render_mode
        )
