"""A run's metrics without PyTorch. The tests hold them to those that the other sites use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from unalike.core.errors import InputError, quoted
from unalike.deploy.light.trainer import Array


def _auc(chances: Array, y: Array) -> float | None:
    positive, negative = chances[y == 1, 1], np.sort(chances[y != 1, 1])
    if not len(positive) or not len(negative):
        return None
    twice = negative.searchsorted(positive, "left") + negative.searchsorted(positive, "right")
    return twice.mean() / (2 * len(negative))


def _balanced(chances: Array, y: Array) -> Any:
    return np.mean([np.mean(chances[y == own].argmax(1) == own) for own in np.unique(y)])


def _f1(chances: Array, y: Array) -> Any:
    guess, two = chances.argmax(1), chances.shape[1] == 2
    if two and not (y == 1).any():
        return None
    pairs = [(guess == own, y == own) for own in ([1] if two else np.union1d(y, guess))]
    return np.mean([2 * (said & real).sum() / (said.sum() + real.sum()) for said, real in pairs])


def _log_loss(chances: Array, y: Array) -> Any:
    chance = np.where(y >= 0, chances[np.arange(len(y)), y], 0).astype(np.float64)
    return -np.log(np.maximum(chance, np.finfo(np.float64).eps)).mean()


_METRICS: dict[str, Any] = {
    "auc": _auc,
    "accuracy": lambda chances, y: np.mean(chances.argmax(1) == y),
    "balanced-accuracy": _balanced,
    "f1": _f1,
    "log-loss": _log_loss,
    "rmse": lambda numbers, y: np.sqrt(np.mean((numbers - y) ** 2)),
    "mae": lambda numbers, y: np.mean(np.abs(numbers - y)),
}


@dataclass(frozen=True)
class Scorer:
    """`target` is the encoding's."""

    metric: str
    target: Mapping[str, Any]

    @classmethod
    def of(cls, metric: str | None, target: Mapping[str, Any]) -> "Scorer":
        usual = {0: "rmse", 2: "auc"}.get(len(target["classes"] or ()), "accuracy")
        if (metric := metric or usual) not in _METRICS:
            raise InputError(f"This site has no metric {quoted(metric)}. Upgrade unalike.")
        return cls(metric, target)

    @property
    def sign(self) -> int:
        return -1 if self.metric in ("log-loss", "rmse", "mae") else 1

    def score(self, outputs: Array, y: Array) -> float | None:
        if not len(y) or not np.isfinite(outputs).all():
            return None
        if self.target["classes"]:
            predicted = np.exp(_logarithms(outputs)).astype(np.float32)
        else:
            scale = self.target["scale"]
            predicted, y = outputs[:, 0] * scale, y.astype(np.float64) * scale
        found = _METRICS[self.metric](predicted, y)
        return None if found is None else float(found)

    def sums(self, outputs: Array, y: Array) -> Array:
        """Rows, loss times rows, rows that have a score, and score times rows.

        All rows count, or the difference from their number would be a count of rare labels.
        """
        if self.target["classes"]:
            # A label outside the classes is wrong under any model, and has no loss.
            losses = -_logarithms(outputs)[np.arange(len(y)), y][y >= 0]
        else:
            losses = 0.5 * (outputs[:, 0] - y) ** 2
        score = self.score(outputs, y)
        scored = 0 if score is None else len(y)
        rows, loss = (len(y), losses.sum() * len(y) / len(losses)) if len(losses) else (0, 0)
        return np.array([rows, loss, scored, scored * (score or 0)], np.float64)


def _logarithms(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
