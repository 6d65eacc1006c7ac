"""From a trainer's outputs to the scores and validation sums that every site reports."""

from dataclasses import dataclass

import numpy as np

from unalike.core.metrics import Array, Metric, validation_sums
from unalike.data.encoding.encoding import Target


@dataclass(frozen=True)
class Scorer:
    """`outputs` are logits, or one column of standardised numbers. `y` is encoded."""

    metric: Metric
    target: Target

    def score(self, outputs: Array, y: Array) -> float | None:
        return self.metric.score(*self._decode(outputs, y))

    def sums(self, outputs: Array, y: Array) -> Array:
        if self.target.classes:
            known, losses = y >= 0, -_log_softmax(outputs)[np.arange(len(y)), y]
        else:
            known, losses = np.ones(len(y), bool), 0.5 * (outputs[:, 0] - y) ** 2
        return validation_sums(self.metric, known, losses, *self._decode(outputs, y), all_rows=True)

    def _decode(self, outputs: Array, y: Array) -> tuple[Array, Array]:
        if self.target.classes:
            return np.exp(_log_softmax(outputs)).astype(np.float32), y
        return outputs[:, 0] * self.target.scale, y.astype(np.float64) * self.target.scale


def _log_softmax(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
