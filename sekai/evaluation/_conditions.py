"""What an env's episodes are played under, which may differ from one sub-env to the next."""

import math
import numbers
from typing import Any, NamedTuple

import pandas as pd

from sekai._parameters.values import PerEnv, varied_arguments
from sekai._parameters.variation import Variation
from sekai._tensors.built_in import is_built_in
from sekai.core import RewardWrapper
from sekai.dynamics import Dynamics
from sekai.dynamics._windows import checked_windows
from sekai.evaluation._inside import in_sub_envs, layers_of, rules_of
from sekai.finance import EpisodeSampler, MarketData
from sekai.finance._record_performance import cash_rate_of
from sekai.tensor import StepWrapper
from sekai.tensor._wrapper import TensorRewardWrapper
from sekai.vector import VecRewardWrapper
from sekai.wrappers._normalize_reward import HoldsReturnStatistics

_CHANGES_REWARDS = RewardWrapper | VecRewardWrapper | TensorRewardWrapper | StepWrapper


class Sampling(NamedTuple):
    """A market's `EpisodeWindows` without the history, which a worker need not send."""

    starts: Any  # a range of rows, or an array of them
    episode_length: int
    sampler: EpisodeSampler
    times: Any  # of each row, where the option "start" takes only times; else None
    first_rows: Any  # of each recording, where there is the option "recording"; else None


class Conditions(NamedTuple):
    """Of one env, or of all the envs of a native batch."""

    reward_scale: float  # what undoes the frozen reward normalisers
    step_limit: int | None
    optimum: float | None
    cash_rate: float | None  # annual; None if it is varied or a series, and so is in the infos
    risk_aversion: float | None  # the market's own, if it has one
    is_swept: bool  # whether a parameter is a `PerEnv`
    sampling: Sampling | None  # None without a declared history
    undeclared: str | None  # the attribute that looks like a history, where none is declared


def conditions_of(env: Any) -> list[Conditions]:
    """One entry for each sub-env, or just one for an env that has none."""
    inner = [one for some in in_sub_envs(env, conditions_of) for one in some]
    layers = layers_of(env)
    # A batch of single envs only repeats the limit of its first.
    limits = [getattr(layer, "max_episode_steps", None) for layer in (layers[:-1] if inner else layers)]
    normalisers = layers_of(env, HoldsReturnStatistics)
    scale = math.prod(math.sqrt(float(one.return_rms.var) + one.epsilon) for one in normalisers)
    keeps_optimum = not any(map(_may_change_rewards, layers))

    def under_the_wrappers(bare: Conditions) -> Conditions:
        limit = min(filter(None, [bare.step_limit, *limits]), default=None)
        optimum = bare.optimum if keeps_optimum and limit == bare.step_limit else None
        return bare._replace(reward_scale=scale * bare.reward_scale, step_limit=limit, optimum=optimum)

    return [under_the_wrappers(one) for one in inner or [_of_the_market(env, keeps_optimum)]]


def _of_the_market(env: Any, with_optimum: bool) -> Conditions:
    market = rules_of(env)
    horizon = market.horizon if isinstance(market, Dynamics) else None
    windows = checked_windows(market)
    return Conditions(
        reward_scale=1.0,
        step_limit=horizon,
        optimum=_optimum(market) if with_optimum else None,
        cash_rate=cash_rate_of(env),
        risk_aversion=_risk_aversion(market),
        is_swept=any(isinstance(one, PerEnv) for one in varied_arguments(market).values()),
        sampling=None
        if windows is None
        else Sampling(
            windows.starts, windows.episode_length, windows.sampler, windows._times, windows._first_rows
        ),
        undeclared=undeclared_history(market, horizon),
    )


def _risk_aversion(market: Dynamics) -> float | None:
    aversion = getattr(market, "risk_aversion", None)
    return float(aversion) if isinstance(aversion, numbers.Real) and 0 <= float(aversion) < math.inf else None


def _may_change_rewards(env: object) -> bool:
    """Whether an env or wrapper is made to, or has a user's own `step` or `reset`. A scale is undone."""
    own = [kind for kind in type(env).__mro__ if not is_built_in(kind)]
    is_overridden = any({"step", "reset"} & vars(one).keys() for one in (env, *own))
    return is_overridden or isinstance(env, _CHANGES_REWARDS)


def _optimum(market: Dynamics) -> float | None:
    if not isinstance(market, Dynamics) or Variation(market):  # each env then has an optimum of its own
        return None
    for kind in type(market).__mro__:
        if "optimal_value" in vars(kind):
            try:
                return float(market.optimal_value())  # type: ignore[attr-defined]
            except ValueError:  # there is none, or it is too large to solve
                return None
        if {"start", "step"} & vars(kind).keys():  # an inherited optimum is that of other rules
            return None
    return None


_NAMES = ("data", "prices", "history")
_FEWEST_ROWS = 50  # a shorter table under any other name more likely holds parameters


def undeclared_history(market: Dynamics, horizon: int | None) -> str | None:
    """The attribute that looks like a history, unless the market has an `episode_windows` of its own."""
    method = getattr(type(market), "episode_windows", Dynamics.episode_windows)
    if is_built_in(type(market)) or method is not Dynamics.episode_windows:
        return None
    # A table with a row for each env, or for each entry of an action or an observation, is no history.
    spaces = (getattr(market, name, None) for name in ("action_space", "observation_space"))
    sizes = {size for space in spaces for size in getattr(space, "shape", None) or ()}
    sizes |= {size - 1 for size in sizes} | {getattr(market, "num_envs", 0)}
    held = dict(vars(market))
    for name, tables in vars(market).items():
        held |= {f"{name}[{key!r}]": one for key, one in tables.items()} if isinstance(tables, dict) else {}
    for name, value in held.items():
        rows = _rows_of_numbers(value)
        # Nor is one with a row for each step of an episode, which is a schedule.
        is_long = rows > max(_FEWEST_ROWS, (horizon or 0) + 1) and rows not in sizes
        if _is_dated(value) or is_long or (rows > 1 and name.lstrip("_") in _NAMES):
            return f"{type(market).__name__}.{name}"
    return None


def _is_dated(value: Any) -> bool:
    is_pandas = isinstance(value, pd.DataFrame | pd.Series)
    return isinstance(value, MarketData) or (is_pandas and isinstance(value.index, pd.DatetimeIndex))


def _rows_of_numbers(value: Any) -> int:
    """The length of an array, a tensor, a pandas object or a list of numbers; 0 for anything else."""
    if isinstance(value, list | tuple):
        holds_numbers = value and (isinstance(value[0], numbers.Real) or _rows_of_numbers(value[0]))
        return len(value) if holds_numbers else 0
    return len(value) if hasattr(type(value), "ndim") and hasattr(value, "__len__") and value.ndim else 0
