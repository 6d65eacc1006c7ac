"""Which rows may be in the sums of a regression.

Those sums show the mean row of every cell, and with few people for each parameter the rows
themselves. The limits hold for whatever the coordinator reads: under masks the total, and otherwise
each client's reply. A refit differs from the fit before it by the held-out rows, so those are a
part of their own, which meets the limits too.
"""

from dataclasses import dataclass

import numpy as np

from unalike.disclosure.minimums import PEOPLE_A_PARAMETER, fewest_to_send
from unalike.learners.regression.design import Observations
from unalike.learners.regression.newton import Array


@dataclass(frozen=True)
class Limits:
    """Counts of people are (2, cells), for training rows and for held-out ones.

    The last cell has those who count toward the parameters. If a `decisive` cell, such as the
    events, has too few, the whole part stays out: leaving out only its rows would bias the fit.
    """

    min_count: int
    parameters: int
    decisive: Array

    @property
    def fewest(self) -> int:
        """The people that a fit needs."""
        if self.min_count == 1:
            return 1
        return max(fewest_to_send(self.min_count), PEOPLE_A_PARAMETER * self.parameters)

    def bar(self, people: Array) -> Array:
        """As (2, cells + 1): the cells whose rows stay out, and last whether all of a part do."""
        thin = (people > 0) & (people < self.min_count)
        whole, counted = np.asarray((thin & self.decisive).any(1)), people[:, -1]
        if self.min_count > 1 and counted[0] >= self.fewest:
            whole[1] |= counted[1] < max(fewest_to_send(self.min_count), self.parameters)
        whole |= counted[~whole].sum() < self.fewest
        return np.column_stack([thin, whole])

    def admit(self, rows: Observations, cells: Array, held_out: Array) -> Array:
        """Which of one client's rows may be in a reply that is not masked."""
        kept = np.ones(len(cells), np.bool_)
        # Taking some rows out can leave others too few.
        while True:
            barred = self.bar(count_people(rows, cells & kept[:, None], held_out))
            if not (out := kept & mark_barred(cells, held_out, barred)).any():
                return kept
            kept &= ~out


def count_people(rows: Observations, cells: Array, held_out: Array) -> Array:
    return np.stack([rows.count_people(cells & own[:, None]) for own in (~held_out, held_out)])


def mark_barred(cells: Array, held_out: Array, barred: Array) -> Array:
    train, rest = (cells[:, own[:-1]].any(1) | own[-1] for own in barred)
    return np.where(held_out, rest, train)
