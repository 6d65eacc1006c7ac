"""One test for every kind of shift: is a client's sum of residuals longer than chance makes it?

The squared length of a sum is the rows' own squares plus their products in pairs. The pairs add to
0 on average if residuals are only noise, whatever its law, so the test needs no normal rows and no
large clients.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc

from unalike.data.table.parsing import Floats

FIGURES = ("length", "noise", "variance", "mass", "pairs")
_GRAM = 256
"""Rows from which the variance is estimated, since it takes all pairs of them."""


def gap(residuals: Floats, weights: Floats | None = None) -> list[float]:
    """`FIGURES` for the sum over rows of weights (outer) residuals. Rows come in random order."""
    rows, some = len(residuals), residuals[:_GRAM]
    squares, gram = np.einsum("ij,ij->i", residuals, residuals), some @ some.T
    if weights is None:
        total, mass, pairs = residuals.sum(0), rows, rows * (rows - 1)
    else:
        sizes, scatter = np.einsum("ij,ij->i", weights, weights), weights.T @ weights
        total, mass = weights.T @ residuals, sizes.sum()
        pairs = np.vdot(scatter, scatter) - sizes @ sizes
        squares *= sizes
        gram *= weights[:_GRAM] @ weights[:_GRAM].T
    gram.flat[:: len(some) + 1] = 0
    variance = 2 * np.vdot(gram, gram) * rows * (rows - 1) / max(len(some) * (len(some) - 1), 1)
    return [float(f) for f in (np.vdot(total, total), squares.sum(), variance, mass, pairs)]


@dataclass(frozen=True)
class Gaps:
    """One test's outcome for each client, and last for all clients together.

    `size` is the length of the mean residual, less what noise adds. `p` is the chance of as much.
    """

    size: Floats
    p: Floats

    @classmethod
    def of(cls, figures: Floats) -> "Gaps":
        length, noise, variance, mass, pairs = np.vstack([figures, figures.sum(0)]).T
        excess = (length - noise) / np.maximum(pairs, 1e-9)
        # Each client counts by its rows. By its pairs, the largest would stand for all.
        excess[-1] = excess[:-1] @ (mass[:-1] * (pairs[:-1] > 1e-9)) / max(mass[-1], 1e-9)
        # A small client that happens to lack a rare value would take itself for free of noise.
        noise = np.maximum(noise, mass * noise[-1] / max(mass[-1], 1e-9))
        variance = np.maximum(variance, pairs * variance[-1] / max(pairs[-1], 1e-9))
        known = (variance > 1e-18) & (pairs > 1e-9)
        # Satterthwaite: the chi-square law with this mean and variance.
        unit = 2 * noise / np.where(known, variance, 1)
        p = np.where(known, chdtrc(unit * noise, unit * length), 1)
        return cls(np.sqrt(np.where(known, excess, 0).clip(0)), p)

    def beyond(self, chance: float, least: float = 0) -> NDArray[np.bool_]:
        """Where the gap is real and is `least` or more. The clients share one `chance`."""
        level = np.append(np.full(len(self.p) - 1, chance / (len(self.p) - 1)), chance)
        return (self.p < level) & (self.size >= least)
