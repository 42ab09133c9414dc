"""Comparing policies on the same paths."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from sekai._tensors.trees import tree_map
from sekai.baselines import for_env
from sekai.evaluation._conditions import Conditions, conditions_of
from sekai.evaluation._desk import Desk, has_a_desk
from sekai.evaluation._inside import frozen
from sekai.evaluation._intervals import checked_confidence, independent_episodes, overlapping_windows
from sekai.evaluation._paths import first_rows, options_of, windows_of
from sekai.evaluation._policies import acting, as_kernel, named_policies
from sekai.evaluation._result import Evaluation
from sekai.evaluation._rounds import ROUNDS
from sekai.evaluation._seating import acting_together, agents_of, seated, seats_of
from sekai.evaluation._tables import progress_bar
from sekai.registry import make_tensor
from sekai.utils import _checks as check
from sekai.utils._text import printable
from sekai.utils._warnings import warn

_LARGEST_BATCH = 16_384


def evaluate(
    env: Any,
    policies: Any = None,
    episodes: int = 1000,
    seed: int = 0,
    *,
    baseline: str | None = None,
    confidence: float = 0.95,
    progress: bool = True,
    risk_free: float | None = None,
    risk_aversion: float | None = None,
) -> Evaluation:
    """Play every policy once on each of the same `episodes` paths, and compare their returns.

    Args:
        env: an id, an env of any kind, or a `to_torchrl` bridge. A tensor env runs on its device and is
            afterwards as it was; a NumPy env needs a reset. Normalisers are frozen meanwhile, and returns
            are reported unscaled.
        policies: a dict by name, a list, or one policy; the market's baselines by default. A policy is a
            function of `(observation)` or `(env, observation)`, a torch module, or a TorchRL actor. Where an
            env has several traders, these are their policies, which play at once and take turns in the seats.
        baseline: the name of the policy that differences are taken from; the first by default.
        confidence: of the intervals.
        progress: show a bar, if stderr is a terminal.
        risk_free: the annual rate that Sharpe ratios are above. By default the market's `cash_rate`, or 0;
            where that is a series or differs between envs, each episode's mean of it.
        risk_aversion: of the entropic risk of final wealth. By default the market's `risk_aversion`, or 1.
    """
    episodes, seed = check.count("episodes", episodes, at_most=check.MAX_EPISODES), check.seed(seed)
    confidence = checked_confidence(confidence)
    risk_free = None if risk_free is None else check.real("risk_free", risk_free)
    if risk_aversion is not None:
        risk_aversion = check.real("risk_aversion", risk_aversion, at_least=0)
    if isinstance(env, str):
        env = make_tensor(env, min(episodes, _LARGEST_BATCH), info=False)
    # The bridge is known by its own attribute, as importing TorchRL is slow.
    env = getattr(env, "__dict__", {}).get("tensor_env", env)
    if getattr(type(env), "_kind", None) not in ROUNDS:
        raise TypeError(
            "evaluate takes an id or a single, vector or tensor env, or a TorchRL bridge with no transforms, "
            f"got {type(env).__name__}"
        )
    if n_agents := agents_of(env):
        named = seated(policies, env, n_agents)
        games = {"traders": named}
    else:
        games = named = named_policies(for_env(env) if policies is None else policies)
    baseline = next(iter(named)) if baseline is None else check.choice("baseline", baseline, named)

    conditions = conditions_of(env)
    if any(one.is_swept for one in conditions):  # each of its values must count as often as any other
        episodes += -episodes % getattr(env, "num_envs", 1)
    rounds = ROUNDS[env._kind](env, episodes, seed)
    if undeclared := next(filter(None, (one.undeclared for one in conditions)), None):
        warn(
            f"{undeclared} looks like a history, but the market declares no windows of it. Episodes are "
            "taken to be independent, so the intervals are too narrow if they share rows. Have its method "
            "episode_windows() return sekai.dynamics.EpisodeWindows(...), or None if it is simulated.",
        )
    starts = first_rows(conditions, episodes, rounds.width, seed)
    options = None if starts is None else [options_of(conditions, *path) for path in enumerate(starts)]
    scales = np.resize([one.reward_scale for one in conditions], episodes)

    firsts, limits = range(0, episodes, rounds.width), [one.step_limit or 0 for one in conditions]
    steps = max(limits) * len(firsts) * len(games) if all(limits) else None
    totals, desks = {}, {name: Desk() for name in games if has_a_desk(env)}
    with progress_bar(steps, progress, None) as bar:
        for name, policy in games.items():
            bar.set_description(printable(name))
            tallies, kernel = [], None if n_agents else as_kernel(policy, env)
            # Restored after each policy, so that none meets what the one before left in a part's memory.
            with rounds.restored_afterwards(), frozen(env):
                for first in firsts:
                    asked = None if options is None else options[first : first + rounds.width]
                    playing = acting_together(policy, env, first) if n_agents else acting(policy, env)
                    with playing as act, _seeded(seed + first, env):
                        tally = rounds.play(kernel or act, first, asked, bar.update, desks.get(name))
                    tallies.append(tally.totals)
            totals[name] = played = tree_map(lambda *parts: np.concatenate(parts)[:episodes], *tallies)
            played["risk_free"] = _risk_free_rates(risk_free, conditions, played)
    if n_agents:
        paths, together = np.arange(episodes), totals["traders"]
        totals = {
            name: {key: by_agent[paths, seats] for key, by_agent in together.items()}
            for name, seats in zip(named, seats_of(list(named), paths).T, strict=True)
        }
    totals = {name: own | {"return": own["return"] * scales} for name, own in totals.items()}

    starts = None if starts is None else starts[:episodes]
    windows = None if starts is None else windows_of(conditions, starts)
    sample = independent_episodes(episodes) if windows is None else overlapping_windows(*windows)
    if options and all(one and "recording" in one for one in options):
        starts = np.array([one["start"] for one in options[:episodes] if one])
    optimum = _shared([one.optimum for one in conditions])
    if risk_aversion is None:
        risk_aversion = _shared([one.risk_aversion for one in conditions])
    aversion = 1.0 if risk_aversion is None else risk_aversion
    return Evaluation(
        totals, baseline, sample, confidence, optimum, starts, aversion, _desks=desks, _windows=windows
    )


def _shared(values: list[float | None]) -> float | None:
    """The value that every sub-env has, if they agree."""
    return values[0] if len(set(values)) == 1 else None


def _risk_free_rates(
    given: float | None, conditions: list[Conditions], totals: dict[str, np.ndarray]
) -> np.ndarray:
    """Each path's annual rate, in the shape of its `totals`."""
    lengths = totals["length"]
    rates = [one.cash_rate if given is None else given for one in conditions]
    if None not in rates:
        by_path = np.resize(np.array(rates), len(lengths))
        return by_path if lengths.ndim == 1 else np.broadcast_to(by_path[:, None], lengths.shape)
    if "cash_rate" not in totals:
        raise ValueError(
            'cash_rate is not one number, and not every env reports it in info["cash_rate"], so say with '
            "risk_free= what Sharpe ratios are above"
        )
    return totals["cash_rate"] / lengths


@contextlib.contextmanager
def _seeded(seed: int, env: Any) -> Iterator[None]:
    """A policy that draws from torch's generator draws the same numbers every time, and disturbs nobody."""
    on_cuda = env._kind == "tensor" and env.device.type == "cuda"
    with torch.random.fork_rng(range(torch.cuda.device_count()) if on_cuda else []):
        torch.default_generator.manual_seed(seed % 2**63)
        if on_cuda:
            torch.cuda.manual_seed_all(seed % 2**63)
        yield
