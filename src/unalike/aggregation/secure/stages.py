"""The four questions of a secure sum, and the form of each reply.

| Stage    | The question holds                          | The reply holds                        |
|----------|---------------------------------------------|----------------------------------------|
| `KEYS`   | `left`, and the client's `seat`             | two public `keys`, announced `entries` |
| `SHARES` | `left`, and the neighbours' `keys`          | `sealed` shares, and their `prints`    |
| `MASKED` | `left`, shares `sealed` for it, `entries`   | the masked `vector`                    |
| `UNMASK` | `left`                                      | one of its two `shares` of each peer   |

`seat` is the client's node in the graph, and `left` marks the nodes that have answered so far.
A table has a row for each client of its neighbourhood, with zeros where nothing is to be said.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from unalike.aggregation.secure import specs
from unalike.aggregation.secure.ciphers import KEY_BYTES, PRINT_BYTES, SEALED_BYTES, SEED_BYTES
from unalike.aggregation.secure.graph import graph_for
from unalike.aggregation.secure.vector import Vector
from unalike.core.messages import Message, Tensors
from unalike.disclosure.declarations import SECURE_CHANNEL, STAGES

KEYS, SHARES, MASKED, UNMASK = STAGES

Form = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]

_HEADER_BYTES = 256


def reply_form(stage: str, question: Tensors) -> Form:
    """The tensors of a reply. `entries` may be shorter."""
    rows = graph_for(len(question["left"])).neighbours + 1
    if stage == KEYS:
        return {
            "keys": (torch.uint8, (2 * KEY_BYTES,)),
            "entries": (torch.uint8, (specs.MOST_ANNOUNCED_BYTES,)),
        }
    if stage == SHARES:
        return {
            "sealed": (torch.uint8, (rows, SEALED_BYTES)),
            "prints": (torch.uint8, (rows, 2 * PRINT_BYTES)),
        }
    if stage == MASKED:
        length = Vector(specs.parse(as_bytes(question["entries"]))).length
        return {"vector": (torch.int64, (length,))}
    if stage == UNMASK:
        return {"shares": (torch.uint8, (rows, SEED_BYTES))}
    raise ValueError(f"{stage!r} is not a stage of a secure sum")


def most_reply_bytes(stage: str, message: Message) -> int:
    """An upper bound on the encoded size of an honest reply to this question."""
    form = reply_form(stage, message[SECURE_CHANNEL]).values()
    return _HEADER_BYTES + sum(dtype.itemsize * math.prod(shape) for dtype, shape in form)


def has_form(reply: Message, form: Form) -> bool:
    if reply.keys() != {SECURE_CHANNEL} or reply[SECURE_CHANNEL].keys() != form.keys():
        return False
    for name, (dtype, shape) in form.items():
        tensor = reply[SECURE_CHANNEL][name]
        shorter = name == "entries" and tensor.dim() == 1 and len(tensor) < shape[0]
        if tensor.dtype != dtype or not (tensor.shape == shape or shorter):
            return False
    return True


def as_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, dtype=np.uint8).copy())


def as_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()


def as_table(rows: Iterable[bytes | None], width: int) -> Tensor:
    return as_tensor(b"".join(row or bytes(width) for row in rows)).view(-1, width)


def as_rows(table: Tensor) -> list[bytes]:
    return [row.tobytes() for row in table.numpy()]
