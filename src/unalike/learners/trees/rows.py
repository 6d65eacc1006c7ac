"""What a client works out from its rows and the forest, and keeps for as long as it can."""

import numpy as np

from unalike.core.client import Client
from unalike.core.errors import InputError
from unalike.learners.trees import histogram
from unalike.learners.trees.binning import Array, find_spans, weigh_rows
from unalike.learners.trees.forest import Forest, count_outputs, is_sound, make_constant


class BinnedRows:
    """All of it follows from the rows and the messages, so losing it changes no reply."""

    def __init__(self, client: Client, edges: Array) -> None:
        task = client.task
        self.edges, self.bins = (
            edges,
            find_spans(task).bin_rows(client.x.contiguous().numpy(), edges),
        )
        self.y, self.mass = client.y.double().numpy(), weigh_rows(client.people())
        self.weights = np.array(task.weights or [1.0] * (task.classes or 0), np.float64)
        self.scores = np.zeros((len(self.y), count_outputs(task)))
        self._forest, self.highest = make_constant([]), self.bins.max(0, initial=0)
        self._sums: Array = np.zeros(0)
        self._nodes: Array = np.zeros(0)
        self._above: Array = np.zeros(0)

    @classmethod
    def of(cls, client: Client, edges: Array) -> "BinnedRows":
        known = client.cache.get("rows")
        if known is None or not np.array_equal(known.edges, edges):
            if (
                edges.ndim != 2
                or len(edges) != len(find_spans(client.task).starts)
                or not edges.size
            ):
                raise malformed()
            known = client.cache["rows"] = cls(client, edges)
        return known

    def follow(self, forest: Forest) -> None:
        """Make `scores` those of this forest."""
        if not forest.starts_with(self._forest):
            self._forest, self.scores[:], self._sums = make_constant([]), 0, np.zeros(0)
        if len((new := forest.after(len(self._forest.size))).size):
            if not is_sound(new, self.bins.shape[1], self.scores.shape[1]):
                raise malformed()
            new.add_to(self.scores, self.bins)
            self._forest, self._sums = forest, np.zeros(0)

    def histograms(self, column: Array, left: Array, wanted: Array, offsets: Array) -> Array:
        """For each output's tree, as far as it has grown, those of the `wanted` nodes."""
        if not self._sums.size:
            self._sums = np.empty((*self.scores.shape[::-1], 3), np.int64)
            histogram.gradients(self.scores, self.y, self.weights, self.mass, self._sums)
        level, splits = column.shape[1].bit_length(), np.dstack([column, left])
        steps = 1
        if not level or not np.array_equal(splits[:, : splits.shape[1] >> 1], self._above):
            self._nodes, steps = np.zeros(self.scores.shape[::-1], np.uint16), level
        self._above, out = splits, np.zeros((*wanted.shape, offsets[-1], 3), np.int64)
        for k, nodes in enumerate(self._nodes):
            histogram.route(self.bins, nodes, column[k], left[k], steps)
            histogram.histograms(self.bins, self._sums[k], nodes, wanted[k], offsets, out[k])
        return out


def malformed() -> InputError:
    return InputError(
        "The coordinator's trees do not fit this client's columns. Check that both run the same "
        "version of unalike."
    )
