"""The few numbers by which rows are compared. Both halves derive it from the encoding and seed."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from unalike.core.seeds import stream
from unalike.data.encoding.encoding import Encoding, TableInputs
from unalike.data.table.parsing import Floats
from unalike.inspection.suspects import Slots

_WIDEST = 128
_PROJECTED = 64
_SIDE = 7
_CLIP = 4


class RowProjection:
    """A row's `linear` values: a coarse copy of an image, a narrow row, or a wide one's projection.

    Means of those cannot show added noise or another spread. So a row's traits, `size` in all, are
    those values and then an image's roughness, or how far each quantity is from its mean.
    """

    def __init__(self, encoding: Encoding, seed: int) -> None:
        self.encoding, self.seed = encoding, seed
        features, shape = encoding.features, encoding.features.shape
        self.table = features if isinstance(features, TableInputs) else None
        planar = len(shape) == 3 or (len(shape) == 2 and getattr(features, "pixel_max", None))
        self.images = bool(planar) and min(shape[-2:]) > 4 and math.prod(shape[:-2]) <= 4
        self.linear, self.projection = math.prod(shape), None
        if self.images:
            self.grid = [min(side, _SIDE) for side in shape[-2:]]
            self.linear = math.prod([*shape[:-2], *self.grid])
        elif self.linear > _WIDEST:
            draw = stream(seed, "inspect", "projection")
            self.projection = torch.from_numpy(draw.standard_normal((self.linear, _PROJECTED)))
            self.linear = _PROJECTED
        self.measured = [] if self.images else list(range(self.linear))
        if self.table and self.projection is None:
            self.measured = self.table.measured
        self.width = self.linear + self.images
        self.size = self.width + len(self.measured)
        self.kind = "table" if self.table else "images" if self.images else "array"
        self.slots = Slots(self.table, encoding.task.outputs) if self.table else None

    def values(self, x: Tensor) -> Floats:
        """(rows, `width`), in the inputs' own scale."""
        if self.images:
            planes = x.reshape(len(x), -1, *x.shape[-2:])
            rough = sum(planes.diff(dim=axis).abs_().mean((1, 2, 3)) for axis in (2, 3))
            coarse = adaptive_avg_pool2d(planes, (self.grid[0], self.grid[1])).flatten(1)
            return np.column_stack([coarse.numpy(), np.asarray(rough)]).astype(np.float64)
        flat = x.flatten(1).double()
        return (flat if self.projection is None else flat @ self.projection).numpy()

    def traits(self, values: Floats, centre: Floats, scale: Floats) -> Floats:
        """(rows, `size`). Clipped, so that one wild cell is not taken for a shift."""
        standard = ((values - centre) / scale).clip(-_CLIP, _CLIP)
        return np.concatenate([standard, np.abs(standard[:, self.measured])], axis=1)
