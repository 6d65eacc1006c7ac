"""Training rows, each paired with a held-out row of the same client and class.

Without the pairing, an attack could score by telling clients or classes apart, and not members.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unalike.auditing.targets import AttackTarget, fit_of
from unalike.core.metrics import Array
from unalike.data.rows import Rows

FEWEST = 20
_MOST, _BINS = 10_000, 5


@dataclass(frozen=True)
class MatchedRows:
    """In random order. `places` has a training row and a held-out row for each pair."""

    rows: Rows
    places: NDArray[np.int64]
    clients: NDArray[np.int64]
    classes: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.places)

    @property
    def x(self) -> Tensor:
        """As (pairs, 2, ...)."""
        return self.rows.x[torch.from_numpy(self.places)]

    def first(self, count: int) -> "MatchedRows":
        return MatchedRows(
            self.rows, self.places[:count], self.clients[:count], self.classes[:count]
        )

    def fits(self, subject: AttackTarget, x: Tensor) -> Array:
        """For inputs as (pairs, 2, versions, ...), each version's fit to its row's label."""
        y = self.rows.y[torch.from_numpy(self.places)].unsqueeze(2).expand(x.shape[:3])
        found = np.empty(x.shape[:3])
        for number in np.unique(self.clients).tolist():
            own = np.flatnonzero(self.clients == number)
            fit = fit_of(subject.model_of(number), x[own].flatten(0, 2), y[own].flatten())
            found[own] = fit.reshape(len(own), *x.shape[1:3])
        return found


def paired(rows: Rows, held_out: Sequence[str], draw: np.random.Generator) -> MatchedRows:
    labels = rows.y.numpy()
    if rows.y.is_floating_point():
        labels = np.digitize(labels, np.quantile(labels, np.arange(1, _BINS) / _BINS))
    found = []
    for number in range(len(rows.names)):
        members, others = (
            draw.permutation(np.r_[tuple(rows.span(number, split) for split in splits)])
            for splits in (("train",), held_out)
        )
        for label in np.unique(labels[members]).tolist():
            alike = zip(members[labels[members] == label], others[labels[others] == label])
            found += [(*pair, number, label) for pair in alike]
    table = draw.permutation(np.array(found, dtype=np.int64).reshape(-1, 4))[:_MOST]
    return MatchedRows(rows, table[:, :2], table[:, 2], table[:, 3])
