"""Smaller replies and messages: codes for bits, a lossy `Codec`, sparse rows, and the downlink."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unalike.config.experiment import Compression
from unalike.core.messages import Message, Tensors
from unalike.core.parts import Layout
from unalike.core.vectors import squared_norm

Ints = NDArray[np.int64]
Octets = NDArray[np.uint8]

PACKED = "@packed"
"""The name under which a channel's string of bytes travels."""
ROWS = "@rows."
"""Followed by a tensor's name, it names the positions of the rows that travel under that name."""
MIRROR = "@mirror."
"""Followed by a channel, it names the mirror of that channel, at both ends."""

_IN_THE_HEADER = 128
_BLOCK, _REFITS = 256, 4
_SHRINKS = (0.7, 0.5, 0.35, 0.25, 0.1, 0.03, 0.01, 0.001, 0.0)


class DecodeError(ValueError):
    """These bytes are not what the codec writes."""


class BitReader:
    """Reads what `pack_numbers` and `pack_positions` wrote."""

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
        if (low := _count_low_bits(count, among)) is None:
            found = np.flatnonzero(self.read_numbers(among, 1))
        else:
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
    if (low := _count_low_bits(count, among)) is None:
        return _bitmap(ascending, among)
    highs = _bitmap((ascending >> low) + np.arange(count), count + (among >> low))
    return np.concatenate([highs, pack_numbers(ascending & (1 << low) - 1, low)])


def _bitmap(ones: Ints, length: int) -> Octets:
    marks = np.zeros(length, np.uint8)
    marks[ones] = 1
    return np.packbits(marks)


def _count_low_bits(count: int, among: int) -> int | None:
    """How many bits of each position are written as they are. None where a bitmap is shorter."""
    low = max((among // max(count, 1)).bit_length() - 1, 0)
    return None if among <= count * (low + 1) + (among >> low) else low


@dataclass(frozen=True)
class Codec:
    """For the floating tensors of `like`. Both ends draw random-k's positions from `key`.

    Its stages are low rank, random-k, top-k and quantisation, in that order. The bytes are: a bit
    for each declared name that is there; their shapes, if they may be slices; the positions that
    top-k kept; and the values, as they are or as a scale for each block and a code each.
    """

    settings: Compression
    like: Mapping[str, Tensor]
    key: tuple[int | str, ...]
    sliced: bool = False

    @property
    def names(self) -> list[str]:
        return sorted(name for name, tensor in self.like.items() if tensor.is_floating_point())

    def pack(self, tensors: Tensors) -> Tensor:
        names = [name for name in self.names if name in tensors]
        parts = [pack_numbers(np.array([name in tensors for name in self.names], np.uint8), 1)]
        if self.sliced:
            sizes = [size for name in names for size in tensors[name].shape]
            parts.append(np.array(sizes, "<u4").view(np.uint8))
        pieces = [self._pick(name, self._factorise(tensors[name])) for name in names]
        values = torch.cat([torch.zeros(0, dtype=self._dtype), *pieces]).to(self._dtype).numpy()
        if (kept := _share(self.settings.top_k, len(values))) < len(values):
            chosen = np.sort(np.argpartition(-np.abs(values), kept - 1)[:kept])
            parts.append(pack_positions(chosen, len(values)))
            values = values[chosen]

        def encode(factor: float) -> Tensor:
            own, width = values * factor, self.settings.bits
            rest = _quantise(own, width) if width else [own.view(np.uint8)]
            return torch.from_numpy(np.concatenate([*parts, *rest]))

        def error(packed: Tensor) -> float:
            return squared_norm({n: t - tensors[n] for n, t in self.unpack(packed).items()})

        packed = encode(1.0)
        # Coarse factors can multiply to more error than was sent, and feedback would then diverge.
        if self.settings.rank and error(packed) > squared_norm({n: tensors[n] for n in names}):
            return min(map(encode, _SHRINKS), key=error)
        return packed

    def unpack(self, packed: Tensor) -> Tensors:
        """Raises DecodeError for bytes that `pack` cannot have written."""
        if packed.dtype != torch.uint8 or packed.dim() != 1:
            raise DecodeError("it is not a string of bytes")
        reader = BitReader(packed.numpy())
        shapes = self._read_shapes(reader)
        sizes = [_share(self.settings.random_k, self._size(shape)) for shape in shapes.values()]
        total = sum(sizes)
        kept = _share(self.settings.top_k, total)
        chosen = reader.read_positions(kept, total) if kept < total else slice(None)
        values = torch.zeros(total, dtype=self._dtype).numpy()
        if self.settings.bits:
            values[chosen] = _dequantise(reader, kept, self.settings.bits)
        else:
            values[chosen] = reader.take(kept * values.itemsize).copy().view(values.dtype)
        reader.end()
        tensors = {}
        for (name, shape), piece in zip(shapes.items(), torch.from_numpy(values).split(sizes)):
            whole = self._multiply_out(self._spread(name, piece, self._size(shape)), shape)
            tensors[name] = whole.to(self.like[name].dtype, copy=True)
        return tensors

    def thin(self, tensors: Mapping[str, Tensor]) -> Tensors:
        """Random-k alone, and unpacked, so that clients' encodings can be added up."""
        return {
            name: self._pick(name, tensor.reshape(-1)) if tensor.is_floating_point() else tensor
            for name, tensor in tensors.items()
        }

    def unthin(self, thinned: Tensors) -> Tensors:
        return thinned | {
            name: self._spread(name, own, self.like[name].numel()).view(self.like[name].shape)
            for name, own in thinned.items()
            if own.is_floating_point()
        }

    @property
    def _dtype(self) -> torch.dtype:
        doubles = any(tensor.dtype == torch.float64 for tensor in self.like.values())
        return torch.float64 if doubles else torch.float32

    def _read_shapes(self, reader: BitReader) -> dict[str, tuple[int, ...]]:
        shapes = {}
        for name, there in zip(self.names, reader.read_numbers(len(self.names), 1)):
            if there:
                shapes[name] = whole = tuple(self.like[name].shape)
                if self.sliced:
                    shapes[name] = tuple(reader.take(4 * len(whole)).copy().view("<u4").tolist())
                    if any(size > most for size, most in zip(shapes[name], whole)):
                        raise DecodeError("a tensor is larger than was declared")
        return shapes

    def _size(self, shape: tuple[int, ...]) -> int:
        """How many numbers stand for a tensor: its factors', where those are fewer."""
        whole = math.prod(shape)
        if not self.settings.rank or len(shape) < 2:
            return whole
        return min(whole, self.settings.rank * (shape[0] + math.prod(shape[1:])))

    def _factorise(self, tensor: Tensor) -> Tensor:
        if self._size(tensor.shape) == tensor.numel():
            return tensor.reshape(-1)
        matrix, rank = tensor.flatten(1).double(), self.settings.rank or 0
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            left, values, right = torch.svd_lowrank(matrix, min(rank + 8, *matrix.shape), niter=2)
        # Of equal size, since the later stages treat all numbers alike.
        roots = values[:rank].sqrt()
        return (torch.cat([left[:, :rank], right[:, :rank]]) * roots).T.reshape(-1)

    def _multiply_out(self, values: Tensor, shape: tuple[int, ...]) -> Tensor:
        if len(values) == math.prod(shape):
            return values.view(shape)
        factors = values.view(self.settings.rank or 0, -1).double()
        return (factors[:, : shape[0]].T @ factors[:, shape[0] :]).view(shape)

    def _pick(self, name: str, values: Tensor) -> Tensor:
        return values[self._draw_positions(name, len(values))] if self.settings.random_k else values

    def _spread(self, name: str, picked: Tensor, size: int) -> Tensor:
        if not self.settings.random_k:
            return picked
        return picked.new_zeros(size).index_copy_(0, self._draw_positions(name, size), picked)

    def _draw_positions(self, name: str, size: int) -> Tensor:
        # From a hash, since NumPy does not promise the same stream in every version.
        ranks = hashlib.shake_128(json.dumps([*self.key, name]).encode()).digest(8 * size)
        count = _share(self.settings.random_k, size)
        drawn = np.argpartition(np.frombuffer(ranks, "<u8"), max(count - 1, 0))[:count]
        return torch.from_numpy(np.sort(drawn))


def _share(share: float | None, count: int) -> int:
    return count if share is None else min(count, max(1, math.ceil(share * count - 1e-9)))


def _quantise(values: np.ndarray, width: int) -> list[Octets]:
    """Each block's scale is its least-squares one, so the error is never longer than the block.

    Error feedback needs that. One bit is a sign; more are levels on both sides of an exact zero.
    """
    count = len(values)
    blocks = np.pad(values.astype(np.float64), (0, -count % _BLOCK)).reshape(-1, _BLOCK)
    real = (np.arange(blocks.size) < count).reshape(blocks.shape)
    top = 2 ** (width - 1) - 1
    scales = np.abs(blocks).max(1, initial=0, keepdims=True) / max(top, 1)
    for _ in range(_REFITS if 1 < width < 6 else 1):
        if width == 1:
            levels = np.where(blocks < 0, -1.0, 1.0) * real
        else:
            levels = (blocks / np.where(scales > 0, scales, 1)).round().clip(-top, top)
        squares = np.square(levels).sum(1, keepdims=True)
        scales = (blocks * levels).sum(1, keepdims=True) / squares.clip(1)
    codes = (levels > 0 if width == 1 else levels + top).reshape(-1)[:count].astype(np.uint8)
    with np.errstate(over="ignore"):
        return [scales.astype("<f4").reshape(-1).view(np.uint8), pack_numbers(codes, width)]


def _dequantise(reader: BitReader, count: int, width: int) -> np.ndarray:
    scales = reader.take(4 * -(-count // _BLOCK)).copy().view("<f4")
    codes = reader.read_numbers(count, width)
    levels = 2 * codes - 1 if width == 1 else codes - (2 ** (width - 1) - 1)
    with np.errstate(all="ignore"):
        return (levels * scales.repeat(_BLOCK)[:count]).astype(np.float32)


def pack_rows(tensors: Tensors) -> Tensors:
    """Each tensor as its rows that are not zero and their positions, if that is shorter."""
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


@dataclass(frozen=True)
class Downlink:
    """Compressed messages to a client, of which only the difference from a mirror travels.

    Both ends hold that mirror of what the client last received, so what one message loses is part
    of the next. The mirrors advance with the client's state, and so roll back with it.
    """

    settings: Compression
    layout: Layout
    key: tuple[int | str, ...]

    def pack(self, message: Message, mirror: Message) -> Message:
        """`mirror` moves on as the client's will. A tensor that is new to it goes whole."""
        packed = dict(message)
        for channel, tensors in message.items():
            known = mirror.get(MIRROR + channel, {})
            moved = {
                name: tensor - known[name]
                for name, tensor in tensors.items()
                if name in known and known[name].shape == tensor.shape
            }
            if moved:
                rest = {name: tensor for name, tensor in tensors.items() if name not in moved}
                packed[channel] = rest | {PACKED: self._codec(channel, known).pack(moved)}
        self.unpack(packed, mirror)
        return packed

    def unpack(self, packed: Message, mirror: Message) -> Message:
        message: Message = {}
        for channel, tensors in packed.items():
            known = mirror.get(MIRROR + channel, {})
            message[channel] = own = {n: t for n, t in tensors.items() if n != PACKED}
            if PACKED in tensors:
                moved = self._codec(channel, known).unpack(tensors[PACKED])
                own |= {name: known[name] + step for name, step in moved.items()}
            if mirrored := {n: t for n, t in own.items() if self._tolerates_error(n, t)}:
                mirror[MIRROR + channel] = known | mirrored
        return message

    def _tolerates_error(self, name: str, tensor: Tensor) -> bool:
        """Not a setting, nor a statistic such as a variance, which must stay above zero."""
        is_buffer = any(f".{name}".endswith(f".{buffer}") for buffer in self.layout.buffers)
        return tensor.is_floating_point() and tensor.dim() > 0 and not is_buffer

    def _codec(self, channel: str, known: Tensors) -> Codec:
        return Codec(self.settings, known, (*self.key, "down", channel))
