"""LimitOrderBook-v0 in batches, on the tensor book."""

import inspect
from typing import Any

import numpy as np

from sekai.dynamics import Dynamics
from sekai.dynamics._order_book.competing_traders import CompetingTraders
from sekai.dynamics._order_book.market import LimitOrderBook
from sekai.envs.finance._fronts import MarketFront, TensorFront, VecFront
from sekai.envs.finance._order_book import for_one_trader


class _Helpers(MarketFront):
    _market = LimitOrderBook


class LimitOrderBookVecEnv(_Helpers, VecFront):
    """LimitOrderBook-v0, a NumPy batch."""

    def action_mask(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """An int8 mask (num_envs, choices) for each part of the action."""
        return self._action_mask()

    def _new_market(self, *history: Any, **parameters: Any) -> Dynamics:
        return for_one_trader(*history, **parameters)


class LimitOrderBookTensorEnv(_Helpers, TensorFront):
    """LimitOrderBook-v0, a batch of tensors.

    With `n_agents`, that many traders share each book. `decision_intervals`, `jitter` and `tie_break` are
    then as in `LimitOrderBookMarket`.
    """

    def _new_market(self, *history: Any, **parameters: Any) -> Dynamics:
        if parameters.get("n_agents") is None:
            return for_one_trader(*history, **parameters)
        if "decision_interval" in parameters and parameters.get("decision_intervals") is not None:
            raise ValueError("give decision_interval or decision_intervals, not both")
        return CompetingTraders(*history, **parameters)


def _with_several_traders(signature: inspect.Signature) -> inspect.Signature:
    """`signature` and the keywords that only `CompetingTraders` has."""
    keywords = dict(inspect.signature(CompetingTraders).parameters) | dict(signature.parameters)
    keywords["n_agents"] = keywords["n_agents"].replace(default=None, annotation=int | None)
    return signature.replace(
        parameters=[keywords[name] for name in dict.fromkeys([*signature.parameters, *keywords])]
    )


LimitOrderBookTensorEnv.__signature__ = _with_several_traders(inspect.signature(LimitOrderBookTensorEnv))  # type: ignore[attr-defined]
