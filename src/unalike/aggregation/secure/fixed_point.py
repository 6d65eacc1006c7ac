"""Real numbers as elements of the ring of 64-bit integers.

A number is written in signed digits of 48 bits, one to a ring element. The other 16 bits take the
carries, so a sum over `MOST_CLIENTS` cannot wrap if each client's numbers are in range.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ring = NDArray[np.int64]

MOST_CLIENTS = 65_000
_BITS = 48
MASK_PIECE = 1 << 14
"""A mask is made in pieces of so many elements, which stay in the processor's cache."""


@dataclass(frozen=True)
class FixedPoint:
    digits: int
    step: float

    @property
    def limit(self) -> float:
        """One client's numbers must be smaller than this in size."""
        return self._unit(self.digits) / 2

    def holds(self, numbers: Floats | float) -> bool:
        return bool(np.all(np.abs(numbers) < self.limit))

    def encode(self, numbers: Floats) -> Ring:
        """All the lowest digits, then the next, and so on."""
        if not self.holds(numbers):
            raise OverflowError(f"a number is not finite, or not below {self.limit:.1e} in size")
        encoded = np.empty((self.digits, len(numbers)), dtype=np.int64)
        for place in reversed(range(self.digits)):
            # Units are powers of two, so only the lowest digit loses anything to rounding.
            encoded[place] = digit = np.rint(numbers / self._unit(place))
            numbers = numbers - digit * self._unit(place)
        return encoded.reshape(-1)

    def decode(self, elements: Ring) -> Floats:
        """The numbers that a sum of encodings stands for."""
        digits = elements.reshape(self.digits, len(elements) // self.digits).copy()
        # Carrying first lets large numbers cancel exactly, as integers.
        for place in range(self.digits - 1):
            carry = (digits[place] + (1 << _BITS - 1)) >> _BITS
            digits[place] -= carry << _BITS
            digits[place + 1] += carry
        numbers = np.zeros(digits.shape[1])
        for place, digit in enumerate(digits):
            numbers += digit * self._unit(place)
        return numbers

    def _unit(self, place: int) -> float:
        return self.step * 2.0 ** (_BITS * place)


NARROW = FixedPoint(digits=2, step=2.0**-40)
"""For parameters times weights. The weights are secret and may be 1e-3 or 1e8, so no scale can be
agreed that would fit both in one element."""

WIDE = FixedPoint(digits=10, step=2.0**-240)
"""For table statistics and totals of weights: every bit of a float64 from 1e-56 to 1e71."""


def add_mask(vector: Ring, stream: Callable[[int, int], bytes], sign: int) -> None:
    """In place. `stream(start, size)` gives `size` random bytes for the piece from `start` on."""
    apply = np.add if sign > 0 else np.subtract
    for start in range(0, len(vector), MASK_PIECE):
        piece = vector[start : start + MASK_PIECE]
        apply(piece, np.frombuffer(stream(start, piece.nbytes), "<i8"), out=piece)
