"""Cross-validation inside a client's training rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_FOLDS = 5
_MANY_ROWS = 2000

Array = NDArray[Any]
Fold = tuple[Array, Array]


def folds(people: Array, draw: np.random.Generator) -> list[Fold]:
    """Rows to train on and to hold out, with no person in both. Many rows get one fold."""
    distinct, person = np.unique(people, return_inverse=True)
    fold = draw.permutation(len(distinct))[person] % _FOLDS
    count = 1 if len(people) >= _MANY_ROWS else min(len(distinct), _FOLDS)
    found = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(count)]
    return found if len(distinct) > 1 else []
