"""Whole numbers and sets of positions, in as few bits as a fixed-size code allows."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Octets = NDArray[np.uint8]


class DecodeError(ValueError):
    """These bytes are not what the codec writes."""


class BitReader:
    def __init__(self, content: Octets) -> None:
        self._rest = content

    def take(self, count: int) -> Octets:
        if count > len(self._rest):
            raise DecodeError("it is cut short")
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def end(self) -> None:
        if len(self._rest):
            raise DecodeError("it is too long")

    def read_numbers(self, count: int, width: int) -> Ints:
        content = self.take(-(-count * width // 8))
        if width == 8:
            return content.astype(np.int64)
        bits = np.unpackbits(content, count=count * width).reshape(count, width)
        found = np.zeros(count, np.int64)
        for column in bits.T:
            found = found << 1 | column
        return found

    def read_positions(self, count: int, among: int) -> Ints:
        if _is_dense(count, among):
            found = np.flatnonzero(self.read_numbers(among, 1))
        else:
            low = _low_bits(count, among)
            ends = np.flatnonzero(self.read_numbers(count + (among >> low), 1))
            if len(ends) != count:
                raise DecodeError("it has the wrong number of positions")
            found = (ends - np.arange(count)) << low | self.read_numbers(count, low)
        if len(found) != count or (np.diff(found) <= 0).any() or (found >= among).any():
            raise DecodeError("its positions are out of order or out of range")
        return found


def pack_numbers(values: NDArray[np.integer], width: int) -> Octets:
    """Each value in `width` bits, the highest first."""
    if width == 8:
        return values.astype(np.uint8)
    bits = np.empty((len(values), width), np.uint8)
    for place in range(width):
        bits[:, place] = values >> (width - 1 - place) & 1
    return np.packbits(bits)


def pack_positions(ascending: Ints, among: int) -> Octets:
    """Elias and Fano's code, about 2 + log2(among / count) bits each; or a bitmap, if shorter."""
    count = len(ascending)
    if _is_dense(count, among):
        return _bitmap(ascending, among)
    low = _low_bits(count, among)
    highs = _bitmap((ascending >> low) + np.arange(count), count + (among >> low))
    return np.concatenate([highs, pack_numbers(ascending & (1 << low) - 1, low)])


def _bitmap(ones: Ints, length: int) -> Octets:
    marks = np.zeros(length, np.uint8)
    marks[ones] = 1
    return np.packbits(marks)


def _low_bits(count: int, among: int) -> int:
    return max((among // max(count, 1)).bit_length() - 1, 0)


def _is_dense(count: int, among: int) -> bool:
    low = _low_bits(count, among)
    return among <= count * (low + 1) + (among >> low)
