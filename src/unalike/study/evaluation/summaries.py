"""Clients' scores in a few numbers. Undefined scores are skipped, and counted."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from unalike.core.metrics import Metric


def weighted(scores: Sequence[float | None], rows: Sequence[int]) -> float | None:
    pairs = [(score, count) for score, count in zip(scores, rows) if score is not None]
    return sum(v * n for v, n in pairs) / sum(n for _, n in pairs) if pairs else None


def spread(scores: Sequence[float | None], rows: Sequence[int], metric: Metric) -> dict[str, Any]:
    known = [score for score in scores if score is not None]
    worst = sorted(known, reverse=not metric.higher_is_better)[: math.ceil(len(known) / 10)]
    return {
        "mean": float(np.mean(known)) if known else None,
        "weighted": weighted(scores, rows),
        "worst": worst[0] if known else None,
        "worst_tenth": float(np.mean(worst)) if known else None,
        "std": float(np.std(known)) if known else None,
        "undefined": len(scores) - len(known),
    }
