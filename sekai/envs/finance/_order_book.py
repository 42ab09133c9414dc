"""LimitOrderBook-v0: one env on the exact book, and batches on the tensor book."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from sekai._engine.front import Front
from sekai._parameters.settings import plain_market
from sekai._parameters.variation import Variation
from sekai._tensors.portable import constant
from sekai.core import Env, ResetResult, StepResult
from sekai.dynamics import Dynamics, Opener
from sekai.dynamics._order_book.competing_traders import CompetingTraders
from sekai.dynamics._order_book.market import LimitOrderBook
from sekai.dynamics._order_book.session import Session
from sekai.envs.finance._fronts import MarketFront, TensorFront, VecFront
from sekai.errors import ResetRequired
from sekai.finance import OrderBook
from sekai.spaces._actions import checked_action
from sekai.utils._planned import planned_place


class SessionFront(Front):
    """What the envs on the exact book share: parameters, the book, and the session under way."""

    def __init__(self, market: LimitOrderBook) -> None:
        self._place, self._among = planned_place()
        self._market, self._variation, self._book = market, self._variation_of(market), OrderBook()
        self._session: Session | None = None
        self._elapsed = 0

    @property
    def dynamics(self) -> LimitOrderBook:
        return self._market

    @property
    def book(self) -> OrderBook:
        """The live book, to read and not to change. Its clock includes the warm-up."""
        return self._book

    @property
    def elapsed_steps(self) -> int:
        """The steps taken in this episode."""
        return self._elapsed

    def _settings(self) -> None:
        return None

    def _adopt(self, dynamics: Any, changed: str) -> None:
        variation = self._variation_of(dynamics)
        if self._session is not None:
            kept = variation.unchanged(self._variation, self._session.parameters)
            values = self._drawn(variation, self.rng) | kept
            self._session.market, self._session.parameters = _plain(dynamics, variation, values), values
        self._market, self._variation = dynamics, variation

    def _open(self, rng: np.random.Generator, n_traders: int) -> Session:
        self._session, self._elapsed = None, 0  # if the flow raises, the book is already cleared
        values = self._drawn(self._variation, rng)
        self._session = Session(_plain(self._market, self._variation, values), self._book, rng, n_traders)
        self._session.parameters = values
        return self._session

    def _variation_of(self, market: LimitOrderBook) -> Variation:
        variation = Variation(market)
        variation.require_envs(self._among)
        return variation

    def _drawn(self, variation: Variation, rng: np.random.Generator) -> dict[str, Any]:
        values = variation.from_generator(rng, constant([self._place]))
        return {name: value.item() for name, value in values.items()}

    def _opened(self) -> Session:
        if self._session is None:
            raise ResetRequired("call reset() before using the env")
        return self._session


def _plain(market: LimitOrderBook, variation: Variation, values: dict[str, float]) -> LimitOrderBook:
    """The exact book runs in Python, so each episode gets a market of its own with plain numbers."""
    return plain_market(market, {variation.varied[name]: value for name, value in values.items()})


def for_one_trader(**parameters: Any) -> LimitOrderBook:
    """The market, or an error that says where the parameters of several traders belong."""
    for name in ("n_agents", "decision_intervals", "jitter", "tie_break"):
        default: Any = None if name == "n_agents" else getattr(CompetingTraders, name)
        if not np.array_equal(parameters.pop(name, default), default):
            raise TypeError(
                f"{name} is for several traders: use sekai.make_tensor with n_agents, or LimitOrderBookMarket"
            )
    return LimitOrderBook(**parameters)


def refuse_options(options: Any) -> None:
    """An order book has no reset options."""
    if not (options is None or isinstance(options, Mapping)):
        raise ValueError(f"options must be a dict, got {options!r:.80}")
    Opener().read_options(options or {})


class LimitOrderBookEnv(SessionFront, Env):
    """LimitOrderBook-v0, one env: a trader in an `OrderBook` with background flow.

    An action is a bid level, an ask level (0 for no quote, 1 to join the best price, k for k - 1 ticks behind
    it) and a market order (0 sells, 1 is none, 2 buys). The reward is the change in wealth, in ticks, less
    the inventory penalty.
    """

    __signature__ = inspect.signature(LimitOrderBook)

    def __init__(self, **parameters: Any) -> None:
        super().__init__(for_one_trader(**parameters))
        self._take_spaces(self._market)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        refuse_options(options)
        self._set_rng(seed)
        session = self._open(self.rng, 1)
        return ResetResult(session.observe(0), session.info(0))

    def step(self, action: Any) -> StepResult:
        market, session = self._market, self._session
        if session is None or self._elapsed == market.n_steps:
            raise ResetRequired
        actions = {0: self._checked(action)}
        elapsed, dt = self._elapsed + 1, market.decision_interval
        until, last = elapsed * dt, elapsed == market.n_steps
        if last:
            until, dt = market.session_length, min(dt, market.session_length - session.time)
        (reward,) = session.step(actions, self.rng, until, dt)
        self._elapsed = elapsed
        return StepResult(session.observe(0), reward, last, False, session.info(0))

    def _checked(self, action: Any) -> list[int]:
        # The usual form of a valid action is recognised first, as the full check takes a twentieth of a step.
        if type(action) is np.ndarray and action.dtype == np.int64 and action.shape == (3,):
            bid, ask, market_order = parts = action.tolist()
            if min(parts) >= 0 and max(bid, ask) <= self._market.max_quote_offset and market_order <= 2:
                return parts
        return checked_action(self.action_space, action).tolist()

    def action_mask(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """An int8 mask for each part of the action: 0 where one more order could pass the inventory limit."""
        return self._opened().mask(0)


class _BookHelpers(MarketFront):
    _market = LimitOrderBook


class LimitOrderBookVecEnv(_BookHelpers, VecFront):
    """LimitOrderBook-v0, a NumPy batch."""

    def action_mask(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """An int8 mask (num_envs, choices) for each part of the action."""
        return self._action_mask()

    def _new_market(self, *history: Any, **parameters: Any) -> Dynamics:
        return for_one_trader(*history, **parameters)


class LimitOrderBookTensorEnv(_BookHelpers, TensorFront):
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
