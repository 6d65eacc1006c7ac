"""Which counts rest on too few people to go into a file that gets passed on."""

import numpy as np
from numpy.typing import NDArray

MIN_PEOPLE = 5


def suppressed(
    cells: NDArray[np.int64], people: NDArray[np.int64], size: int, min_people: int = MIN_PEOPLE
) -> NDArray[np.bool_]:
    """Which of `size` counts to withhold, given each row's cell and its person.

    The total is public, so the withheld cells together must have `min_people` too, and an empty
    cell must look like a small one.
    """
    held = np.bincount(np.unique(people * size + cells) % size, minlength=size)
    hidden = held < min_people
    if not held[hidden].any():
        return np.zeros(size, np.bool_)
    if len(np.unique(people[hidden[cells]])) < min_people and not hidden.all():
        hidden[np.where(hidden, np.inf, held).argmin()] = True
    return hidden
