"""Telling label, feature and concept shift apart: what clients are compared with, and the rules."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unalike.data.table.parsing import Floats
from unalike.inspection.gaps import Gaps
from unalike.inspection.projection import RowProjection
from unalike.inspection.questions import TESTS, Arrays

_CHANCE, _WITNESS = 0.001, 0.01
# With many rows every gap is real, so one must also be large enough to matter.
_LEAST_LABEL, _LEAST_FEATURE, _LEAST_CONCEPT = 0.1, 0.25, 0.2
_LEAST_BESIDE_FEATURE = 0.6
"""Noise and glare alone bend the contrasts of images by up to about 0.35."""
_BETWEEN_CLASSES = 0.65
_RIDGE = 0.05


def reference(view: RowProjection, moments: Arrays) -> Arrays:
    """What all clients' rows together look like, for `Informant._gaps`."""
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
    ways, apart = (
        len(terms) - 1,
        usual.T @ terms @ usual / rows - np.outer(mean, mean)[linear, linear],
    )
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


def judge(view: RowProjection, figures: Floats) -> dict[str, tuple[NDArray[np.bool_], Gaps]]:
    """For each kind, where it is found (each client, then all together) and its measure."""
    label, inputs, within, beyond, contrast, along, errors, fit = (
        Gaps.of(figures[:, test]) for test in range(len(TESTS))
    )
    moved = within.beyond(_CHANCE, _LEAST_FEATURE)
    # A change of the inputs alone changes the contrasts too, so they need a second witness.
    concept = contrast.beyond(_CHANCE, _LEAST_CONCEPT)
    if view.images:
        concept &= along.size**2 >= _BETWEEN_CLASSES * contrast.size**2
        concept &= contrast.size >= _LEAST_BESIDE_FEATURE * moved.any()
    else:
        # The narrow tests see a reversed or lost rule in far fewer rows.
        narrow = along.beyond(_CHANCE, _LEAST_CONCEPT) & fit.beyond(_WITNESS)
        concept = concept & errors.beyond(_WITNESS) | narrow
    measure = Gaps(np.maximum(contrast.size, along.size), np.minimum(contrast.p, along.p))
    if moved[-1] and inputs.size[-1] < within.size[-1] / 2 and not concept.any():
        # The same inputs, and yet other targets: each client's rule has a level of its own.
        concept, measure = moved, within
    if concept.any() or (not view.images and along.beyond(_WITNESS, _LEAST_CONCEPT).any()):
        # Renamed labels move the inputs of a class, but only towards those of another.
        moved, within = beyond.beyond(_CHANCE, _LEAST_FEATURE), beyond
    return {
        "label": (label.beyond(_CHANCE, _LEAST_LABEL), label),
        "feature": (moved & inputs.beyond(_WITNESS).any(), within),
        "concept": (concept, measure),
    }


def verdict(found: NDArray[np.bool_], gaps: Gaps, names: list[str]) -> dict[str, Any]:
    """One odd client draws the reference away from all others, so only the farthest are named."""
    sizes = np.where(found, gaps.size, 0)[:-1]
    far = np.argsort(-sizes, kind="stable")[: np.sum((sizes > 0) & (sizes >= sizes.max() / 2))]
    return {
        "found": bool(found.any()),
        "size": float(gaps.size[-1]),
        "clients": [names[client] for client in far],
    }


def moved_columns(view: RowProjection, squares: Floats, rows: float) -> list[str]:
    """The columns whose means or spreads differ most between clients with like targets."""
    if view.table is None or view.projection is not None:
        return []
    each = squares[: view.linear] / rows
    each[view.measured] += squares[view.linear :] / rows
    sizes = {column.name: each[at].max() for column, at in view.table.placed}
    least = max(sizes.values()) / 4
    return sorted((n for n in sizes if sizes[n] >= least > 0), key=lambda name: -sizes[name])
