"""Attribute inference: which of two values does a row have, given its label and all the rest?

A model that has learned anything answers better than chance for any row. Only the excess on its
training rows, over held-out ones, is owed to their being in the training.
"""

import math
from typing import Any

import numpy as np
import torch

from unalike.auditing.intervals import gap
from unalike.auditing.matched_rows import FEWEST, MatchedRows
from unalike.auditing.targets import AttackTarget
from unalike.data.encoding.encoding import Encoding, TableInputs

_MOST_COLUMNS, _MOST_PAIRS, _MOST_VALUES = 32, 2000, 1 << 24


def attributes(
    subject: AttackTarget,
    pairs: MatchedRows,
    encoding: Encoding,
    draw: np.random.Generator,
    miss: float,
) -> list[dict[str, Any]]:
    """For each column, the largest excess first. The intervals hold together. Images have none."""
    if not (columns := _columns(encoding)[:_MOST_COLUMNS]):
        return []
    size = 2 * (1 + len(columns)) * math.prod(encoding.task.shape)
    pairs = pairs.first(min(_MOST_PAIRS, max(_MOST_VALUES // size, FEWEST)))
    x = pairs.x
    # Members and held-out rows get their wrong values from the same rows.
    donors = x[draw.integers(len(x), size=len(x)), draw.integers(2, size=len(x))].unsqueeze(1)
    versions = x.unsqueeze(2).repeat(1, 1, 1 + len(columns), 1)
    for number, (_, place) in enumerate(columns, 1):
        versions[:, :, number, place] = donors[:, :, place]
    fits, found = pairs.fits(subject, versions), []
    for number, (name, _) in enumerate(columns, 1):
        asked = torch.any(versions[:, :, number] != x, dim=2).numpy()
        if asked.sum(0).min() < FEWEST:
            continue
        lead = fits[:, :, 0] - fits[:, :, number]
        right = np.where(lead == 0, draw.random(lead.shape) < 0.5, lead > 0)
        members, others = (right[asked[:, side], side] for side in (0, 1))
        excess, interval = gap(members, others, miss / len(columns))
        shares = {"members": float(members.mean()), "held_out": float(others.mean())}
        found.append({"column": name, **shares, "excess": excess, "excess_interval": interval})
    return sorted(found, key=lambda own: -own["excess"])


def _columns(encoding: Encoding) -> list[tuple[str, slice]]:
    if isinstance(features := encoding.features, TableInputs):
        return [(column.name, place) for column, place in features.placed]
    count = features.shape[0] if len(features.shape) == 1 else 0
    return [(f"input {i}", slice(i, i + 1)) for i in range(count)]
