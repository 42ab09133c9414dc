"""What the bridges to Gymnasium and Stable-Baselines3 are built on."""

from typing import Any

import numpy as np

from sekai.compat._common._parameters import PassesParameters
from sekai.compat._common._rendering import Recorder
from sekai.compat._common._spaces import Observations
from sekai.utils.masking import flat_masks
from sekai.vector import DynamicsVecEnv


class Bridge(PassesParameters):
    """Holds a single or vector env as `sekai_env`, with what converts its observations and draws it."""

    render_mode: str | None

    def _hold(self, env: Any, flatten_keys: bool, render_mode: str | None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode must be None or 'rgb_array', got {render_mode!r:.80}")
        if env._kind == "vec" and not env.unwrapped.autoreset:
            raise ValueError("the vector env must restart its sub-envs, but it was made with autoreset=False")
        self.render_mode, self.sekai_env = render_mode, env
        self._observations = Observations(env.observation_space, flatten_keys)
        self._recorder = Recorder(env) if render_mode else None
        # A market's step gives new arrays of the spaces' dtypes. A user's env may keep a buffer.
        self._takes_arrays_as_they_are = type(env).step is DynamicsVecEnv.step and not render_mode
        # Maskable algorithms take the mere presence of this name to mean that there is a mask.
        if env.has_attr("action_mask"):
            self.action_masks = self._action_masks

    def _action_masks(self) -> np.ndarray:
        """Which actions are allowed now: bool `(k,)`, or `(num_envs, k)` for a vector env."""
        masks = flat_masks(self.sekai_env)
        return masks if self.sekai_env._kind == "vec" else masks[0]
