"""The search for the most likely parameters, which is SciPy's L-BFGS-B."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize

MAX_ITERATIONS = 2000
# Parameters are scaled so that one unit is roughly a standard error, and these slopes are in that unit.
_FLAT = 1e-3
_NEARLY_FLAT = 0.05

Loss = Callable[[np.ndarray], tuple[float, np.ndarray]]  # a negative log-likelihood and its gradient


class Found(NamedTuple):
    """Where a search ended."""

    point: np.ndarray
    loss: float
    failure: str | None  # why that is not a minimum, in words for an error


def search(
    loss: Loss,
    start: np.ndarray,
    bounds: np.ndarray,
    errors: np.ndarray | float,
    iterations: int | None = None,
) -> Found:
    """Minimise `loss` from `start` (P,), within `bounds` (P, 2).

    `errors` are rough standard errors of the parameters. Steps and tolerances are measured in them, so that
    the search takes a similar course for any amount of data.
    """

    def scaled_loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss(scaled * errors)
        return value, gradient * errors

    lower, upper = bounds.T / errors
    options = {"maxiter": iterations or MAX_ITERATIONS, "gtol": _FLAT, "ftol": 1e-11, "maxcor": 20}
    result = optimize.minimize(
        scaled_loss,
        start / errors,
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(lower, upper),
        options=options,
    )
    # A line search gives up when rounding hides any further gain, which can happen right at the minimum.
    gave_up = result.status == 2
    slope = np.abs(np.clip(result.x - result.jac, lower, upper) - result.x).max()
    converged = np.isfinite(result.fun) and (result.success or (gave_up and slope < _NEARLY_FLAT))
    failure = f"the optimiser did not converge in {result.nit} iterations (SciPy: {result.message})"
    return Found(result.x * errors, float(result.fun), None if converged else failure)
