"""Trading on forecasts that fade, at a quadratic cost (Gârleanu and Pedersen, 2013)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sekai._parameters.fields import parameter, validate_fields
from sekai._parameters.settings import one_setting_at_a_time
from sekai._tensors.portable import constant, filled_column
from sekai._tensors.random import Draws, Noise
from sekai._tensors.scan import scan
from sekai._tensors.trees import slide
from sekai.dynamics._base import Dynamics, Outcome, fraction_left
from sekai.dynamics._on_prices import MAX_LOOKBACK, MAX_WINDOW
from sekai.dynamics._signal_trading.optimum import SignalProblem, solve
from sekai.dynamics._solutions import solution_of
from sekai.finance._prices.models._base import MAX_ASSETS
from sekai.spaces import Box
from sekai.utils import _checks as check
from sekai.utils._planned import check_planned_batch
from sekai.utils._warnings import warn

MAX_SIGNALS = 1000
# A limit this many deviations of the best position away takes under 0.1% off the optimum.
_ROOM_TO_TRADE = 3.5


class Forecasts(NamedTuple):
    """For A assets with K signals each."""

    elapsed: Tensor  # [N]
    scores: Tensor  # [N, A, K] the signals, each divided by its strength
    positions: Tensor  # [N, A]
    wealth: Tensor  # [N] what the positions have gained, less what trading has cost
    moves: Tensor | None  # [N, lookback, A], where the signals are hidden


class Trade(NamedTuple):
    """One step."""

    moves: Tensor  # [N, A]
    paid: Tensor  # [N]


def _one_a_signal(name: str, values: object, **limits: float) -> tuple[float, ...]:
    check.length(name, values, MAX_SIGNALS)
    return tuple(np.atleast_1d(check.moderate(name, values, **limits)).tolist())


@dataclass(frozen=True, eq=False, kw_only=True)
class SignalTrading(Dynamics):
    """Hold a position in each asset, whose next move is the sum of its signals and a unit shock."""

    n_assets: int = parameter(1, check.count, at_most=MAX_ASSETS)
    corr: float = parameter(0.0, check.real, at_least=-1, at_most=1)
    n_steps: int = parameter(250, check.count, at_most=check.MAX_STEPS)
    strengths: Sequence[float] = parameter((0.1, 0.05), _one_a_signal, at_least=0)
    half_lives: Sequence[float] = parameter((3.0, 30.0), _one_a_signal, above=0, at_least=1e-15)
    risk_aversion: float = parameter(0.1, check.real, at_least=0)
    cost: float = parameter(1.0, check.real, at_least=0)
    max_position: float = parameter(10.0, check.real, above=0)
    observe_signals: bool = parameter(True, check.flag)
    lookback: int = parameter(30, check.count, at_most=MAX_LOOKBACK)

    _strengths: ClassVar[Tensor]
    _persistence: ClassVar[Tensor]
    _renewal: ClassVar[Tensor]
    ends_early = False
    pure = True
    read_only = ("n_assets", "observe_signals", "lookback")
    varying = ("corr", "n_steps", "risk_aversion", "cost", "max_position")
    _same_for_all = {"max_position": "it is the bound of the action space"}

    def __post_init__(self) -> None:
        validate_fields(self)
        self._check_together()
        assets, signals = self.n_assets, self.n_assets * len(self.strengths)
        start_normals = signals + self._steps_before_the_start * (assets + signals)
        check_planned_batch("the random numbers of a start", start_normals)
        unbounded = np.full((signals if self.observe_signals else self.lookback * assets) + assets, np.inf)
        self.assign(
            **self._derive_constants(constant(self.strengths), constant(self.half_lives)),
            observation_space=Box(np.append(-unbounded, 0.0), np.append(unbounded, 1.0)),
            action_space=Box(-self.max_position, self.max_position, (assets,)),
            horizon=self.n_steps,
            step_draws=Draws(normals=assets + signals),
            start_draws=Draws(normals=start_normals),
        )

    def _check_together(self) -> None:
        assets, signals = self.n_assets, len(self.strengths)
        if len(self.half_lives) != signals:
            raise ValueError(
                f"strengths and half_lives need one entry a signal, got {signals} and {len(self.half_lives)}"
            )
        if assets > 1 and min(self._variances) <= 0:
            raise ValueError(
                f"corr must lie strictly between {-1 / (assets - 1):g} and 1 for {assets} assets, or some "
                f"positions would have no risk; got {self.corr:g}"
            )
        steps = self._steps_before_the_start
        check.elements("lookback x n_assets x (signals + 1)", steps, assets, signals + 1, at_most=MAX_WINDOW)
        gross = assets * self.max_position
        check.scale("the largest gain, n_assets * max_position * strengths,", gross * sum(self.strengths))
        check.scale(
            "the largest penalty, (risk_aversion + cost) * (n_assets * max_position)**2,",
            max(self.risk_aversion + self.cost, 1) * gross**2,
        )

    def _derive_constants(self, strengths: Tensor, half_lives: Tensor) -> dict[str, Tensor]:
        """From [..., K], the tensors [..., 1, K] that a step multiplies the scores and their shocks by."""
        decay = math.log(2) / half_lives[..., None, :]
        renewal = (-torch.expm1(-2 * decay)).sqrt()  # which keeps the variance of a score at 1
        return {"_strengths": strengths[..., None, :], "_persistence": (-decay).exp(), "_renewal": renewal}

    def start(self, noise: Noise, opening: None) -> Forecasts:
        signals = self.n_assets * self._strengths.shape[-1]
        scores, moves = noise.normals[:, :signals].unflatten(1, (self.n_assets, -1)), None
        if not self.observe_signals:
            by_step = noise.normals[:, signals:].unflatten(1, (self.lookback, -1))
            scores, moves = scan(self._move, scores, by_step)
        zero = noise.normals.new_zeros(noise.normals.shape[0])
        return Forecasts(zero.long(), scores, torch.zeros_like(scores[:, :, 0]), zero, moves)

    def step(self, state: Forecasts, action: Tensor, noise: Noise) -> tuple[Forecasts, Outcome]:
        positions, elapsed = self._within_limit(action), state.elapsed + 1
        scores, moves = self._move(state.scores, noise.normals)
        paid = self.cost / 2 * self._variance(positions - state.positions)
        gain = (positions * moves).sum(1) - paid
        reward = gain - self.risk_aversion / 2 * self._variance(positions)

        seen = None if state.moves is None else slide(state.moves, moves)
        after = Forecasts(elapsed, scores, positions, state.wealth + gain, seen)
        over = elapsed >= self.n_steps
        return after, Outcome(reward, over, torch.zeros_like(over), Trade(moves, paid))

    def observe(self, state: Forecasts) -> Tensor:
        seen = state.scores * self._strengths if state.moves is None else state.moves
        time_left = fraction_left(state.elapsed, self.n_steps, state.wealth.dtype)
        return torch.cat([seen.flatten(1), state.positions, time_left[:, None]], 1)

    def info(self, state: Forecasts, details: Trade | None) -> dict[str, Any]:
        if details is None:
            details = Trade(torch.zeros_like(state.positions), torch.zeros_like(state.wealth))
        return {
            "positions": state.positions,
            "moves": details.moves,
            "trading_cost": details.paid,
            "wealth": state.wealth,
            "timestamp": state.elapsed,
            "dt": torch.ones_like(state.wealth),
        }

    def check_batch(self, num_envs: int) -> None:
        check.elements("num_envs x the random numbers of a start", num_envs, self.start_draws.normals)
        super().check_batch(num_envs)

    def best_for_one_step(self, state: Forecasts, cost: float) -> Tensor:
        """[N, A] the positions that earn most in this step alone at that `cost`, clipped to the limit."""
        forecast = (state.scores * self._strengths).sum(2)
        paid, aversion = filled_column(forecast, cost), filled_column(forecast, self.risk_aversion)
        best = (self._covariance_power(forecast, -1) + paid * state.positions) / (aversion + paid)
        # With neither risk nor cost, each asset is held at the limit, on the side of its own forecast.
        all_in = forecast.sign() * filled_column(forecast, self.max_position)
        return self._within_limit(torch.where(aversion + paid > 0, best, all_in))

    @one_setting_at_a_time
    def optimal_action(self, state: Forecasts) -> Tensor:
        """[N, A] the best positions if there were no limit, clipped to it."""
        problem = self.problem()
        if problem.risk_aversion == problem.cost == 0:
            return self.best_for_one_step(state, cost=0.0)
        solution = solution_of(self, solve, problem, state.wealth.device)
        step = state.elapsed.clamp(max=self.n_steps - 1)
        # In float64 until they are clipped, as the positions have no bound where risk and cost are tiny.
        kept, weights = solution.kept[step, None], solution.weights[step, None]
        aim = self._covariance_power((state.scores * self._strengths * weights).sum(2), -1)
        return self._within_limit(kept * state.positions + aim).to(state.positions.dtype)

    def optimal_value(self) -> float:
        """The highest expected return of an episode, for a policy that sees the signals and has no limit."""
        problem = self.problem()
        if problem.risk_aversion == problem.cost == 0:  # then only the limit holds a position back
            mean_forecast = math.sqrt(2 / math.pi) * math.hypot(*self.strengths)
            return self.n_steps * self.n_assets * self.max_position * mean_forecast
        solution, (together, apart) = solution_of(self, solve, problem), self._variances
        variances = np.array([together] + [apart] * (self.n_assets - 1))  # the eigenvalues of Σ
        deviation = math.sqrt(solution.position_variance.item() * np.mean(variances**-2))
        if self.max_position < _ROOM_TO_TRADE * deviation:
            warn(
                f"the optimum is only an upper bound here: its positions have a deviation of up to "
                f"{deviation:.3g}, and can reach max_position = {self.max_position:g}"
            )
        return solution.value.item() * float(np.sum(1 / variances))

    def problem(self) -> SignalProblem:
        """What the recursion needs. Refused if it is too large."""
        signals = tuple(self.strengths), tuple(self.half_lives)
        problem = SignalProblem(self.n_steps, *signals, self.risk_aversion, self.cost)
        problem.check_size()
        return problem

    def _without_effect(self) -> dict[str, str]:
        reasons = {"corr": "there is only one asset"} if self.n_assets == 1 else {}
        return reasons | ({"lookback": "it needs observe_signals=False"} if self.observe_signals else {})

    @property
    def _steps_before_the_start(self) -> int:
        return 0 if self.observe_signals else self.lookback

    @property
    def _variances(self) -> tuple[Any, Any]:
        """The eigenvalues of Σ: for equal positions in all assets, and for positions that sum to zero."""
        return 1 + (self.n_assets - 1) * self.corr, 1 - self.corr

    def _covariance_power(self, vectors: Tensor, power: float) -> Tensor:
        """[N, A] Σ to the `power`, times `vectors` [N, A]. It needs no matrix, as all assets are alike."""
        if self.n_assets == 1:
            return vectors
        together, apart = (filled_column(vectors, variance**power) for variance in self._variances)
        mean = vectors.sum(1, keepdim=True) / self.n_assets
        return together * mean + apart * (vectors - mean)

    def _variance(self, positions: Tensor) -> Tensor:
        """[N] x'Σx."""
        return (positions * self._covariance_power(positions, 1)).sum(1)

    def _move(self, scores: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
        """The next scores, and the moves [N, A] that `scores` forecast."""
        shocks, news = normals[:, : self.n_assets], normals[:, self.n_assets :].unflatten(1, scores.shape[1:])
        moves = (scores * self._strengths).sum(2) + self._covariance_power(shocks, 0.5)
        return self._persistence * scores + self._renewal * news, moves

    def _within_limit(self, positions: Tensor) -> Tensor:
        limit = filled_column(positions, self.max_position)
        return torch.minimum(torch.maximum(positions, -limit), limit)
