"""A client's half of growing a tree: gradients as integers, and their sums by node and bin.

Integers add exactly, so histograms are the same in any order, under masks, and however the rows are
dealt to clients. A growing tree is a heap: node `n` has the children `2n + 1` and `2n + 2`.
"""

import math

import numpy as np
from numba import njit

from unalike.learners.trees.binning import Array

ONE = 1 << 20
"""A gradient or a Hessian of 1."""
_LARGEST = 1e3


@njit(cache=True)
def gradients(scores: Array, y: Array, weights: Array, mass: Array, out: Array) -> float:
    """Fill `out` with (gradient, Hessian, mass) by output and row. Returns the summed loss.

    `weights` has one for each class, and none for a number.
    """
    outputs, total = scores.shape[1], 0.0
    chances = np.empty(outputs)
    for row in range(len(scores)):
        if len(weights) == 0:
            miss = scores[row, 0] - y[row]
            total += 0.5 * miss * miss
            out[0, row, 0] = round(min(max(miss, -_LARGEST), _LARGEST) * ONE)
            out[0, row, 1], out[0, row, 2] = ONE, mass[row]
            continue
        label = int(y[row])
        weight = weights[label]
        if outputs == 1:
            chance = 1 / (1 + math.exp(-scores[row, 0]))
            total -= weight * math.log(max(chance if label else 1 - chance, 1e-15))
            out[0, row, 0] = round(weight * (chance - label) * ONE)
            out[0, row, 1], out[0, row, 2] = round(weight * chance * (1 - chance) * ONE), mass[row]
            continue
        top, whole = scores[row].max(), 0.0
        for k in range(outputs):
            chances[k] = math.exp(scores[row, k] - top)
            whole += chances[k]
        total -= weight * math.log(max(chances[label] / whole, 1e-15))
        for k in range(outputs):
            chance = chances[k] / whole
            out[k, row, 0] = round(weight * (chance - (k == label)) * ONE)
            # Friedman's factor, since the classes' trees all move at once.
            curvature = chance * (1 - chance) * outputs / (outputs - 1)
            out[k, row, 1], out[k, row, 2] = round(weight * curvature * ONE), mass[row]
    return total


@njit(cache=True)
def route(bins: Array, nodes: Array, column: Array, left: Array, levels: int) -> None:
    """Move each row so many `levels` down. Below a leaf, it goes left."""
    for _ in range(levels):
        for row in range(len(bins)):
            node = nodes[row]
            nodes[row] = 2 * node + 2 - left[node, bins[row, max(column[node], 0)]]


@njit(cache=True)
def histograms(
    bins: Array, sums: Array, nodes: Array, wanted: Array, offsets: Array, out: Array
) -> None:
    """Add to `out[i]` the `sums` of the rows in the node `wanted[i]`, unless that is -1."""
    count = len(wanted)
    slots = np.full(4 * count, count, np.int32)
    for slot in range(count):
        if wanted[slot] >= 0:
            slots[wanted[slot]] = slot
    # Rows are sorted by node, so that one histogram at a time is in the processor's cache.
    ends = np.zeros(count + 2, np.int64)
    for row in range(len(bins)):
        ends[slots[nodes[row]] + 2 if slots[nodes[row]] < count else 0] += 1
    ends[0] = 0
    ends[1:] = np.cumsum(ends[1:])
    order = np.empty(len(bins), np.uint32)
    for row in range(len(bins)):
        place = slots[nodes[row]] + 1
        order[ends[place]] = row
        ends[place] += 1
    starts = (3 * offsets).astype(np.uint64)
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)
    for slot in range(count):
        flat = out[slot].reshape(-1)
        for row in order[ends[slot] : ends[slot + 1]]:
            gradient, hessian, mass = sums[row, 0], sums[row, 1], sums[row, 2]
            for column in range(bins.shape[1]):
                # Unsigned, which spares the check for a negative index.
                at = starts[column] + three * np.uint64(bins[row, column])
                flat[at] += gradient
                flat[at + one] += hessian
                flat[at + two] += mass
