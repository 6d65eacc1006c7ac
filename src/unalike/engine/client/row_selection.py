"""Which rows each seat trains on: a client's own, everyone's, or the public ones."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unalike.aggregation.corruption import corrupt_among, flipped
from unalike.core.errors import InputError
from unalike.core.messages import Tensors
from unalike.core.seeds import stream
from unalike.data.rows import Rows
from unalike.engine.plan import Plan
from unalike.engine.recipes import refusal

AT_SERVER = -1
"""Seats from this number down are the server's own. Those past the last client's are pools."""

_PUBLIC_SHARE = 0.1


class RowSelector:
    """A public slice is held out only under a method that needs one, so `alone` loses no rows."""

    def __init__(self, rows: Rows, plan: Plan) -> None:
        self._rows, self.counts = rows, rows.counts("train")
        self.caches: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        self._public: Tensor | None = None
        self._private: Tensor | None = None
        corruption, self._task = plan.experiment.faults.corrupt, plan.task
        trainees = [name for name, count in zip(rows.names, self.counts) if count and corruption]
        self.corrupt = corrupt_among(corruption, trainees, plan.experiment.seed)
        self._flipping = self.corrupt if corruption and corruption.kind == "label-flip" else ()
        if not plan.needs_public:
            return
        self._public = rows.public
        if rows.public is None:
            share = plan.experiment.data.public
            assert not isinstance(share, str)
            self._hold_out(_PUBLIC_SHARE if share is None else share, plan.experiment.seed)
        if self._public is None or not len(self._public):
            reason = "it needs public rows, and there are none. Set data.public to a file of them."
            raise refusal(plan.experiment.method, InputError(reason))

    def of(self, number: int, period: int | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The seat's x and y, in all or in one period, and the public rows."""
        rows = self._rows
        if number <= AT_SERVER:
            assert self._public is not None, "the method does not declare that it needs PUBLIC_ROWS"
            return self._public, rows.y.new_zeros(len(self._public)), self._public
        pooled = number >= len(rows.names)
        span: slice | Tensor = slice(0, int(rows.bounds[0, -1]))
        if not pooled:
            span = rows.span(number, "train", period or 0, period)
        elif period is not None and rows.periods is not None:
            span = torch.from_numpy(np.flatnonzero(rows.periods[: rows.bounds[0, -1]] == period))
        own = slice(None) if self._private is None else self._private[span]
        y = rows.y[span][own]
        if not pooled and rows.names[number] in self._flipping:
            y = flipped(y, self._task)
        return rows.x[span][own], y, self._public

    def groups(self, number: int) -> NDArray[np.int64] | None:
        """Each training row's person, at a seat whose rows are all there from the start."""
        rows = self._rows
        if rows.groups is None or number <= AT_SERVER:
            return None
        span = rows.span(number, "train") if number < len(rows.names) else slice(rows.bounds[0, -1])
        return rows.groups[span][... if self._private is None else self._private[span].numpy()]

    def owners(self, number: int) -> NDArray[np.int64] | None:
        """At a pool, each row's client."""
        return (
            np.arange(len(self.counts)).repeat(self.counts) if number >= len(self.counts) else None
        )

    def small_classes(self, number: int, period: int | None) -> list[int]:
        """Those that fewer people of this client have than the minimum count."""
        rows = self._rows
        if rows.min_count == 1 or not 0 <= number < len(rows.names):
            return []
        span = rows.span(number, "train", period or 0, period)
        pairs = np.stack([rows.y[span].numpy(), rows.people(span)])
        pairs = pairs if self._private is None else pairs[:, self._private[span].numpy()]
        people = np.bincount(np.unique(pairs, axis=1)[0], minlength=self._task.outputs)
        return np.flatnonzero(people < rows.min_count).tolist()

    def latest(self, number: int, period: int | None) -> int | None:
        """The last period so far to bring this seat rows: it trains on those until others come."""
        rows = self._rows
        if period is None or rows.periods is None or not 0 <= number < len(rows.names):
            return period
        so_far = rows.periods[rows.span(number, "train", last=period)]
        return int(so_far[-1]) if len(so_far) else period

    def context(self, number: int, round: int) -> Tensors:
        rows = self._rows
        if rows.contexts is None or number <= AT_SERVER:
            return {}
        return rows.contexts.of(rows.names[number] if number < len(rows.names) else None, round)

    def _hold_out(self, share: float, seed: int) -> None:
        rows = self._rows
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
        self._public = rows.x[: len(private)][~private]
