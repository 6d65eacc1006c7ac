"""The questions of an inspection, and all that a reply to each may hold.

| op        | Channel   | Holds, of training rows only                                  | Reduced |
|-----------|-----------|---------------------------------------------------------------|---------|
| `totals`  | `totals`  | rows by class or on a fine grid; the sums of inputs           | sum     |
| `moments` | `labels`  | rows by class or bin; a numeric target's mean and spread      | each    |
|           | `moments` | sums of products of inputs and targets                        | sum     |
|           | `columns` | targets by each column's bins; counts of repeats and of rises | sum     |
| `gaps`    | `gaps`    | five numbers for each of `TESTS`; a distance                  | each    |
|           | `moved`   | the squares of each input's mean residual                     | sum     |

Nothing about single inputs travels on an `each` channel.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from unalike.core.channels import Channel, Channels
from unalike.core.messages import Message, Tensors
from unalike.inspection.projection import RowProjection
from unalike.inspection.shifts import FIGURES, TESTS, Arrays
from unalike.inspection.suspects import SERIAL_COUNTS

GRID = np.sinh(np.linspace(-8, 8, 2048)) / 20
"""Where a standardised target is counted. Steps grow with the distance, to suit long tails."""


def to_tensors(arrays: Mapping[str, Any]) -> Tensors:
    return {name: torch.from_numpy(np.array(a, np.float64)) for name, a in arrays.items()}


def to_arrays(tensors: Tensors) -> Arrays:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def declare_channels(view: RowProjection, op: str, message: Message) -> Channels:
    """What may be sent in reply to this question."""
    classes = len(view.encoding.classes or [])
    if op == "totals":
        sums = dict.fromkeys(("first", "second"), (view.width,))
        return {op: Channel(_like(rows=(), targets=(classes or len(GRID),), **sums), "sum")}
    if op == "gaps":
        return {
            op: Channel(_like(tests=(len(TESTS), len(FIGURES)), wasserstein=()), "each"),
            "moved": Channel(_like(squares=(view.size,)), "sum"),
        }
    question, size, linear = message["question"], view.size, view.linear
    outputs = len(question["kept"]) if classes else 1
    terms = outputs if classes else len(question["knots"]) + 2
    moments = _like(
        traits=(size, size),
        between=(size, size),
        terms=(terms, terms),
        both=(terms, size),
        own_terms=(terms, terms),
        own_both=(terms, linear),
        inputs=(linear, linear),
        slopes=(linear, outputs),
    )
    labels = _like(counts=(classes or len(question["edges"]) + 1,), moments=(0 if classes else 2,))
    declared = {op: Channel(moments, "sum"), "labels": Channel(labels, "each")}
    if slots := view.slots:
        serial = (len(SERIAL_COUNTS), len(slots.numbers))
        like = _like(rows=(slots.count,), sums=(slots.count, outputs), squares=(), serial=serial)
        declared["columns"] = Channel(like, "sum")
    return declared


def _like(**shapes: tuple[int, ...]) -> Tensors:
    return {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
