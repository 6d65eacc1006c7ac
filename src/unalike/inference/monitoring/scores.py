"""A model's scores on new rows, and whether they are below its scores on its test rows."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtr

from unalike.core.calibration import Calibration, Labelled, measure_calibration
from unalike.core.metrics import Array, Metric
from unalike.study.evaluation.paired import Gain, Sample, of_terms

_Z, _SMALLEST_FALL = 1.96, 0.01


def measure_score(metric: Metric, predicted: Array, sample: Sample) -> Gain | None:
    """The score with its variance. None where it is undefined."""
    if (score := metric.score(predicted, sample.y)) is None:
        return None
    scale = 1 / (2 * score or 1) if metric.root else 1
    terms = [scale * own for own in metric.terms(predicted, sample.y)]
    return of_terms(score, terms, sample, metric)


def calibrate(predicted: Array, sample: Sample, least: int) -> Calibration | None:
    """For a number, only its mean as predicted and as observed. None for too few people."""
    rows = Labelled(predicted, sample.y, sample.people)
    if predicted.ndim == 2:
        return measure_calibration([rows], least)[0]
    if (people := rows.count_people()) < least or not np.isfinite(predicted).all():
        return None
    means = {"predicted": float(predicted.mean()), "observed": float(sample.y.mean())}
    return {"rows": len(predicted), "people": people, **means}


def weigh_fall(
    metric: Metric, now: Gain, before: float, interval: Sequence[float] | None, times: float
) -> float:
    """The one-sided p of so large a fall, where there are `times` as many people as at training.

    A few test rows that all went well show too little spread. So each sample's variance is at
    least what the other's would be at its size.
    """
    fall = metric.sign * (before - now.value)
    if now.variance is None or fall <= _SMALLEST_FALL * abs(before):
        return 1.0
    ours = now.variance + now.adjustment
    theirs = ((interval[1] - interval[0]) / (2 * _Z)) ** 2 if interval else 0.0
    error = math.sqrt(max(ours, theirs / times) + max(theirs, ours * times))
    return float(stdtr(now.degrees, -fall / error)) if error else 0.0
