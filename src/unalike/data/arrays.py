"""Arrays and tensors that users bring: checked, and never rescaled unless they are pixels."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unalike.core.errors import InputError, printable
from unalike.data.cells import Cells
from unalike.data.delimited import read_table
from unalike.data.table import Table, from_frame, is_frame

Array = NDArray[Any]

_NOT_INPUTS = ("label", "target", "class", "client", "split", "id")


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


def read_inputs(source: object, shape: tuple[int, ...]) -> tuple[Array, str]:
    """Rows of `shape` from an array, a frame or a .npy, .npz or CSV file; and the source's name."""
    size = math.prod(shape)
    if isinstance(source, Path):
        name = printable(source.name)
        if source.suffix.lower() in (".npy", ".npz"):
            source = _load(source, name)
        else:
            source = _flat(read_table(source, header_optional=True), size)
    elif is_frame(source):
        name = "the frame"
        source = _flat(from_frame(source, name), size)
    else:
        name = "x"
    array = as_inputs(source, name)
    found = array.shape[1:]
    # Any other reshaping, of channels-last images above all, would scramble the values.
    if found != (size,) and [n for n in found if n != 1] != [n for n in shape if n != 1]:
        raise InputError(
            f"{name} has rows of shape {found}, and the model takes {shape}. "
            f"Give an array of shape (rows, {', '.join(map(str, shape))})."
        )
    return array.reshape(len(array), *shape), name


def _load(path: Path, name: str) -> Array:
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else content["x"]
    except KeyError:
        raise InputError(f'{name} has no array "x". Save it with numpy.savez(file, x=x).') from None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or "it is damaged, or holds pickled objects"
        raise InputError(
            f"Cannot read {name}: {reason}. Save an array of numbers with numpy.save."
        ) from None


def _flat(table: Table, size: int) -> Array:
    columns = [name for name in table.columns if name.lower() not in _NOT_INPUTS]
    if len(columns) > size:  # Otherwise y is a coordinate.
        columns = [name for name in columns if name.lower() != "y"]
    if len(columns) != size:
        raise InputError(
            f"{table.name} has {len(columns)} columns of values, and the model takes {size}. "
            "Give one column for each value, in order."
        )
    cells = Cells(table, columns, missing=())
    if len(faults := np.argwhere(np.isnan(cells.numbers.T))):
        row, column = faults[0].tolist()
        raise InputError(f"{cells.describe(columns[column], row)}, not a number. Mend it.")
    return cells.numbers.T
