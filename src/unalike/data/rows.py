"""Every simulated client's encoded rows, held once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from unalike.core.messages import Tensors
from unalike.disclosure.minimums import MIN_PEOPLE

SPLITS = ("train", "validation", "test")
_MOST_SAMPLED = 20_000


class Contexts(Protocol):
    """What clients hold beside their rows. Worker processes get a copy."""

    @property
    def mark(self) -> str:
        """It changes with any of the content."""

    def of(self, client: str | None, round: int) -> Tensors:
        """As it is in that round. None stands for all clients pooled."""


class Unshared(NamedTuple):
    """A text column's cells that the encoding cannot read: each row's place in `values`, or -1."""

    column: str
    values: list[str]
    codes: NDArray[np.int64]


@dataclass(frozen=True)
class Rows:
    """All training rows, client after client, then all validation rows, then all test rows.

    Split `s` of client `i` is `bounds[s, i]:bounds[s, i + 1]`, so a client's rows, and the pooled
    training rows too, are views. `origin` is each row's position in its source (its file, where
    a file is a client), counted from 0. `public` has the unlabelled rows of `data.public`,
    where that is a path. Where rows arrive in `periods`, that has each row's, counted from 0, and
    a client's split is in their order. `groups` numbers each row's person, where one may have
    several rows. No figure in a file that gets passed on rests on fewer than `min_people`,
    and none that leaves a client on fewer than `min_count`. `left_out` counts each client's
    training rows that are not here, because their label is no class. `in_time_order` says that a
    client's test rows are a series, so that neighbours may err alike. With `validates_jointly`,
    clients of too few people add to the validation sums too, and only their total is kept. Rows
    that validate `for_strangers` are scored under the model that a client with no rows would get.
    No mask hides the sums of `exposed` rows, as at real sites that are left out in turn.
    `incomplete` marks a table's rows with a missing input, and `held_out` those that train only
    in a refit.
    """

    names: list[str]
    x: Tensor
    y: Tensor
    bounds: NDArray[np.int64]
    origin: NDArray[np.int64]
    public: Tensor | None = None
    contexts: Contexts | None = None
    periods: NDArray[np.int64] | None = None
    groups: NDArray[np.int64] | None = None
    min_people: int = MIN_PEOPLE
    min_count: int = 1
    left_out: NDArray[np.int64] | None = None
    unshared: Sequence[Unshared] = ()
    in_time_order: bool = False
    validates_jointly: bool = False
    for_strangers: bool = False
    exposed: bool = False
    incomplete: NDArray[np.bool_] | None = None
    held_out: NDArray[np.bool_] | None = None

    def at(self, places: NDArray[np.int64], bounds: NDArray[np.int64]) -> "Rows":
        """Only these rows, with new `bounds`."""
        return replace(
            self,
            x=self.x[places],
            y=self.y[places],
            bounds=bounds,
            origin=self.origin[places],
            periods=None if self.periods is None else self.periods[places],
            groups=None if self.groups is None else self.groups[places],
            incomplete=None if self.incomplete is None else self.incomplete[places],
            held_out=None if self.held_out is None else self.held_out[places],
            unshared=[own._replace(codes=own.codes[places]) for own in self.unshared],
        )

    def span(self, client: int, split: str, first: int = 0, last: int | None = None) -> slice:
        """With a `last`, only the rows of the periods from `first` to that."""
        start, stop = self.bounds[SPLITS.index(split), client : client + 2].tolist()
        if last is not None and self.periods is not None:
            ends = start + self.periods[start:stop].searchsorted([first, last + 1])
            return slice(*ends.tolist())
        return slice(start, stop)

    def sample_training(self, client: int) -> slice:
        """Its training rows, or an even sample of them where they are very many."""
        span = self.span(client, "train")
        return slice(span.start, span.stop, (span.stop - span.start) // _MOST_SAMPLED + 1)

    def people(self, span: slice) -> NDArray[np.int64]:
        """The number of each row's person."""
        return np.arange(span.start, span.stop) if self.groups is None else self.groups[span]

    def count_people(self, span: slice, among: NDArray[np.bool_] | None = None) -> int:
        if self.groups is None:
            return span.stop - span.start if among is None else int(among.sum())
        return len(np.unique(self.groups[span] if among is None else self.groups[span][among]))

    def too_few(self, span: slice) -> bool:
        return self.count_people(span) < self.min_people

    def counts(self, split: str) -> NDArray[np.int64]:
        return np.diff(self.bounds[SPLITS.index(split)])
