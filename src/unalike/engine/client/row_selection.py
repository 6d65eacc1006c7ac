"""Which rows a client trains on. Where a client's number is None, all clients' rows are pooled."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unalike.aggregation.robust import corrupt_among, flipped
from unalike.core.errors import InputError
from unalike.core.messages import Tensors
from unalike.core.outcomes import labels_of
from unalike.core.seeds import stream
from unalike.data.rows import Rows
from unalike.disclosure.minimums import fewest_to_send
from unalike.engine.plan import Plan, refusal

_PUBLIC_SHARE = 0.1


class RowSelector:
    """`public` rows are held out only under a method that needs them, so a baseline loses none.

    `counts` are each client's training rows after that. `corrupt` names the clients whose faults
    are rehearsed. `caches` has each client's `Client.cache`.
    """

    def __init__(self, rows: Rows, plan: Plan) -> None:
        self.rows, self.plan, self.counts = rows, plan, rows.counts("train")
        self.caches: defaultdict[object, dict[str, Any]] = defaultdict(dict)
        self.public = rows.public if plan.needs_public else None
        self._private: Tensor | None = None
        experiment, corruption = plan.experiment, plan.experiment.faults.corrupt
        trainees = [name for name, count in zip(rows.names, self.counts) if count and corruption]
        self.corrupt = corrupt_among(corruption, trainees, experiment.seed)
        self._flipping = self.corrupt if corruption and corruption.kind == "label-flip" else ()
        if plan.needs_public and rows.public is None:
            share = experiment.data.public
            assert not isinstance(share, str)
            self._hold_out(_PUBLIC_SHARE if share is None else share, experiment.seed)
        if self.public is not None and not len(self.public):
            reason = "it needs public rows, and there are none. Set data.public to a file of them."
            raise refusal(experiment.method, InputError(reason))

    def span(self, number: int | None, period: int | None = None) -> slice:
        """The place of its training rows. That of a client may be narrowed to one period."""
        if number is None:
            return slice(0, int(self.rows.bounds[0, -1]))
        return self.rows.span(number, "train", period or 0, period)

    def select(self, number: int | None, period: int | None = None) -> tuple[Tensor, Tensor]:
        """Its x and y, in all or in one period."""
        rows = self.rows
        span: slice | Tensor = self.span(number, period)
        if number is None and period is not None and rows.periods is not None:
            span = torch.from_numpy(np.flatnonzero(rows.periods[self.span(None)] == period))
        private = slice(None) if self._private is None else self._private[span]
        y = rows.y[span][private]
        if number is not None and rows.names[number] in self._flipping:
            y = flipped(y, self.plan.task)
        return rows.x[span][private], y

    def groups(self, number: int | None) -> NDArray[np.int64] | None:
        """Each training row's person, where all rows are there from the start."""
        return self.pick(self.rows.groups, number)

    def pick(self, by_row: NDArray[Any] | None, number: int | None) -> NDArray[Any] | None:
        """The entries for its training rows."""
        if by_row is None:
            return None
        span = self.span(number)
        return by_row[span][... if self._private is None else self._private[span].numpy()]

    def owners(self, number: int | None) -> NDArray[np.int64] | None:
        """In a pool, each row's client."""
        return np.arange(len(self.counts)).repeat(self.counts) if number is None else None

    def small_classes(self, number: int | None, period: int | None) -> list[int]:
        """Those that fewer people of this client have than the minimum count."""
        rows = self.rows
        if rows.min_count == 1 or number is None:
            return []
        span = self.span(number, period)
        pairs = np.stack([labels_of(rows.y[span].numpy()), rows.people(span)])
        pairs = pairs if self._private is None else pairs[:, self._private[span].numpy()]
        people = np.bincount(np.unique(pairs, axis=1)[0], minlength=self.plan.task.outputs)
        return np.flatnonzero(people < rows.min_count).tolist()

    def only_receives(self, number: int, round: int) -> bool:
        """Whether it has too few people to send an update. Masks or its own noise protect any."""
        uplink, rows = self.plan.experiment.uplink, self.rows
        if rows.min_count == 1 or uplink.secure or uplink.level == "record":
            return False
        span = self.span(number, self.latest_period(number, round))
        return rows.count_people(span) < fewest_to_send(rows.min_count)

    def latest_period(self, number: int | None, round: int) -> int | None:
        """The last period so far to bring it rows: it trains on those until others come."""
        rows, period = self.rows, self.plan.period(round)
        if period is None or rows.periods is None or number is None:
            return period
        so_far = rows.periods[rows.span(number, "train", last=period)]
        return int(so_far[-1]) if len(so_far) else period

    def context(self, number: int | None, round: int) -> Tensors:
        if self.rows.contexts is None:
            return {}
        return self.rows.contexts.of(None if number is None else self.rows.names[number], round)

    def _hold_out(self, share: float, seed: int) -> None:
        rows = self.rows
        # Public rows are there from round one, so they come from the first period.
        spans = [rows.span(number, "train", last=0) for number in range(len(rows.names))]
        counts = np.array([span.stop - span.start for span in spans], np.int64)
        # Rounded up, but never a client's only row.
        held = np.minimum(np.ceil(counts * share - 1e-9), counts // 2).astype(np.int64)
        private = torch.ones(int(rows.bounds[0, -1]), dtype=torch.bool)
        for number, name in enumerate(rows.names):
            draw = stream(seed, "public", name.casefold())
            chosen = draw.choice(counts[number], held[number], replace=False)
            private[spans[number]][torch.from_numpy(chosen)] = False
        self.counts, self._private = self.counts - held, private
        self.public = rows.x[: len(private)][~private]
