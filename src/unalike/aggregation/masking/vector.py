"""A reply and its weight as one vector of ring elements, and a sum of those as `Inbox` reduces it.

Every client's vector has a place for every entry. What it leaves out is zeros, so that is masked
like the rest.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unalike.aggregation.masking.fixed_point import NARROW, WIDE, FixedPoint, Floats, Ring


class TensorSpec(NamedTuple):
    """The form of one tensor in a sum."""

    channel: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    reduce: Literal["mean", "sum"]
    sliced: bool

    @property
    def key(self) -> tuple[str, str]:
        return self.channel, self.name

    @property
    def code(self) -> FixedPoint:
        return WIDE if (self.reduce, self.dtype) == ("sum", "float64") else NARROW

    def joined(self, other: "TensorSpec") -> "TensorSpec | None":
        """The entry with room for both, if they can be added."""
        if (self.reduce, self.sliced) != (other.reduce, other.sliced):
            return None
        if self.sliced and len(self.shape) == len(other.shape):
            return self._replace(shape=tuple(map(max, self.shape, other.shape)))
        return self if self.shape == other.shape else None


class Term(NamedTuple):
    """One tensor of a reply, and what it is multiplied by in the sum."""

    entry: TensorSpec
    array: NDArray[Any]
    factor: float

    def values(self) -> Floats:
        with np.errstate(invalid="ignore", over="ignore"):
            return np.multiply(self.array, self.factor, dtype=np.float64)

    def in_range(self) -> bool:
        weights = NARROW if self.entry.sliced else WIDE
        return weights.holds(self.factor) and self.entry.code.holds(self.values())


class _Places(NamedTuple):
    """Where one entry's numbers lie."""

    values: Floats
    mass: Floats
    """The senders' weight for a mean, and their number for a sum."""
    reach: Floats
    """If sliced: along each axis in turn, how many clients sent that far."""
    cover: Floats
    """If a sliced mean: the senders' weight, value by value."""


def _sizes(entry: TensorSpec) -> list[tuple[FixedPoint, int]]:
    count = math.prod(entry.shape)
    return [
        (entry.code, count),
        (WIDE, 1),
        (NARROW, sum(entry.shape) if entry.sliced else 0),
        (NARROW, count if entry.sliced and entry.reduce == "mean" else 0),
    ]


@dataclass(frozen=True)
class Vector:
    """The narrow numbers, then the wide ones. The last number is the client's weight."""

    entries: list[TensorSpec]

    @property
    def length(self) -> int:
        return sum(code.digits * count for code, count in self._counts().items())

    def encode(self, terms: Sequence[Term], weight: float) -> Ring:
        """Raises ValueError if a term has no place, and OverflowError if one is out of range."""
        numbers = {code: np.zeros(count) for code, count in self._counts().items()}
        numbers[WIDE][-1] = weight
        left = {term.entry.key: term for term in terms}
        for entry, places in self._places(numbers):
            if entry.key in left and entry.joined(left[entry.key].entry) == entry:
                _fill(places, entry, left.pop(entry.key))
        for channel, name in left:
            raise ValueError(f"the sum has no place for {name!r} on channel {channel!r}")
        return np.concatenate([code.encode(some) for code, some in numbers.items()])

    def decode(self, total: Ring) -> tuple[dict[TensorSpec, Floats], float]:
        """The mean or sum of each entry that anyone sent, and the total weight."""
        cut = NARROW.digits * self._counts()[NARROW]
        numbers = {NARROW: NARROW.decode(total[:cut]), WIDE: WIDE.decode(total[cut:])}
        sent = ((entry, places) for entry, places in self._places(numbers) if places.mass[0] > 0)
        return {entry: _reduced(places, entry) for entry, places in sent}, float(numbers[WIDE][-1])

    def _counts(self) -> dict[FixedPoint, int]:
        counts = {NARROW: 0, WIDE: 1}
        for entry in self.entries:
            for code, count in _sizes(entry):
                counts[code] += count
        return counts

    def _places(self, numbers: dict[FixedPoint, Floats]) -> Iterator[tuple[TensorSpec, _Places]]:
        rest = dict(numbers)
        for entry in self.entries:
            views = []
            for code, count in _sizes(entry):
                views.append(rest[code][:count])
                rest[code] = rest[code][count:]
            yield entry, _Places(*views)


def _fill(places: _Places, entry: TensorSpec, term: Term) -> None:
    shape = term.entry.shape
    places.values.reshape(entry.shape)[_leading(shape)] = term.values()
    places.mass.fill(term.factor if entry.reduce == "mean" else 1)
    if entry.sliced:
        for axis, size in zip(_axes(places, entry), shape):
            axis[:size] = 1
        if entry.reduce == "mean":
            places.cover.reshape(entry.shape)[_leading(shape)] = term.factor


def _reduced(places: _Places, entry: TensorSpec) -> Floats:
    values = places.values
    if entry.reduce == "mean":
        weights = places.cover if entry.sliced else places.mass
        values = np.divide(values, weights, out=np.zeros_like(values), where=weights > 0)
    values = values.reshape(entry.shape)
    if entry.sliced:
        return values[_leading([int(np.count_nonzero(axis)) for axis in _axes(places, entry)])]
    return values


def _axes(places: _Places, entry: TensorSpec) -> list[Floats]:
    return np.split(places.reach, np.cumsum(entry.shape, dtype=np.int64))[:-1]


def _leading(shape: Sequence[int]) -> tuple[Any, ...]:
    return (*map(slice, shape), ...)
