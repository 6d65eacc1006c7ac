"""Planted feature and concept shift. Client `i` is in group `i mod groups`; group 0 is as it was.

Shifts act on encoded rows, in place, and on all splits of a client alike.
"""

import math
from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from unalike.core.errors import InputError, quoted
from unalike.core.seeds import stream
from unalike.data.config.settings import FEATURE_SHIFTS, Partition
from unalike.data.encoding.encoding import ArrayInputs, Encoding, Number
from unalike.data.rows import SPLITS, Rows

_STRENGTH = {"noise": 0.5, "brightness": 0.5, "offset": 1.0}
_GROUPS = {"rotation": 4, "permuted-labels": 2, "reversed-labels": 5}
_BLOCK = 1 << 21
_Key = tuple[int | str, ...]
_Change = Callable[[Tensor, int, _Key], Tensor]
"""From some rows, their group and a key for their random stream, to the shifted rows."""


def plant(partition: Partition | None, rows: Rows, encoding: Encoding, seed: int) -> None:
    if partition is None or (shift := partition.planted) is None:
        return
    clients = len(rows.names)
    groups = partition.groups or min(_GROUPS.get(shift, clients), clients)
    if not 2 <= groups <= clients:
        raise InputError(
            f"data.partition: {quoted(shift)} needs two groups or more, and a client for each. "
            f"Raise clients from {clients}, or lower groups."
        )
    if shift in FEATURE_SHIFTS:
        change = _move_inputs(shift, partition.strength, groups, rows, encoding, seed)
    else:
        change = _relabel(shift, groups, rows, encoding, seed)
    values = rows.x if shift in FEATURE_SHIFTS else rows.y
    step = max(1, _BLOCK // values[0].numel())
    for (client, name), split in product(enumerate(rows.names), SPLITS):
        if group := client % groups:
            own = values[rows.span(client, split)]
            for start in range(0, len(own), step):
                block = own[start : start + step]
                block[:] = change(block, group, (seed, "shift", name, split, start))


def _move_inputs(
    shift: str, strength: float | None, groups: int, rows: Rows, encoding: Encoding, seed: int
) -> _Change:
    """The last group gets the whole `strength`, and the others even steps up to it."""
    features = encoding.features
    usual = _STRENGTH.get(shift, 360 * (groups - 1) / groups)
    step = (strength or usual) / (groups - 1)
    pixels = isinstance(features, ArrayInputs) and bool(features.pixel_max)
    if shift in ("rotation", "brightness") and not (pixels and len(features.shape) in (2, 3)):
        raise InputError(
            f"data.partition: {quoted(shift)} is for images, and this data has none. "
            'Use "noise" or "offset".'
        )
    low, high = features.span if isinstance(features, ArrayInputs) else (0, 0)
    units = high - low if pixels else _measure_units(shift, rows, encoding)

    def change(x: Tensor, group: int, key: _Key) -> Tensor:
        if shift == "rotation":
            return _rotate(x - low, group * step) + low
        if shift == "noise":
            moves = torch.from_numpy(stream(*key).standard_normal(x.shape, np.float32))
        elif shift == "offset":
            moves = torch.from_numpy(stream(seed, "shift", group).choice([-1, 1], x.shape[1:]))
        else:
            moves = torch.ones(())
        moved = x + moves.to(x.dtype) * units * (group * step)
        for column, at in [] if isinstance(features, ArrayInputs) else features.placed:
            if isinstance(column, Number) and column.indicator:  # What is missing stays so.
                moved[x[:, at.start + 1] == 1, at.start] = 0
        return moved.clamp_(low, high) if pixels else moved

    return change


def _measure_units(shift: str, rows: Rows, encoding: Encoding) -> Tensor:
    """Each input's spread in training rows; or 0 for a mark, which is no measurement."""
    if isinstance(encoding.features, ArrayInputs):
        return rows.x[: rows.bounds[0, -1]].std(0, correction=0)
    if not (measured := encoding.features.measured):
        raise InputError(
            f"data.partition: {quoted(shift)} moves numbers, and no input is one. Remove it."
        )
    return rows.x.new_zeros(rows.x.shape[1]).index_fill_(0, torch.tensor(measured), 1)


def _rotate(x: Tensor, degrees: float) -> Tensor:
    """Anticlockwise about the centre. What comes in from outside the frame is 0."""
    height, width = x.shape[-2:]
    if degrees % (90 if height == width else 180) == 0:
        return x.rot90(round(degrees / 90), (-2, -1))
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    turn = x.new_tensor([[[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]])
    planes = x.reshape(1, -1, height, width)
    grid = affine_grid(turn, list(planes.shape), align_corners=False)
    return grid_sample(planes, grid, align_corners=False).reshape(x.shape)


def _relabel(shift: str, groups: int, rows: Rows, encoding: Encoding, seed: int) -> _Change:
    classes = len(encoding.classes or [])
    if shift == "permuted-labels" and groups > classes:
        raise InputError(
            f'data.partition: "permuted-labels" needs a class for each of {groups} groups, and the '
            f'target has {classes or "none"}. Lower groups, or use "reversed-labels".'
        )
    ring = torch.from_numpy(stream(seed, "shift", "ring").permutation(classes))
    pool = rows.y[: rows.bounds[0, -1]].clone()

    def change(y: Tensor, group: int, key: _Key) -> Tensor:
        if shift == "permuted-labels":
            # Steps round one ring, so that no two groups agree on any class.
            return torch.where(y < 0, y, ring[(ring.argsort()[y] + group) % classes])
        if group < groups - 1:
            return y
        if shift == "random-labels":
            return pool[torch.from_numpy(stream(*key).integers(len(pool), size=len(y)))]
        return torch.where(y < 0, y, classes - 1 - y) if classes else -y

    return change
