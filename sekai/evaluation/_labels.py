"""Actions that a policy gives by asset name, for an env under any wrappers and in any process."""

from typing import Any

from gymnasium import spaces as gym

from sekai.envs.finance._named_actions import LABELLED, Layout, TakesNamedActions, in_env_order
from sekai.evaluation._inside import in_sub_envs


def by_name(env: Any, action: Any) -> Any:
    """A labelled action of Portfolio-v0 or Market-v0 as an array in the env's order; any other as it is."""
    if not isinstance(action, LABELLED) or not isinstance(env.action_space, gym.Box):
        return action
    # Sub-envs may list their assets in different orders, so each has its own layout.
    layouts: list[Any] = in_sub_envs(env, _layout) or [_layout(env)]
    width = (layouts[0].slots.shape[1] + layouts[0].has_cash,) if layouts[0] else None
    if None in layouts or env.action_space.shape != width:  # a wrapper may have actions of its own
        return action
    entries = in_env_order(action, layouts, getattr(env, "num_envs", 1))
    return entries[0] if env._kind == "single" else entries


def _layout(env: Any) -> Layout | None:
    market = env.unwrapped
    return market._layout(getattr(env, "num_envs", 1)) if isinstance(market, TakesNamedActions) else None
