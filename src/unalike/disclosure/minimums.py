"""How many people must be behind whatever leaves a client, or goes into a report."""

import numpy as np
from numpy.typing import NDArray

MIN_PEOPLE = 5
PEOPLE_A_PARAMETER = 3
"""With about as many parameters as people, a regression's sums can be solved for their rows."""
FEWEST_SITES = 3
"""Of two sites in a total, either could take its own part out and read the other's."""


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


ONLY_RECEIVES = (
    "too few people train there for an update that is not masked (twice data.min_count), so it "
    "only receives. Nothing that it learns is sent."
)


def site_min_count(offered: int, own: int | None) -> int:
    """A coordinator can raise the minimum count. Only the site itself can lower it."""
    return max(offered, MIN_PEOPLE) if own is None else own


def fewest_to_send(min_count: int) -> int:
    """The training people that an unmasked update needs, since it shows more than a mean does."""
    return 2 * min_count if min_count > 1 else 1


def disclosed_rows(rows: int, people: int, min_count: int, training: bool) -> int:
    """A count of too few people is given as 0, or for training rows as 1, meaning "some"."""
    return rows if people >= min_count else min(rows, int(training))
