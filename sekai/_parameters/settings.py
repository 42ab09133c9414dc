"""A plain market for each combination of values in a batch, for what is solved one market at a time."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from sekai._parameters.values import PerEnv, Varied, as_given, lowest, varied_arguments, with_values
from sekai._parameters.variation import Variation
from sekai._tensors.trees import Tree, tree_map

MAX_SETTINGS = 256
Method = TypeVar("Method", bound=Callable[..., Any])


class PlainMarkets(NamedTuple):
    """The distinct combinations of values in N envs."""

    markets: list[Any]  # each with plain parameters
    of_env: np.ndarray  # (N,) the place of each env's market

    def for_each_env(self, question: Callable[[Any], Any]) -> Any:
        """`question(market)`, a number or a tree of tensors, as tensors [N, ...]."""

        def stacked(*answers: Any) -> Tensor:
            tensors = [one if isinstance(one, Tensor) else torch.from_numpy(np.array(one)) for one in answers]
            return torch.stack(tensors)[self.of_env.tolist()]

        return tree_map(stacked, *map(question, self.markets))


def plain_market(market: Any, values: Mapping[Varied, Any]) -> Any:
    """`market` with one env's `values`. A varied parameter that has no effect needs none."""
    unused = {varied: lowest(varied) for varied in varied_arguments(market).values()}
    return with_values(market, unused | dict(values))


def settings_of(market: Any, values: Mapping[Varied, np.ndarray]) -> PlainMarkets:
    """From each varied parameter's `values` (N, ...)."""
    table = np.column_stack([*values.values()])
    _, firsts, of_env = np.unique(table, axis=0, return_index=True, return_inverse=True)
    if len(firsts) > MAX_SETTINGS:
        raise ValueError(
            f"this is solved for one combination of parameters at a time, and the envs have {len(firsts):,}, "
            f"beyond the limit of {MAX_SETTINGS}"
        )
    plain = [{varied: as_given(np.asarray(each[env])) for varied, each in values.items()} for env in firsts]
    return PlainMarkets([plain_market(market, one) for one in plain], of_env.ravel())


def swept_values(varied: Mapping[str, Varied]) -> dict[Varied, np.ndarray] | None:
    """The values (N, ...) if all parameters are `PerEnv`, and so are known without an episode."""
    tables: dict[Varied, np.ndarray] = {one: one.values for one in varied.values() if isinstance(one, PerEnv)}
    return tables if len(tables) == len(varied) else None


@functools.lru_cache(maxsize=8)
def solvable_markets(market: Any) -> list[Any]:
    """The plain markets of all envs, for a policy that is solved for each. It cannot follow new draws."""
    varied = Variation(market).varied
    if not varied:
        return [market]
    if (swept := swept_values(varied)) is None:
        raise ValueError("the optimum would have to be solved anew for every episode's draws; use PerEnv")
    return settings_of(market, swept).markets


def one_setting_at_a_time(method: Method) -> Method:
    """Decorates a market's method, from a state [N] to a tensor [N, ...], that needs plain parameters.

    Where parameters differ between envs, it is called once for each combination, on the envs that have it.
    """

    @functools.wraps(method)
    def for_all_envs(market: Any, state: Tree) -> Tensor:
        if market._find_settings is None:
            return method(market, state)
        settings, results, envs = market._find_settings(), [], []
        for place, plain in enumerate(settings.markets):
            envs.append(np.flatnonzero(settings.of_env == place))
            results.append(method(plain, _of_envs(state, envs[-1])))
        return _of_envs(torch.cat(results), np.argsort(np.concatenate(envs)))

    return cast(Method, for_all_envs)


def _of_envs(tree: Tree, envs: np.ndarray) -> Tree:
    return tree_map(lambda leaf: leaf[torch.from_numpy(envs)], tree)
