"""A tensor whose rows are mostly zero, as the other rows and their positions. Nothing is lost."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from unalike.aggregation.compression.bits import DecodeError
from unalike.core.messages import Tensors

ROWS = "@rows."
"""Followed by a tensor's name, it names the positions of the rows that travel under that name."""

_IN_THE_HEADER = 128


def pack_rows(tensors: Tensors) -> Tensors:
    """A tensor that would be no shorter stays whole."""
    found = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.dim() == 0 or tensor.nbytes <= _IN_THE_HEADER:
            continue
        width = tensor.numel() // len(tensor)
        rows = np.unique(np.flatnonzero((tensor != 0).numpy()) // width).astype(np.int32)
        size = len(rows) * width * tensor.itemsize + rows.nbytes + _IN_THE_HEADER + len(name)
        if size < tensor.nbytes:
            positions = torch.from_numpy(rows)
            found |= {name: tensor.index_select(0, positions), ROWS + name: positions}
    return found


def unpack_rows(tensors: Tensors, like: Mapping[str, Tensor]) -> Tensors:
    """Raises DecodeError for what `pack_rows` cannot have given."""
    found = {name: tensor for name, tensor in tensors.items() if not name.startswith(ROWS)}
    for key in tensors.keys() - found.keys():
        name, positions = key.removeprefix(ROWS), tensors[key]
        if name not in found or name not in like or not like[name].dim():
            raise DecodeError("it has positions of no declared rows")
        rows, whole = found[name], like[name]
        if positions.dtype != torch.int32 or positions.dim() != 1:
            raise DecodeError("its positions are not a list of int32")
        if rows.dtype != whole.dtype or rows.shape != (len(positions), *whole.shape[1:]):
            raise DecodeError("its rows are not as declared, or not one for each position")
        places = positions.numpy().astype(np.int64)
        if (np.diff(places, prepend=-1, append=len(whole)) <= 0).any():
            raise DecodeError("its positions are out of order or out of range")
        found[name] = whole.new_zeros(whole.shape).index_copy_(0, torch.from_numpy(places), rows)
    return found
