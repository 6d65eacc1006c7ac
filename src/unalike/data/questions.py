"""The questions by which an encoding is agreed, and all that a reply to each may hold.

| op        | Asks, of training rows only                            | Reduced |
|-----------|--------------------------------------------------------|---------|
| `columns` | the column names, or the shape of an array's row       | each    |
| `count`   | how many cells are filled, numbers and whole; the sum  | sum     |
| `spread`  | sums of distances from a mean, and of their squares    | sum     |
| `variety` | which of `BUCKETS` buckets the values' hashes fall in  | sum     |
| `values`  | the categories, and the rows of each class             | each    |
| `adopt`   | nothing: it hands out the encoding                     |         |

`variety` tells a category from an identifier, or from numbers with a stray word, before any
value is asked for.
"""

import hashlib
import json
from typing import Any

import torch

from unalike.core.channels import Channel, Channels
from unalike.core.messages import Message, Tensors

BUCKETS = 512
COUNTS = ("rows", "filled", "numbers", "whole", "total")
MOMENTS = ("first", "second")
VARIETIES = ("numerals", "words")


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
    columns = len(unpack(message["question"])["columns"])
    if op == "variety":
        marks = torch.zeros(columns, BUCKETS, dtype=torch.int32)
        return {op: Channel(dict.fromkeys(VARIETIES, marks), "sum")}
    names = {"count": COUNTS, "spread": MOMENTS}[op]
    return {op: Channel(dict.fromkeys(names, torch.zeros(columns, dtype=torch.float64)), "sum")}
