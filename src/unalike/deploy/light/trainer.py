"""What the user supplies: a model in their own framework, and its map of shared tensors."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from unalike.core.errors import InputError, quoted

Array = NDArray[Any]


@dataclass(frozen=True, kw_only=True)
class Brief:
    """One training, for which a trainer is built. `method` and `train` are the experiment's tables.

    `shape` is one encoded row's, and `classes` is None where the target is a number. `model` is
    the one that a PyTorch site would have. Under the method "alone", nothing is shared.
    """

    site: str
    shape: tuple[int, ...]
    classes: int | None
    model: str
    method: Mapping[str, Any]
    train: Mapping[str, Any]
    seed: int


@dataclass(frozen=True)
class Mapped:
    """The trainer's weight `name` is the shared tensor with its `axes` in another order.

    With a `shape`, the tensor is given that first, and the weight's own shape last. A `buffer`,
    such as a running mean, travels as its value and not as an update.
    """

    name: str
    axes: tuple[int, ...] | None = None
    _: KW_ONLY
    shape: tuple[int, ...] | None = None
    buffer: bool = False


class Trainer(Protocol):
    @property
    def names(self) -> Mapping[str, str | Mapped | None]:
        """For each tensor that the run shares, its weight here, or None to pass it over."""

    def get(self) -> Mapping[str, Array]:
        """Every weight. Those that the run does not share are the site's private state."""

    def set(self, weights: dict[str, Array]) -> None:
        """Replace these weights. The arrays are the trainer's to keep."""

    def train(self, x: Array, y: Array, seed: int) -> None:
        """One round, on class indices or scaled numbers. Only weights may outlast it."""

    def predict(self, x: Array) -> Array:
        """(rows, classes) logits, or (rows, 1) scaled numbers."""


def inward(key: str, tensor: Array, mapped: Mapped, weights: Mapping[str, Array]) -> Array:
    """The shared tensor `key` as the trainer's weight."""
    place = f"The trainer's names map {quoted(key)} to {quoted(mapped.name)}"
    if mapped.name not in weights:
        raise InputError(f"{place}, which its get() does not give. Mend the name.")
    own = weights[mapped.name]
    try:
        turned = _turned(tensor, mapped)
        turned = turned.reshape(own.shape) if mapped.shape else turned
    except ValueError:
        turned = None
    if turned is None or turned.shape != own.shape:
        raise InputError(
            f"{place}. The first is {tensor.shape} and the second {own.shape}, and the map does "
            "not turn one into the other. Mend the model, or the axes of light.Mapped."
        )
    return np.asarray(turned, own.dtype, order="C")


def outward(weight: Array, received: Array, mapped: Mapped) -> Array:
    """The inverse of `inward`."""
    back = np.reshape(weight, _turned(received, mapped).shape)
    back = back.transpose(np.argsort(mapped.axes)) if mapped.axes else back
    return back.reshape(received.shape).astype(received.dtype, copy=False)


def _turned(tensor: Array, mapped: Mapped) -> Array:
    tensor = tensor.reshape(mapped.shape) if mapped.shape else tensor
    return tensor.transpose(mapped.axes) if mapped.axes else tensor
