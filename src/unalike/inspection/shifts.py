"""Telling label, feature and concept shift apart.

One test serves all three: is a client's sum of residuals longer than chance makes it? The squared
length of a sum is the rows' own squares plus their products in pairs. The pairs add to 0 on average
if residuals are only noise, whatever its law, so the test needs no normal rows and no big clients.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc

from unalike.data.table.parsing import Floats
from unalike.inspection.projection import RowProjection

Arrays = dict[str, NDArray[Any]]

TESTS = ("label", "inputs", "within", "beyond", "contrast", "along", "errors", "fit")
"""In what a client may differ from all clients together.

`label`: its shares of the classes, or of the target's bins.
`inputs`: its mean traits.
`within`: its mean traits, less those that its targets call for.
`beyond`: the part of that which no other mix or naming of the targets could explain.
`contrast`: how its inputs change from one target to another.
`along`: the part of that which lies along the targets' own differences.
`errors`: how the errors of a shared linear rule go with its inputs.
`fit`: how they go with the rule's output.
"""
FIGURES = ("length", "noise", "variance", "mass", "pairs")
_GRAM = 256
"""Rows from which the variance is estimated, since it takes all pairs of them."""
_CHANCE, _CONFIRMING = 0.001, 0.01
# With many rows every gap is real, so one must also be large enough to matter.
_LEAST_LABEL, _LEAST_FEATURE, _LEAST_CONCEPT = 0.1, 0.25, 0.2
_LEAST_BESIDE_FEATURE = 0.6
"""Noise and glare alone bend the contrasts of images by up to about 0.35."""
_BETWEEN_CLASSES = 0.65
_RIDGE = 0.05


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


def fit_reference(view: RowProjection, moments: Arrays) -> Arrays:
    """What all clients' rows together look like, for the question `gaps`."""
    terms, both, linear = moments["terms"], moments["both"], slice(view.linear)
    # The terms add up to 1 for classes. For a number, the first is 1.
    ones = slice(None if view.encoding.classes else 1)
    rows = terms[ones, ones].sum()
    mean, expected = both[ones].sum(0) / rows, np.linalg.pinv(terms, hermitian=True) @ both
    explained = both.T @ expected / rows
    within, between = moments["traits"] / rows - explained, explained - np.outer(mean, mean)
    # Pooling blurs classes that clients name differently. Each client's own contrasts do not.
    unnamed = between + moments["between"] / rows
    whiten, whiten_linear = _whitening(within), _whitening(within[linear, linear])
    whiten_inputs = _whitening(moments["inputs"] / rows)
    # Contrasts are taken inside clients, or a class would inherit the offset of its main holder.
    own, usual = moments["own_terms"], expected[:, linear].copy()
    usual += np.linalg.pinv(own, 1e-9, hermitian=True) @ (moments["own_both"] - own @ usual)
    usual[ones] += mean[linear] - terms[ones].sum(0) @ usual / rows
    ways = len(terms) - 1
    apart = usual.T @ terms @ usual / rows - np.outer(mean, mean)[linear, linear]
    along = _axes(apart, whiten_linear)[:, : min(ways, -(-view.linear // 3))]
    return {
        "mean": mean,
        "expected": expected,
        "whiten": whiten,
        "across": _axes(unnamed, whiten)[:, ways:],
        "whiten_linear": whiten_linear,
        "usual": usual,
        "along": along,
        "whiten_inputs": whiten_inputs,
        "slopes": np.linalg.pinv(moments["inputs"], 1e-8, hermitian=True) @ moments["slopes"],
    }


def _whitening(covariance: Floats) -> Floats:
    """The ridge keeps a direction in which rows hardly vary from deciding everything."""
    variances, axes = np.linalg.eigh(covariance)
    return axes / np.sqrt(variances.clip(0) + _RIDGE)


def _axes(covariance: Floats, whiten: Floats) -> Floats:
    """The widest first."""
    return np.linalg.eigh(whiten.T @ covariance @ whiten)[1][:, ::-1]


def find_shifts(view: RowProjection, figures: Floats) -> dict[str, tuple[NDArray[np.bool_], Gaps]]:
    """For each kind, where it is found (each client, then all together) and its measure."""
    label, inputs, within, beyond, contrast, along, errors, fit = (
        Gaps.of(figures[:, test]) for test in range(len(TESTS))
    )
    moved = within.beyond(_CHANCE, _LEAST_FEATURE)
    # A change of the inputs alone changes the contrasts too, so they need a second test to agree.
    concept = contrast.beyond(_CHANCE, _LEAST_CONCEPT)
    if view.images:
        concept &= along.size**2 >= _BETWEEN_CLASSES * contrast.size**2
        concept &= contrast.size >= _LEAST_BESIDE_FEATURE * moved.any()
    else:
        # The narrow tests see a reversed or lost rule in far fewer rows.
        narrow = along.beyond(_CHANCE, _LEAST_CONCEPT) & fit.beyond(_CONFIRMING)
        concept = concept & errors.beyond(_CONFIRMING) | narrow
    measure = Gaps(np.maximum(contrast.size, along.size), np.minimum(contrast.p, along.p))
    if moved[-1] and inputs.size[-1] < within.size[-1] / 2 and not concept.any():
        # The same inputs, and yet other targets: each client's rule has a level of its own.
        concept, measure = moved, within
    if concept.any() or (not view.images and along.beyond(_CONFIRMING, _LEAST_CONCEPT).any()):
        # Renamed labels move the inputs of a class, but only towards those of another.
        moved, within = beyond.beyond(_CHANCE, _LEAST_FEATURE), beyond
    return {
        "label": (label.beyond(_CHANCE, _LEAST_LABEL), label),
        "feature": (moved & inputs.beyond(_CONFIRMING).any(), within),
        "concept": (concept, measure),
    }


def summarize_shift(found: NDArray[np.bool_], gaps: Gaps, names: list[str]) -> dict[str, Any]:
    """One odd client draws the reference away from all others, so only the farthest are named."""
    sizes = np.where(found, gaps.size, 0)[:-1]
    far = np.argsort(-sizes, kind="stable")[: np.sum((sizes > 0) & (sizes >= sizes.max() / 2))]
    return {
        "found": bool(found.any()),
        "size": float(gaps.size[-1]),
        "clients": [names[client] for client in far],
    }


def find_moved_columns(view: RowProjection, squares: Floats, rows: float) -> list[str]:
    """The columns whose means or spreads differ most between clients with like targets."""
    if view.table is None or view.projection is not None:
        return []
    each = squares[: view.linear] / rows
    each[view.measured] += squares[view.linear :] / rows
    sizes = {column.name: each[at].max() for column, at in view.table.placed}
    least = max(sizes.values()) / 4
    return sorted((n for n in sizes if sizes[n] >= least > 0), key=lambda name: -sizes[name])
