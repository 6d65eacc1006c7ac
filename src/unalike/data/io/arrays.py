"""Arrays, tensors and data sets that users bring: checked, and never rescaled unless pixels."""

from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from unalike.core.errors import InputError

Array = NDArray[Any]


def as_array(given: object, source: str) -> Array:
    """Anything array-like as an array of rows, without a copy where none is needed."""
    if isinstance(given, Tensor):
        tensor = given.to_dense()
        given = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError):
        raise InputError(f"{source} has rows of unlike shapes. Give them one shape.") from None
    if array.ndim == 0:
        raise InputError(f"{source} is a {type(given).__name__}. Give a dense array of rows.")
    return array


def as_inputs(given: object, source: str) -> Array:
    """`as_array` for inputs, which must be finite numbers. A row of one number has shape (1,)."""
    array = as_array(given, source)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{source} holds {array.dtype.name}, not numbers. Give categories and missing values "
            "in a data frame, with data.target."
        )
    if 0 in array.shape[1:]:
        raise InputError(f"{source} has shape {array.shape}, so its rows are empty. Give inputs.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        place = np.unravel_index(np.isfinite(array).argmin(), array.shape)
        raise InputError(
            f"{source}[{', '.join(map(str, place))}] is {array[place]}. Fill it in, or give a "
            "data frame, where values may be missing."
        )
    return array[:, None] if array.ndim == 1 else array


def is_pixels(x: Array) -> bool:
    return x.dtype == np.uint8 and x.ndim > 2


def from_dataset(dataset: Dataset[Any], place: str) -> tuple[Array, Array | None]:
    """Every item's input, and its target if items are pairs. Each item is drawn once."""
    if isinstance(dataset, IterableDataset):
        items = list(dataset)
    elif isinstance(dataset, Sized):
        items = [dataset[index] for index in range(len(dataset))]
    else:
        raise InputError(f"{place} is a Dataset without a length. Give it __len__.")
    rows = [item if isinstance(item, tuple | list) else (item,) for item in items]
    if not rows or {len(row) for row in rows} not in ({1}, {2}) or isinstance(rows[0][0], dict):
        raise InputError(f"{place} is a Dataset without (x, y) items. Make each item such a pair.")
    x, *y = (as_array([_plain(part) for part in parts], place) for parts in zip(*rows))
    return x, y[0] if y else None


def _plain(part: Any) -> Any:
    if isinstance(part, Tensor):
        return as_array(part[None], "an item")[0]
    if hasattr(part, "getbands"):  # A PIL image, whose channels come last.
        return np.atleast_3d(np.asarray(part)).transpose(2, 0, 1)
    return part
