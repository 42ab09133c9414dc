"""The way into PettingZoo, which is loaded on the first call."""

from typing import Any

from sekai.core import MultiAgentEnv
from sekai.utils import _checks
from sekai.utils._extras import require


def to_pettingzoo(env: MultiAgentEnv, *, dense: bool = False) -> Any:
    """A PettingZoo `ParallelEnv` for `env`, in which `info["acting"]` says whose turn it is.

    By default only the acting agents are observed, and only they may be given actions. With `dense`, which
    PettingZoo's own tools need, every live agent is observed at every step and idle agents' actions are
    ignored. If `env` has an action mask, `info["action_mask"]` suits `action_space(agent).sample`.
    """
    if not isinstance(env, MultiAgentEnv):
        raise TypeError(
            f"to_pettingzoo takes a sekai.MultiAgentEnv, got {type(env).__name__}; "
            "for a single or vector env use to_gymnasium"
        )
    dense = _checks.flag("dense", dense)
    require("pettingzoo", "pettingzoo")
    from sekai.compat._pettingzoo._env import PettingZooEnv

    return PettingZooEnv(env, dense=dense)
