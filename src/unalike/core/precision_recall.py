"""PR-AUC, as average precision: the mean, over the positive rows, of the precision down to each."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def precision_terms(
    predicted: NDArray[Any], y: NDArray[Any], weight: NDArray[Any] | float = 1.0
) -> list[NDArray[Any]]:
    """The score plus each row's influence on it: for the positive rows, and then for the others."""
    positive = y == 1
    if positive.all() or not positive.any():
        return []
    # Equal chances share a level, and the highest comes first.
    level, weights = np.unique(-predicted[:, 1], return_inverse=True)[1], weight * np.ones(len(y))
    hits, flagged = np.bincount(level, weights * positive), np.bincount(level, weights).cumsum()
    precision, recall_steps = hits.cumsum() / flagged, hits / hits.sum()
    score = recall_steps @ precision
    # A row is among those flagged at its own level, and at every lower one.
    raises, lowers = (
        (recall_steps * own / flagged)[::-1].cumsum()[::-1][level] for own in (1, precision)
    )
    influence = weights * (positive * ((precision[level] - score) / hits.sum() + raises) - lowers)
    groups = influence[positive], influence[~positive]
    return [score + (own - own.mean()) * len(own) for own in groups]
