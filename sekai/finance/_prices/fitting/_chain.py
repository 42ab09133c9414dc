"""The hidden regime of each row, given how well each regime explains each row.

Arrays have the K regimes first and the T rows last, which keeps NumPy's inner loops long.
"""

from typing import NamedTuple

import numpy as np


class Posterior(NamedTuple):
    """What all the rows together say of a Markov chain."""

    log_likelihood: float
    weights: np.ndarray  # (K, T) the probability of each regime at each row
    switches: np.ndarray  # (K, K) the expected number of steps from each regime to each


def posterior(log_densities: np.ndarray, transition: np.ndarray) -> Posterior:
    """The forward-backward algorithm, on `log_densities` (K, T) and a positive `transition` (K, K).

    The regimes are equally likely at the first row.
    """
    peaks = log_densities.max(axis=0)
    densities = np.exp(log_densities - peaks)
    # Each regime's probability given the rows up to here, and its relative likelihood for those from here on.
    so_far = _running_products(densities[:, 0], transition[:, :, None] * densities[:, 1:])
    to_come = _running_products(densities[:, -1], transition.T[:, :, None] * densities[:, -2::-1])[:, ::-1]

    predicted = np.empty_like(so_far)
    predicted[:, 0], predicted[:, 1:] = 1 / len(transition), transition.T @ so_far[:, :-1]
    log_likelihood = np.log((predicted * densities).sum(axis=0)).sum() + peaks.sum()
    updates = to_come / (predicted * to_come).sum(axis=0)
    return Posterior(log_likelihood, predicted * updates, transition * (so_far[:, :-1] @ updates[:, 1:].T))


def _running_products(first: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """(K, n + 1): the row vector `first` (K,) times the first 0, 1, ... n of `matrices` (K, K, n).

    Each result is scaled to sum to 1. Multiplying neighbours halves the problem, so Python takes about
    log2(n) steps in place of n.
    """
    count = matrices.shape[-1]
    if count == 0:
        return (first / first.sum())[:, None]
    evens, odds = matrices[..., 0::2], matrices[..., 1::2]
    pairs = np.einsum("ijt,jkt->ikt", evens[..., : count // 2], odds)
    after_pairs = _running_products(first, pairs / pairs.sum(axis=(0, 1)))
    between = np.einsum("it,ijt->jt", after_pairs[:, : evens.shape[-1]], evens)

    products = np.empty((len(first), count + 1))
    products[:, 0::2], products[:, 1::2] = after_pairs, between / between.sum(axis=0)
    return products
