"""Long-only weights from a window of returns, for a batch of NumPy arrays.

Each weighting takes log returns [N, W, S], oldest first, which are NaN where they are missing or stale, and
in slots that cannot be traded. It returns scores [N, S] in proportion to the weights: all zero if no asset
qualifies.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

from sekai.baselines._returns import LEAST_COVERAGE

_LEAST_VOLATILITY = 1e-9  # a row; anything less is rounding
# Added to the diagonal of the correlations. It makes the answer unique where they are singular, and moves
# any other by about this much.
_RIDGE = 1e-8
_MOST_NEWTON_STEPS = 200
_MOST_GUESSES = 10


class _Sample(NamedTuple):
    """The simple returns of a window."""

    qualifies: np.ndarray  # [N, S] bool
    inverse_volatility: np.ndarray  # [N, S], 0 for an asset that does not qualify
    deviations: np.ndarray  # [N, S, W] from each asset's mean

    def correlations(self) -> np.ndarray:
        """[N, S, S], positive definite. An asset that does not qualify is uncorrelated with the others."""
        matrices = self.deviations @ self.deviations.transpose(0, 2, 1)
        diagonal = np.arange(matrices.shape[1])
        lengths = np.where(self.qualifies, np.sqrt(matrices[:, diagonal, diagonal]), np.inf)
        matrices /= lengths[:, :, None] * lengths[:, None, :]
        matrices[:, diagonal, diagonal] = 1 + _RIDGE
        return matrices


def _has_enough(counts: np.ndarray, at_least: int) -> np.ndarray:
    """[N, S] bool, from each asset's number of returns."""
    return (counts >= at_least) & (counts >= LEAST_COVERAGE * counts.max(1, keepdims=True))


def _sample(log_returns: np.ndarray) -> _Sample:
    """A missing return counts as the asset's mean, so its volatility is that of the returns that it has."""
    returns = np.expm1(log_returns.transpose(0, 2, 1), order="C")  # sums along the last axis are quickest
    missing = np.isnan(returns)
    counts = returns.shape[2] - missing.sum(2)
    returns[missing] = 0
    deviations = returns - (returns.sum(2) / np.maximum(counts, 1))[..., None]
    deviations[missing] = 0
    volatility = np.sqrt(np.einsum("nsw,nsw->ns", deviations, deviations) / np.maximum(counts - 1, 1))

    # A price that moves at a constant rate was made up, and it would get all of the weight.
    qualifies = _has_enough(np.where(volatility > _LEAST_VOLATILITY, counts, 0), at_least=2)
    return _Sample(qualifies, 1 / np.where(qualifies, volatility, np.inf), deviations)


def inverse_volatility(log_returns: np.ndarray) -> np.ndarray:
    """One over each sample deviation."""
    return _sample(log_returns).inverse_volatility


def min_variance(log_returns: np.ndarray) -> np.ndarray:
    """The weights with the least sample variance.

    With correlations C and b = 1 / volatility, they are in proportion to b y for the y >= 0 that minimises
    y'Cy / 2 - b'y.
    """
    sample = _sample(log_returns)
    correlations, b = sample.correlations(), sample.inverse_volatility
    b = b / b.max(1, keepdims=True).clip(min=np.finfo(float).tiny)
    y, unsolved = _by_guessing(correlations, b)
    for env in unsolved:
        # With C = L L', it is the non-negative least squares problem L'y = inverse(L) b.
        factor = np.linalg.cholesky(correlations[env])
        target = solve_triangular(factor, b[env], lower=True, check_finite=False)
        y[env], _ = nnls(factor.T, target, maxiter=30 * len(target))
    return b * y


def _by_guessing(correlations: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The y [N, S] of `min_variance` for a whole batch at once, and the envs for which it was not found.

    It guesses which assets are held, solves for those, and turns each wrong guess round. That nearly always
    ends in a few rounds, but can cycle where C is close to singular.
    """
    y, held, unsolved = np.zeros(b.shape), b > 0, np.arange(len(b))
    identity = np.eye(b.shape[1])
    for _ in range(_MOST_GUESSES):
        matrices, guess, wanted = correlations[unsolved], held[unsolved], b[unsolved]
        reduced = np.where(guess[:, :, None] & guess[:, None], matrices, identity)
        found = np.linalg.solve(reduced, (wanted * guess)[..., None])
        y[unsolved] = found[..., 0]
        is_wrong = np.where(guess, found[..., 0] < 0, (matrices @ found)[..., 0] < wanted)
        held[unsolved] ^= is_wrong
        if not len(unsolved := unsolved[is_wrong.any(1)]):
            break
    return y, unsolved


def risk_parity(log_returns: np.ndarray) -> np.ndarray:
    """The weights at which every asset contributes the same to the sample variance."""
    sample = _sample(log_returns)
    return _equal_contributions(sample.correlations()) * sample.inverse_volatility


def _equal_contributions(correlations: np.ndarray) -> np.ndarray:
    """The y > 0 [N, S] with y * (C y) = 1, for each matrix C of [N, S, S].

    Newton's method on the pair of equations z = C y and y * z = 1, with steps that keep both y and z
    positive. That takes far fewer steps than Newton's method on y alone where C is nearly singular.
    """
    identity = np.eye(correlations.shape[1])
    # A few rounds of y = sqrt(y / (C y)) cost less than one Newton step, and save most of them. C y is
    # held at y or above, which is its value for an asset that is uncorrelated with the others.
    y = np.ones_like(correlations[:, :, :1])
    for _ in range(6):
        y = np.sqrt(y / np.maximum(correlations @ y, y))
    z, is_moving = 1 / y, np.ones_like(y[:, :1], bool)
    for _ in range(_MOST_NEWTON_STEPS):
        dy = np.linalg.solve(correlations + identity * (z / y), 1 / y - correlations @ y)
        dz = (1 - z * (y + dy)) / y
        change = np.concatenate([dy / y, dz / z], 1)
        # No entry loses more than nine tenths of its value in one step.
        length = is_moving * 0.9 / np.maximum(-change.min(1, keepdims=True), 0.9)
        y, z = y + length * dy, z + length * dz
        # Each matrix stops for itself, with an error of about the square of this.
        is_moving &= np.abs(change).max(1, keepdims=True) >= 1e-5
        if not is_moving.any():
            return y[:, :, 0]
    raise ArithmeticError(f"risk_parity found no weights in {_MOST_NEWTON_STEPS} steps")


def top_momentum(log_returns: np.ndarray, top: int | None, skip: int) -> np.ndarray:
    """1 for the `top` assets, or else the best fifth, by their return before the last `skip` rows."""
    counted = log_returns[:, : max(log_returns.shape[1] - skip, 0)]
    defined = ~np.isnan(counted)
    qualifies = _has_enough(defined.sum(1), at_least=1)
    growth = np.where(qualifies, np.where(defined, counted, 0.0).sum(1), -np.inf)
    best_first = np.argsort(-growth, axis=1, kind="stable")
    ranks = np.argsort(best_first, axis=1)
    places = np.ceil(qualifies.sum(1, keepdims=True) / 5) if top is None else top
    return (qualifies & (ranks < places)).astype(np.float64)
