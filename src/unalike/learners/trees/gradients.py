"""Each row's gradient and Hessian under the task's loss, as integers, which add exactly."""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from unalike.core.outcomes import outcomes_of
from unalike.core.task import Task
from unalike.learners.trees.binning import ONE, Array

NUMBER, CLASS, COUNT, SURVIVAL = range(4)
_KINDS = {"regression": NUMBER, "classification": CLASS, "count": COUNT, "survival": SURVIVAL}
_LARGEST, _WIDEST = 1e3, 50.0
_TIE, _TIME, _STRATUM = range(3)


class Targets(NamedTuple):
    """Rows' outcomes, for compiled code. `weights` are the case's and the class's in one.

    A count's `exposure` is its expected count at a score of 0. For survival, `values` are the
    events, `order` runs through each stratum from its latest time, and `opens` says whether a row
    in that order starts a new time or stratum.
    """

    kind: int
    values: Array
    weights: Array
    exposure: Array
    order: Array
    opens: Array


def read_targets(task: Task, y: Array, strata: Array | None = None) -> Targets:
    values, weights, exposure, events = outcomes_of(y)
    weights, order, opens = weights / task.loss_unit, np.zeros(0, np.int64), np.zeros(0, np.int64)
    if task.weights:
        weights = weights * np.take(task.weights, values.astype(np.int64))
    if task.outcome == "survival":
        strata = np.zeros(len(y)) if strata is None else strata
        order = np.lexsort((-values, strata))
        time, stratum = (np.diff(own[order], prepend=np.nan) != 0 for own in (values, strata))
        values, opens = events, np.where(stratum, _STRATUM, np.where(time, _TIME, _TIE))
    return Targets(_KINDS[task.kind], values.copy(), weights, exposure * task.rate, order, opens)


@njit(cache=True)
def gradients(scores: Array, targets: Targets, mass: Array, out: Array) -> float:
    """Fill `out` with (gradient, Hessian, mass) by output and row. Returns the summed loss.

    Rows without mass have no say.
    """
    outputs, total, y, exposure = scores.shape[1], 0.0, targets.values, targets.exposure
    chances = np.empty(outputs)
    if targets.kind == SURVIVAL:
        exposure, total = _sum_hazards(scores[:, 0], targets, mass)
    for row in range(len(scores)):
        if not mass[row]:
            out[:, row] = 0
            continue
        weight = targets.weights[row]
        out[:, row, 2] = mass[row]
        if targets.kind == NUMBER:
            miss = scores[row, 0] - y[row]
            total += 0.5 * miss * miss * weight
            out[0, row, 0] = round(min(max(miss, -_LARGEST), _LARGEST) * weight * ONE)
            out[0, row, 1] = round(weight * ONE)
        elif targets.kind != CLASS:
            expected = exposure[row] * _exp(scores[row, 0])
            if targets.kind == COUNT:
                total += weight * (expected - y[row] + y[row] * math.log(max(y[row], 1) / expected))
            # With this for the Hessian, a leaf's step is near log(seen / expected), and within 2.
            # Newton's own is the ratio itself, which overshoots.
            curvature = (expected + y[row]) / 2
            weight = min(weight, _LARGEST**2 / max(curvature, 1e-9))
            out[0, row, 0] = round(weight * (expected - y[row]) * ONE)
            out[0, row, 1] = round(weight * curvature * ONE)
        elif outputs == 1:
            label, chance = int(y[row]), 1 / (1 + math.exp(-scores[row, 0]))
            total -= weight * math.log(max(chance if label else 1 - chance, 1e-15))
            out[0, row, 0] = round(weight * (chance - label) * ONE)
            out[0, row, 1] = round(weight * chance * (1 - chance) * ONE)
        else:
            label, top, whole = int(y[row]), scores[row].max(), 0.0
            for k in range(outputs):
                chances[k] = math.exp(scores[row, k] - top)
                whole += chances[k]
            total -= weight * math.log(max(chances[label] / whole, 1e-15))
            for k in range(outputs):
                chance = chances[k] / whole
                out[k, row, 0] = round(weight * (chance - (k == label)) * ONE)
                # Friedman's factor, since the classes' trees all move at once.
                curvature = chance * (1 - chance) * outputs / (outputs - 1)
                out[k, row, 1] = round(weight * curvature * ONE)
    return total


@njit(cache=True, inline="always")
def _exp(score: float) -> float:
    return math.exp(min(max(score, -_WIDEST), _WIDEST))


@njit(cache=True)
def _sum_hazards(scores: Array, targets: Targets, mass: Array) -> tuple[Array, float]:
    """Breslow's baseline hazard up to each row's time, and minus the log partial likelihood.

    With that hazard as its exposure, an event has the gradient of a count.
    """
    order, opens, size = targets.order, targets.opens, len(scores)
    at_risk, total, running = np.zeros(size), 0.0, 0.0
    for at in range(size):
        running = 0.0 if opens[at] == _STRATUM else running
        running += targets.weights[order[at]] * _exp(scores[order[at]]) * (mass[order[at]] > 0)
        at_risk[at] = running
    hazards, running, last = np.zeros(size), 0.0, size - 1
    for at in range(size - 1, -1, -1):
        row = order[at]
        if mass[row] and targets.values[row]:
            weight = targets.weights[row]
            running += weight / at_risk[last]
            total += weight * math.log(at_risk[last] / (weight * _exp(scores[row])))
        if opens[at] != _TIE:
            for tied in range(at, last + 1):
                hazards[order[tied]] = running
            running, last = 0.0 if opens[at] == _STRATUM else running, at - 1
    return hazards, total
