"""Telling label, feature and concept shift apart.

One test serves all three: is a client's sum of residuals longer than chance makes it? The squared
length of a sum is the rows' own squares plus their products in pairs. The pairs add to 0 on average
if residuals are only noise, whatever its law, so the test needs no normal rows and no big clients.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import chdtrc
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from unalike.core.seeds import stream
from unalike.data.encoding.encoding import Encoding, TableInputs
from unalike.data.table.parsing import Floats
from unalike.inspection.suspects import Slots

_WIDEST = 128
_PROJECTED = 64
_SIDE = 7
_CLIP = 4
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


class RowProjection:
    """The few numbers by which rows are compared. Both halves derive it from encoding and seed.

    A row's `linear` values are a coarse copy of an image, a narrow row, or a wide one's projection.
    Means of those cannot show added noise or another spread. So a row's traits, `size` in all, are
    those values and then an image's roughness, or how far each quantity is from its mean.
    """

    def __init__(self, encoding: Encoding, seed: int) -> None:
        self.encoding, self.seed = encoding, seed
        features, shape = encoding.features, encoding.features.shape
        self.table = features if isinstance(features, TableInputs) else None
        planar = len(shape) == 3 or (len(shape) == 2 and getattr(features, "pixel_max", None))
        self.images = bool(planar) and min(shape[-2:]) > 4 and math.prod(shape[:-2]) <= 4
        self.linear, self.projection = math.prod(shape), None
        if self.images:
            self.grid = [min(side, _SIDE) for side in shape[-2:]]
            self.linear = math.prod([*shape[:-2], *self.grid])
        elif self.linear > _WIDEST:
            draw = stream(seed, "inspect", "projection")
            self.projection = torch.from_numpy(draw.standard_normal((self.linear, _PROJECTED)))
            self.linear = _PROJECTED
        self.measured = [] if self.images else list(range(self.linear))
        if self.table and self.projection is None:
            self.measured = self.table.measured
        self.width = self.linear + self.images
        self.size = self.width + len(self.measured)
        self.kind = "table" if self.table else "images" if self.images else "array"
        self.slots = Slots(self.table, encoding.task.outputs) if self.table else None

    def values(self, x: Tensor) -> Floats:
        """(rows, `width`), in the inputs' own scale."""
        if self.images:
            planes = x.reshape(len(x), -1, *x.shape[-2:])
            rough = sum(planes.diff(dim=axis).abs_().mean((1, 2, 3)) for axis in (2, 3))
            coarse = adaptive_avg_pool2d(planes, (self.grid[0], self.grid[1])).flatten(1)
            return np.column_stack([coarse.numpy(), np.asarray(rough)]).astype(np.float64)
        flat = x.flatten(1).double()
        return (flat if self.projection is None else flat @ self.projection).numpy()

    def traits(self, values: Floats, centre: Floats, scale: Floats) -> Floats:
        """(rows, `size`). Clipped, so that one wild cell is not taken for a shift."""
        standard = ((values - centre) / scale).clip(-_CLIP, _CLIP)
        return np.concatenate([standard, np.abs(standard[:, self.measured])], axis=1)


def measure_gap(residuals: Floats, weights: Floats | None = None) -> list[float]:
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
    farthest = [names[client] for client in far]
    return {"found": bool(found.any()), "size": float(gaps.size[-1]), "clients": farthest}


def find_moved_columns(view: RowProjection, squares: Floats) -> list[str]:
    """The columns whose means or spreads differ most between clients with like targets."""
    if view.table is None or view.projection is not None:
        return []
    each = squares[: view.linear].copy()
    each[view.measured] += squares[view.linear :]
    sizes = {column.name: each[at].max() for column, at in view.table.placed}
    least = max(sizes.values()) / 4
    return sorted((n for n in sizes if sizes[n] >= least > 0), key=lambda name: -sizes[name])
