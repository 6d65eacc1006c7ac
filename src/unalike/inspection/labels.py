"""What the clients' counts of labels say. Nothing here grows with the square of their number."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import entr, gammaln

from unalike.data.table.parsing import Floats


def entropy(shares: Floats) -> Floats:
    """In bits, along the last axis."""
    return entr(shares).sum(-1) / np.log(2)


def jensen_shannon(one: Floats, other: Floats) -> Floats:
    """The distance, from 0 for equal shares to 1 for shares of different classes."""
    divergence = entropy((one + other) / 2) - (entropy(one) + entropy(other)) / 2
    return np.sqrt(divergence.clip(0))


def nearest_alpha(counts: Floats) -> float:
    """The likeliest alpha, were clients' shares drawn from Dirichlet(alpha x classes x pooled).

    The Dirichlet-multinomial allows for sampling, so small clients do not pass for skewed ones.
    """
    counts = counts[:, counts.sum(0) > 0]
    base, sizes = counts.sum(0) / counts.sum() * counts.shape[1], counts.sum(1)
    held = np.nonzero(counts)

    def surprise(log_alpha: float) -> float:
        weights = np.exp(log_alpha) * base
        each, total = weights[held[1]], weights.sum()
        classes = gammaln(counts[held] + each) - gammaln(each)
        return float((gammaln(sizes + total) - gammaln(total)).sum() - classes.sum())

    return float(np.exp(minimize_scalar(surprise, bounds=np.log([1e-3, 1e4]), method="bounded").x))
