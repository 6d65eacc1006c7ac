"""Messages: named tensors by channel, which travel and are stored as safetensors.

Only `decode` needs PyTorch. `encode`, `pieces` and `digest` take NumPy arrays as well.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from unalike.core import tensor_files
from unalike.core.tensor_files import CODES, TORCH_DTYPES, Framework, Source, raw_bytes
from unalike.core.tensor_files import Bytes as Bytes

if TYPE_CHECKING:
    from torch import Tensor

Tensors = dict[str, "Tensor"]
Message = dict[str, Tensors]
"""Named tensors by channel. Server state and client state have the same form."""
AnyMessage = Mapping[str, Mapping[str, Any]]
"""A message of tensors or of NumPy arrays."""


def encode(message: AnyMessage) -> bytes:
    """A safetensors file with keys `channel/name`. A message with no tensors takes no bytes."""
    return b"".join(pieces(message))


def pieces(message: AnyMessage) -> list[Bytes]:
    """`encode`'s bytes in pieces that share the tensors' memory."""
    return tensor_files.pieces(
        {f"{channel}/{name}": t for channel, own in message.items() for name, t in own.items()}
    )


def decode(content: Bytes) -> Message:
    """The message that `encode` was given, in memory of its own. For unalike's own bytes.

    BLAS rounds by alignment, so each tensor needs memory that PyTorch has allocated. Copying the
    package's result there would hold a large model once more.
    """
    import torch

    entries, size = _layout(tensor_files.header_of(content))
    if len(content) != size:
        raise ValueError(f"the message has {len(content)} bytes, not {size}")
    view = memoryview(content)
    message: Message = {}
    for channel, name, dtype, shape, begin, end in entries:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype))
        if end > begin:
            raw_bytes(tensor).cast("B")[:] = view[begin:end]
        message.setdefault(channel, {})[name] = tensor
    return message


def decode_checked(source: Source, framework: Framework) -> dict[str, dict[str, Any]]:
    """`decode` for bytes from another machine, or into NumPy arrays. Raises ValueError."""
    message: dict[str, dict[str, Any]] = {}
    for key, tensor in tensor_files.read(source, framework):
        channel, slash, name = key.partition("/")
        if not slash:
            raise ValueError("a tensor's key is not CHANNEL/NAME")
        if str(tensor.dtype) not in CODES:
            raise ValueError(f"a tensor is {tensor.dtype}")
        message.setdefault(channel, {})[name] = tensor
    return message


def digest(tensors: Mapping[str, Any]) -> str:
    """SHA-256 of names, types, shapes and values, in the order of the names."""
    summed = hashlib.sha256()
    for name in sorted(tensors):
        tensor = tensors[name]
        summed.update(json.dumps([name, CODES[str(tensor.dtype)], list(tensor.shape)]).encode())
        summed.update(raw_bytes(tensor))
    return summed.hexdigest()


def finite(message: Message) -> bool:
    """Whether no value is NaN or infinite, nor so large that a sum overflows."""
    return all(
        math.isfinite(tensor.sum())
        for tensors in message.values()
        for tensor in tensors.values()
        if tensor.is_floating_point()
    )


def dtype_name(tensor: Any) -> str:
    """Such as "float32", in PyTorch and NumPy alike."""
    return str(tensor.dtype).removeprefix("torch.")


@lru_cache(maxsize=256)
def _layout(header: bytes) -> tuple[list[tuple[str, str, str, tuple[int, ...], int, int]], int]:
    """Each tensor's channel, name, type, shape, start and end; and the message's size."""
    entries = []
    for key, code, shape, begin, end in tensor_files.parse_header(header):
        channel, _, name = key.partition("/")
        entries.append((channel, name, TORCH_DTYPES[code], shape, begin, end))
    return entries, max((entry[-1] for entry in entries), default=len(header))
