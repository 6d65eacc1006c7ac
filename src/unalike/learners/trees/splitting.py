"""The server's half of growing a tree: the best split of each node, from summed histograms."""

from typing import NamedTuple

import numpy as np
from numba import njit

from unalike.learners.trees.binning import MASS, MOST_BINS, ONE, Array

# Sorting categories by their own gradients flatters a split. As in LightGBM, a category needs some
# people to be sorted, and such a split pays a further penalty.
_CATEGORY_PEOPLE, _CATEGORY_PENALTY = 50, 10.0
_LEAST_HESSIAN, _LEAST_GAIN, _LARGEST_STEP = 1e-3, 1e-9, 5.0


class SplitRules(NamedTuple):
    """`offsets` are where each column's bins start, and then their total."""

    offsets: Array
    categorical: Array
    fewest: int
    penalty: float
    rate: float


class Tree(NamedTuple):
    """A heap. `column` is -1 at a leaf, and `left` is 1 for each bin that goes left."""

    column: Array
    left: Array
    value: Array
    gain: Array


@njit(cache=True)
def start_tree(depth: int) -> Tree:
    size = (2 << depth) - 1
    left = np.ones((size >> 1, MOST_BINS), np.uint8)
    return Tree(np.full(size, -1, np.int16), left, np.zeros(size), np.zeros(size))


@njit(cache=True)
def add_siblings(parents: Array, wanted: Array, built: Array) -> Array:
    """A level's histograms: those `built` for the `wanted` children, and the rest by difference."""
    whole = np.zeros((2 * len(parents), *parents.shape[1:]), np.int64)
    for pair in range(len(parents)):
        if wanted[pair] >= 0:
            side = (wanted[pair] + 1) & 1
            ours, theirs = whole[2 * pair + side].ravel(), whole[2 * pair + 1 - side].ravel()
            given, both = built[pair].ravel(), parents[pair].ravel()
            for at in range(len(given)):
                ours[at], theirs[at] = given[at], both[at] - given[at]
    return whole


@njit(cache=True)
def split_level(tree: Tree, level: Array, usable: Array, rules: SplitRules) -> Array:
    """Split the nodes whose histograms `level` has, on the `usable` columns.

    Returns the smaller child of each, which is the one to count next, or -1 where none is needed.
    """
    wanted, least = np.full(len(level), -1, np.int32), rules.fewest * MASS
    for place in range(len(level)):
        node, cells = len(level) - 1 + place, level[place]
        total = cells[: rules.offsets[1]].sum(0)
        if node == 0:
            tree.value[0] = _step(total, rules)
        if total[2] < 2 * least:
            continue
        best, chosen = _LEAST_GAIN, -1
        for column in usable:
            own = cells[rules.offsets[column] : rules.offsets[column + 1]]
            if rules.categorical[column]:
                gain = _split_category(own, total, rules, best, tree.left[node])
            else:
                gain = _split_number(own, total, rules, best, tree.left[node])
            if gain > best:
                best, chosen = gain, column
        if chosen < 0:
            continue
        own, side = cells[rules.offsets[chosen] : rules.offsets[chosen + 1]], np.zeros(3, np.int64)
        for at in range(len(own)):
            if tree.left[node, at]:
                for k in range(3):
                    side[k] += own[at, k]
        tree.column[node], tree.gain[node] = chosen, best
        tree.value[2 * node + 1] = _step(side, rules)
        tree.value[2 * node + 2] = _step(total - side, rules)
        if max(side[2], total[2] - side[2]) >= 2 * least:
            wanted[place] = 2 * node + 1 + (2 * side[2] > total[2])
    return wanted


@njit(cache=True)
def _step(sums: Array, rules: SplitRules) -> float:
    step = -sums[0] / max(sums[1] + rules.penalty * ONE, _LEAST_HESSIAN * ONE)
    if sums[1] < sums[2] * (ONE // MASS) / 2:
        # On a nearly flat loss, as where a class seems certain, Newton's step overshoots.
        step = min(max(step, -_LARGEST_STEP / rules.rate), _LARGEST_STEP / rules.rate)
    return rules.rate * step


@njit(cache=True, inline="always")
def _gain(g: int, h: int, mass: int, total: Array, fewest: int, penalty: float) -> float:
    """Twice the fall in the loss, to second order, if these sums go left. -1 if they may not."""
    rest_g, rest_h = total[0] - g, total[1] - h
    if min(mass, total[2] - mass) < fewest * MASS or min(h, rest_h) < _LEAST_HESSIAN * ONE:
        return -1.0
    penalty *= ONE
    after = float(g) ** 2 / (h + penalty) + float(rest_g) ** 2 / (rest_h + penalty)
    return (after - float(total[0]) ** 2 / (total[1] + penalty)) / ONE


@njit(cache=True)
def _split_number(cells: Array, total: Array, rules: SplitRules, best: float, left: Array) -> float:
    """The best gain, which is written to `left` if it beats `best`. Gaps try both sides."""
    found, gaps_left, found_mass = -1, False, 0
    for with_gaps in range(2 if cells[0, 2] else 1):
        g, h, mass = cells[0, 0] * with_gaps, cells[0, 1] * with_gaps, cells[0, 2] * with_gaps
        for at in range(1, len(cells)):
            if cells[at, 2]:
                g, h, mass = g + cells[at, 0], h + cells[at, 1], mass + cells[at, 2]
                gain = _gain(g, h, mass, total, rules.fewest, rules.penalty)
                if gain > best:
                    best, found, gaps_left, found_mass = gain, at, with_gaps == 1, mass
    if found >= 0:
        following = found + 1
        while following < len(cells) and not cells[following, 2]:
            following += 1
        left[:] = 0
        left[1 : (found + following + 1) // 2 if following < len(cells) else MOST_BINS] = 1
        left[0] = gaps_left if cells[0, 2] else 2 * found_mass > total[2]
    return best


@njit(cache=True)
def _split_category(
    cells: Array, total: Array, rules: SplitRules, best: float, left: Array
) -> float:
    """One value against the rest, or several that are alike. Unseen values go with the rest."""
    common = 0
    for at in range(len(cells)):
        common += cells[at, 2] >= _CATEGORY_PEOPLE * MASS
        gain = _gain(cells[at, 0], cells[at, 1], cells[at, 2], total, rules.fewest, rules.penalty)
        if gain > best:
            best, left[:] = gain, 0
            left[at] = 1
    if common < 4:
        return best
    order = np.flatnonzero(cells[:, 2] >= _CATEGORY_PEOPLE * MASS)
    ratios = cells[order, 0] / (cells[order, 1] + _CATEGORY_PENALTY * ONE)
    order = order[np.argsort(ratios, kind="mergesort")]
    for _ in range(2):
        g = h = mass = 0
        for count in range((common + 1) // 2):
            at = order[count]
            g, h, mass = g + cells[at, 0], h + cells[at, 1], mass + cells[at, 2]
            gain = _gain(g, h, mass, total, rules.fewest, rules.penalty + _CATEGORY_PENALTY)
            if gain > best:
                best, left[:] = gain, 0
                for at in order[: count + 1]:
                    left[at] = 1
        order = order[::-1].copy()
    return best
