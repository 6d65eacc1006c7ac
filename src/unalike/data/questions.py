"""The questions by which an encoding is agreed, and all that a reply to each may hold.

| op         | Asks, of training rows only                                     | Reduced |
|------------|-----------------------------------------------------------------|---------|
| `columns`  | the column names, or the shape of an array's row                | each    |
| `count`    | how many cells of each kind there are                           | sum     |
| `variety`  | how many different values there are, and whether they are codes | sum     |
| `target`   | which of `BUCKETS` buckets the targets' hashes fall in          | sum     |
| `values`   | the common values of text columns, and the rows of each class   | each    |
| `coverage` | how many cells hold one of the given values                     | sum     |
| `sum`      | sums of numbers, and of their orders of magnitude               | sum     |
| `spread`   | sums of distances from a mean, and of their squares             | sum     |
| `adopt`    | nothing: it hands out the encoding                              |         |

Nothing that is computed from the text of a rare input value is in any reply.
"""

import hashlib
import json
from typing import Any

import torch

from unalike.core.channels import Channel, Channels
from unalike.core.messages import Message, Tensors

BUCKETS = 512
FEW_NUMBERS = 20
FEW_WORDS = 100
SUMS = {
    "count": ("rows", "filled", "na", "numbers", "dates", "yes_no", "binary", "whole", "padded"),
    "variety": ("distinct", "crowded", "uneven", "initials"),
    "coverage": ("covered",),
    "sum": ("total", "nonzero", "logs", "squared_logs"),
    "spread": ("first", "second"),
}
"""For each op that is answered with a number a column, those numbers' names."""


def pack(content: object) -> Tensors:
    text = json.dumps(content, separators=(",", ":")).encode()
    return {"json": torch.frombuffer(bytearray(text), dtype=torch.uint8)}


def unpack(tensors: Tensors) -> Any:
    return json.loads(tensors["json"].numpy().tobytes())


def bucket(value: str) -> int:
    digest = hashlib.blake2b(value.encode(), digest_size=2).digest()
    return int.from_bytes(digest, "little") % BUCKETS


def channels(op: str, message: Message) -> Channels:
    """What may be sent in reply to this question."""
    if op in ("columns", "values"):
        return {op: Channel(None, "each")}
    if op == "adopt":
        return {}
    if op == "target":
        marks = torch.zeros(BUCKETS, dtype=torch.int32)
        return {op: Channel({"numerals": marks, "words": marks}, "sum")}
    like = torch.zeros(len(unpack(message["question"])["columns"]), dtype=torch.float64)
    return {op: Channel(dict.fromkeys(SUMS[op], like), "sum")}
