"""A training's log, without what it says of every client in every round."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unalike.core.metrics import Array

_EVENTS = ("ledger", "late", "lost", "screened", "offline", "outvoted")


class Round(NamedTuple):
    """`seconds` and `bytes` are totals so far. `loss` is on training rows."""

    number: int
    seconds: float
    bytes: int
    loss: float | None
    score: float | None
    validation_loss: float | None
    test: float | None
    screened: int
    failed: int


@dataclass
class Log:
    """By round and client, `drift` has a length and a cosine, and `features` has x, y, label.

    Those are means. The single rows that earlier releases logged as "features" are never read.
    `ledger` is the log's path, if it has more to say of clients than that all answered.
    """

    name: str
    course: Mapping[str, Any]
    rounds: list[Round] = field(default_factory=list)
    drift: dict[int, dict[str, tuple[float | None, float | None]]] = field(default_factory=dict)
    features: dict[int, dict[str, Array]] = field(default_factory=dict)
    ledger: Path | None = None

    def having(self, key: str) -> list[Round]:
        return [own for own in self.rounds if getattr(own, key) is not None]


def read_log(name: str, course: Mapping[str, Any], path: Path) -> Log:
    """A line at a time: with many clients, a log can be larger than the memory."""
    log, seconds, sent = Log(name, course), 0.0, 0
    with path.open("rb") as file:
        for line in map(json.loads, file):
            number, validation = int(line["round"]), line.get("validation", {})
            seconds += line["seconds"]
            sent += line["bytes_up"] + line["bytes_down"]
            log.rounds.append(
                Round(
                    number,
                    seconds,
                    sent,
                    loss=_finite(line.get("loss")),
                    score=_finite(validation.get("score")),
                    validation_loss=_finite(validation.get("loss")),
                    test=_finite(line.get("test")),
                    screened=len(line["screened"]),
                    failed=int(validation.get("failed", 0)),
                )
            )
            if any(map(line.get, _EVENTS)):
                log.ledger = path
            if drift := line.get("drift"):
                log.drift[number] = {c: (_finite(a), _finite(b)) for c, (a, b) in drift.items()}
            points = {
                client: np.array(rows, float).reshape(len(rows), 3)
                for client, rows in line.get("feature_means", {}).items()
            }
            if points and all(np.isfinite(own).all() for own in points.values()):
                log.features[number] = points
    return log


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and np.isfinite(value) else None
