"""Comparing policies on the same paths."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from sekai._tensors.portable import is_built_in
from sekai._tensors.random import derive, integers, seed_keys
from sekai.baselines import for_env
from sekai.dynamics._allocation import Allocation
from sekai.dynamics._windows import first_decisions
from sekai.evaluation._intervals import independent_episodes, overlapping_windows
from sekai.evaluation._policies import acting, named_policies
from sekai.evaluation._result import Evaluation
from sekai.evaluation._rounds import ROUNDS, Rounds, layers_of
from sekai.finance._prices._samplers import RandomStart, checked_offset
from sekai.registry import make_tensor
from sekai.utils import _checks as check

MAX_EPISODES = 10**7
_LARGEST_BATCH = 16_384
# Under these wrappers, an episode is still worth what the market says that it is.
_KEEP_THE_OPTIMUM = (
    "Observation",
    "NormalizeReward",
    "RecordEpisodeStatistics",
    "RecordPerformance",
    "ClipAction",
    "RescaleAction",
)


def evaluate(
    env: Any,
    policies: Any = None,
    episodes: int = 1000,
    seed: int = 0,
    *,
    baseline: str | None = None,
    confidence: float = 0.95,
    progress: bool = True,
) -> Evaluation:
    """Play every policy once on each of the same `episodes` paths, and compare their returns.

    Args:
        env: an id, or an env of any front. A tensor env runs on its device and is afterwards as it was; a
            NumPy env needs a reset. Normalisers are frozen meanwhile, and returns are reported unscaled.
        policies: a dict by name, a list, or one policy; the market's baselines by default. A policy is a
            function of `(observation)` or `(env, observation)`, a torch module, or a TorchRL actor.
        baseline: the name of the policy that differences are taken from; the first by default.
        confidence: of the intervals.
        progress: show a bar on stderr.
    """
    episodes, seed = check.count("episodes", episodes, at_most=MAX_EPISODES), check.seed(seed)
    confidence = check.real("confidence", confidence, at_least=0.01, at_most=0.9999)
    if isinstance(env, str):
        env = make_tensor(env, min(episodes, _LARGEST_BATCH), info=False)
    if getattr(type(env), "_kind", None) not in ROUNDS:
        raise TypeError(f"evaluate takes an id or a single, vector or tensor env, got {type(env).__name__}")
    named = named_policies(for_env(env) if policies is None else policies)
    baseline = next(iter(named)) if baseline is None else check.choice("baseline", baseline, named)

    rounds = ROUNDS[env._kind](env, episodes, seed)
    market = _market_of(rounds)
    starts = _starts(market, rounds)
    firsts = range(0, episodes, rounds.width)
    limit = _step_limit(rounds, market)
    totals = {}
    bar = tqdm(
        total=limit and limit * len(firsts) * len(named),
        unit="step",
        disable=not check.flag("progress", progress),
        leave=False,
    )
    with bar, rounds.borrowed():
        for name, policy in named.items():
            bar.set_description(name)
            tallies = []
            for first in firsts:
                rows = None if starts is None else starts[first : first + rounds.width].tolist()
                with acting(policy, env) as act, _seeded(seed + first, env):
                    tallies.append(rounds.play(act, first, rows, bar.update).totals)
            totals[name] = {
                key: torch.cat([one[key] for one in tallies])[:episodes].cpu().numpy() for key in tallies[0]
            }
            totals[name]["return"] *= rounds.reward_scales()

    evidence = (
        independent_episodes(episodes)
        if starts is None
        else overlapping_windows(starts[:episodes], limit or 1)
    )
    optimum = _optimum(rounds, market, limit)
    return Evaluation(
        totals, baseline, evidence, confidence, optimum, None if starts is None else starts[:episodes]
    )


def _market_of(rounds: Rounds) -> Any:
    """The dynamics behind the env, if it has any."""
    inner = rounds.env.unwrapped
    if rounds.market is None and inner._kind == "vec" and inner.has_attr("dynamics"):
        return inner.get_attr("dynamics")[0]
    return rounds.market


def _step_limit(rounds: Rounds, market: Any) -> int | None:
    limits = [
        getattr(market, "horizon", None),
        *(getattr(one, "max_episode_steps", None) for one in rounds.layers),
    ]
    if rounds.env._kind == "vec" and rounds.env.has_attr("max_episode_steps"):
        limits += rounds.env.get_attr("max_episode_steps")
    return min(filter(None, limits), default=None)


def _starts(market: Any, rounds: Rounds) -> np.ndarray | None:
    """On a history, each path's first decision row, for whole rounds, from one new sampler."""
    if not isinstance(market, Allocation) or market.data is None:
        return None
    rows = first_decisions(market.data, market.lookback, market.episode_length)
    if type(market.sampler) is RandomStart:
        # The windows that a seeded reset of a tensor env picks.
        streams = derive(seed_keys([rounds.seed]), torch.arange(rounds.episodes, device="cpu"))
        offsets = integers(derive(streams, 0), len(rows)).numpy()
    else:
        sampler, rng = market.sampler.spawn(), np.random.default_rng(rounds.seed)
        draws = (sampler.sample(rng, len(rows), market.episode_length) for _ in range(rounds.episodes))
        offsets = np.array([checked_offset(sampler, offset, len(rows)) for offset in draws])
    return rows.start + np.pad(offsets, (0, -rounds.episodes % rounds.width))


def _optimum(rounds: Rounds, market: Any, limit: int | None) -> float | None:
    wrappers = [type(layer) for layer in rounds.layers[:-1]]
    wrappers += [
        type(layer) for env in getattr(rounds.env.unwrapped, "envs", ())[:1] for layer in layers_of(env)[:-1]
    ]
    kept = all(is_built_in(one) and one.__name__.endswith(_KEEP_THE_OPTIMUM) for one in wrappers)
    if not (kept and hasattr(market, "optimal_value") and limit == market.horizon):
        return None
    try:
        return float(market.optimal_value())
    except ValueError:  # too large to solve
        return None


@contextlib.contextmanager
def _seeded(seed: int, env: Any) -> Iterator[None]:
    """A policy that draws from torch's generator draws the same numbers every time, and disturbs nobody."""
    device = (
        getattr(env.unwrapped, "device", torch.device("cpu"))
        if env._kind == "tensor"
        else torch.device("cpu")
    )
    with torch.random.fork_rng(range(torch.cuda.device_count()) if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed % 2**63)
        if device.type == "cuda":
            torch.cuda.manual_seed_all(seed % 2**63)
        yield
