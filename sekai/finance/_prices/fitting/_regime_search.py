"""From a guess at the regimes to the most likely ones near it."""

import numpy as np
from scipy import special

from sekai.finance._prices.fitting._search import Found, search
from sekai.finance._prices.fitting._switching import Likelihood, Regimes

_FURTHEST = 6.0  # that one search may move a logarithm, which keeps every trial finite


def improved(likelihood: Likelihood, guess: Regimes, iterations: int | None = None) -> tuple[Regimes, Found]:
    """The regimes at which a search from `guess` ends, and how it ended."""
    near = _Neighbourhood(likelihood, guess)
    found = search(near.loss, np.zeros(len(near.errors)), near.bounds, near.errors, iterations)
    return near.regimes(found.point), found


class _Neighbourhood:
    """Regimes as a flat point of changes to `guess`, in which the likelihood is about equally steep each way.

    With L the Cholesky factor of a guessed covariance, the point holds three things. A shift (K, A) moves the
    mean by L times it. A lower triangle (K, A, A), whose diagonal is held as logs, multiplies L. A tilt
    (K, K) is added to the logs of the transition matrix.
    """

    def __init__(self, likelihood: Likelihood, guess: Regimes) -> None:
        self._likelihood, self._guess = likelihood, guess
        self._roots = np.linalg.cholesky(guess.covariances)
        n_regimes, n_assets = guess.means.shape
        self._is_lower = np.tri(n_assets, dtype=bool)
        self._is_diagonal = np.broadcast_to(np.eye(n_assets, dtype=bool), self._roots.shape)

        evidence = likelihood.evidence(guess)
        rows = np.array([each.rows for each in evidence.moments])
        information = self._flat(
            np.repeat(rows, n_assets), rows[:, None, None] * (1 + self._is_diagonal), evidence.switches
        )
        self.errors = 1 / np.sqrt(information)
        is_log = self._flat(np.zeros(guess.means.shape), self._is_diagonal, np.ones((n_regimes, n_regimes)))
        self.bounds = np.outer(np.where(is_log, _FURTHEST, np.inf), [-1, 1])

    def regimes(self, point: np.ndarray) -> Regimes:
        shifts, triangles, tilts = self._parts(point)
        roots = self._roots @ triangles
        return Regimes(
            self._guess.means + np.einsum("kab,kb->ka", self._roots, shifts),
            roots @ roots.mT,
            special.softmax(np.log(self._guess.transition) + tilts, axis=1),
        )

    def loss(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log-likelihood and its gradient.

        That gradient is the one that known regimes would give, averaged over what the regimes may have been.
        """
        regimes, triangles = self.regimes(point), self._parts(point)[1]
        evidence = self._likelihood.evidence(regimes)
        rows, totals, products = map(np.array, zip(*evidence.moments, strict=True))
        products[self._is_diagonal] += evidence.blurs.ravel()

        unmix = np.linalg.inv(self._roots @ triangles)  # makes each regime's returns independent
        undo = np.linalg.inv(triangles).mT
        by_shift = np.einsum("kab,kb->ka", undo @ unmix, totals)
        by_triangle = undo @ (unmix @ products @ unmix.mT - rows[:, None, None] * self._is_diagonal)
        by_triangle[self._is_diagonal] *= triangles[self._is_diagonal]
        by_tilt = evidence.switches - evidence.switches.sum(axis=1, keepdims=True) * regimes.transition
        return -evidence.log_likelihood, -self._flat(by_shift, by_triangle, by_tilt)

    def _flat(self, shifts: np.ndarray, triangles: np.ndarray, tilts: np.ndarray) -> np.ndarray:
        return np.concatenate([shifts.ravel(), triangles[:, self._is_lower].ravel(), tilts.ravel()])

    def _parts(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        n_regimes = len(self._roots)
        shifts, lower, tilts = np.split(point, [self._guess.means.size, -(n_regimes**2)])
        triangles = np.zeros(self._roots.shape)
        triangles[:, self._is_lower] = lower.reshape(n_regimes, -1)
        triangles[self._is_diagonal] = np.exp(triangles[self._is_diagonal])
        return shifts.reshape(n_regimes, -1), triangles, tilts.reshape(n_regimes, -1)
