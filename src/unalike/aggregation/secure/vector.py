"""A reply and its weight as one vector of ring elements, and a sum of those as `Inbox` reduces it.

Every client's vector has a place for every tensor of the sum. What a client leaves out is zeros,
which are masked like the rest.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unalike.aggregation.secure.fixed_point import NARROW, WIDE, FixedPoint, Floats, Ring
from unalike.core.channels import Channel, Channels
from unalike.core.messages import AnyMessage, dtype_name


class TensorSpec(NamedTuple):
    """The form of one tensor in a sum."""

    channel: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    reduce: Literal["mean", "sum"]
    sliced: bool

    @classmethod
    def of(cls, channel: str, name: str, tensor: Any, declared: Channel) -> "TensorSpec":
        if (reduce := declared.reduce) == "each":
            raise ValueError(f"channel {channel!r} keeps each reply apart, so it has no secure sum")
        return cls(channel, name, dtype_name(tensor), tuple(tensor.shape), reduce, declared.sliced)

    @property
    def key(self) -> tuple[str, str]:
        return self.channel, self.name

    @property
    def code(self) -> FixedPoint:
        return WIDE if (self.reduce, self.dtype) == ("sum", "float64") else NARROW

    def joined(self, other: "TensorSpec") -> "TensorSpec | None":
        """The spec with room for both, if they can be added."""
        if (self.reduce, self.sliced) != (other.reduce, other.sliced):
            return None
        if self.sliced and len(self.shape) == len(other.shape):
            return self._replace(shape=tuple(map(max, self.shape, other.shape)))
        return self if self.shape == other.shape else None


class Term(NamedTuple):
    """One tensor of a reply, and what it is multiplied by in the sum."""

    spec: TensorSpec
    array: NDArray[Any]
    factor: float

    def values(self) -> Floats:
        with np.errstate(invalid="ignore", over="ignore"):
            return np.multiply(self.array, self.factor, dtype=np.float64)

    def in_range(self) -> bool:
        weights = NARROW if self.spec.sliced else WIDE
        return weights.holds(self.factor) and self.spec.code.holds(self.values())


def terms_of(reply: AnyMessage, weight: float, channels: Channels) -> list[Term]:
    """They hold copies: two vectors under one mask would give away their difference."""
    terms = []
    for channel, tensors in reply.items():
        declared = channels[channel]
        for name, tensor in tensors.items():
            spec = TensorSpec.of(channel, name, tensor, declared)
            factor = weight if declared.reduce == "mean" else 1.0
            if declared.weights is not None:
                factor *= float(reply[declared.weights][name])
            if hasattr(tensor, "numpy"):
                tensor = (tensor.float() if spec.dtype == "bfloat16" else tensor).numpy(force=True)
            terms.append(Term(spec, np.array(tensor), factor))
    return terms


class _Places(NamedTuple):
    """Where one tensor's numbers lie."""

    values: Floats
    weight: Floats
    """The senders' weight for a mean, and their number for a sum."""
    extents: Floats
    """If sliced: along each axis in turn, how many clients sent that far."""
    weights: Floats
    """If a sliced mean: the senders' weight, value by value."""


def _sizes(spec: TensorSpec) -> list[tuple[FixedPoint, int]]:
    count = math.prod(spec.shape)
    return [
        (spec.code, count),
        (WIDE, 1),
        (NARROW, sum(spec.shape) if spec.sliced else 0),
        (NARROW, count if spec.sliced and spec.reduce == "mean" else 0),
    ]


@dataclass(frozen=True)
class Vector:
    """The narrow numbers, then the wide ones. The last number is the client's weight."""

    specs: list[TensorSpec]

    @property
    def length(self) -> int:
        return sum(code.digits * count for code, count in self._counts().items())

    def encode(self, terms: Sequence[Term], weight: float) -> Ring:
        """Raises ValueError if a term has no place, and OverflowError if one is out of range."""
        numbers = {code: np.zeros(count) for code, count in self._counts().items()}
        numbers[WIDE][-1] = weight
        left = {term.spec.key: term for term in terms}
        for spec, places in self._places(numbers):
            if spec.key in left and spec.joined(left[spec.key].spec) == spec:
                _fill(places, spec, left.pop(spec.key))
        for channel, name in left:
            raise ValueError(f"the sum has no place for {name!r} on channel {channel!r}")
        return np.concatenate([code.encode(some) for code, some in numbers.items()])

    def decode(self, total: Ring) -> tuple[dict[TensorSpec, Floats], float]:
        """The mean or sum of each tensor that anyone sent, and the total weight."""
        cut = NARROW.digits * self._counts()[NARROW]
        numbers = {NARROW: NARROW.decode(total[:cut]), WIDE: WIDE.decode(total[cut:])}
        sent = ((spec, places) for spec, places in self._places(numbers) if places.weight[0] > 0)
        return {spec: _reduced(places, spec) for spec, places in sent}, float(numbers[WIDE][-1])

    def _counts(self) -> dict[FixedPoint, int]:
        counts = {NARROW: 0, WIDE: 1}
        for spec in self.specs:
            for code, count in _sizes(spec):
                counts[code] += count
        return counts

    def _places(self, numbers: dict[FixedPoint, Floats]) -> Iterator[tuple[TensorSpec, _Places]]:
        rest = dict(numbers)
        for spec in self.specs:
            views = []
            for code, count in _sizes(spec):
                views.append(rest[code][:count])
                rest[code] = rest[code][count:]
            yield spec, _Places(*views)


def _fill(places: _Places, spec: TensorSpec, term: Term) -> None:
    shape = term.spec.shape
    places.values.reshape(spec.shape)[_leading(shape)] = term.values()
    places.weight.fill(term.factor if spec.reduce == "mean" else 1)
    if spec.sliced:
        for axis, size in zip(_axes(places, spec), shape):
            axis[:size] = 1
        if spec.reduce == "mean":
            places.weights.reshape(spec.shape)[_leading(shape)] = term.factor


def _reduced(places: _Places, spec: TensorSpec) -> Floats:
    values = places.values
    if spec.reduce == "mean":
        weights = places.weights if spec.sliced else places.weight
        values = np.divide(values, weights, out=np.zeros_like(values), where=weights > 0)
    values = values.reshape(spec.shape)
    if spec.sliced:
        return values[_leading([int(np.count_nonzero(axis)) for axis in _axes(places, spec)])]
    return values


def _axes(places: _Places, spec: TensorSpec) -> list[Floats]:
    return np.split(places.extents, np.cumsum(spec.shape, dtype=np.int64))[:-1]


def _leading(shape: Sequence[int]) -> tuple[Any, ...]:
    return (*map(slice, shape), ...)
