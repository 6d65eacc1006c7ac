"""The questions by which an encoding is agreed, and all that a reply to each may hold.

| op         | Asks, of training rows only                                     | Reduced |
|------------|-----------------------------------------------------------------|---------|
| `columns`  | the column names, or the shape of an array's row                | each    |
| `count`    | how many cells of each kind there are                           | sum     |
| `variety`  | whether values repeat, are many, and are codes                  | sum     |
| `target`   | which of `BUCKETS` buckets the common targets' hashes fall in   | sum     |
| `rarity`   | whether the labels outnumber the classes, and their rare rows   | sum     |
| `blind`    | the common values of text columns, encrypted                    | each    |
| `key`      | of a few clients: all those, encrypted once more                | each    |
| `tokens`   | a keyed hash of each common value                               | each    |
| `values`   | the values that clients share, and the rows of each class       | each    |
| `coverage` | how many cells hold one of the given values                     | sum     |
| `sum`      | sums of numbers, and of their orders of magnitude               | sum     |
| `spread`   | sums of distances from a mean, and of their squares             | sum     |
| `adopt`    | nothing: it hands out the encoding                              |         |

A message has the channel `question`, and `own` for what is meant for one client alone.
`unalike.disclosure.declarations` has the words in which a site consents to each answer.
"""

import hashlib
import json
from typing import Any

import torch

from unalike.core.channels import Channel, Channels
from unalike.core.errors import InputError
from unalike.core.messages import Message, Tensors
from unalike.data.agreement.blinding import is_point
from unalike.data.config.settings import DataSettings
from unalike.data.encoding.encoding import ArrayInputs
from unalike.disclosure.declarations import UNSUMMED

BUCKETS = 512
FEW_NUMBERS = 20
FEW_WORDS = 100
SUMS = {
    "count": (
        *("rows", "identifiers", "filled", "na", "dates", "yes_no", "padded"),
        *("numbers", "binary", "whole", "recoded"),
    ),
    "variety": ("unrepeated", "crowded", "uneven", "initials"),
    "rarity": ("labelled", "outnumbering", "lost"),
    "coverage": ("covered",),
    "sum": (
        *("total", "nonzero", "logs", "squared_logs"),
        *("clients", "within", "level", "level_2", "level_3", "level_4"),
    ),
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
    if op == "adopt":
        return {}
    if op in UNSUMMED:
        return {op: Channel(None, "each")}
    if op == "target":
        marks, variety = torch.zeros(BUCKETS, dtype=torch.int32), torch.zeros(2, dtype=torch.int32)
        return {op: Channel({"numerals": marks, "words": marks, "variety": variety}, "sum")}
    like = torch.zeros(len(unpack(message["question"])["columns"]), dtype=torch.float64)
    return {op: Channel(dict.fromkeys(SUMS[op], like), "sum")}


def check_answer(
    op: str, message: Message, reply: Message, rows: int, settings: DataSettings
) -> None:
    """Refuse a reply that is malformed, or at odds with the training `rows` that were claimed."""
    try:
        if op == "adopt":
            sound = not reply
        elif op not in UNSUMMED:
            sound = _are_plausible(op, reply[op], rows, settings)
        else:
            sound = _is_well_formed(op, message, unpack(reply[op]), rows)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        sound = False
    if not sound:
        raise InputError(
            f"The answer to {op} is malformed, or at odds with the site's {rows} rows."
        )


def _are_plausible(op: str, sums: Tensors, rows: int, settings: DataSettings) -> bool:
    """A channel of windows has a value for each step. Under periods, only the first is counted."""
    if op in ("sum", "spread"):
        return True
    most = rows * settings.steps
    if not all(((own >= 0) & (own <= most)).all() for own in sums.values()):
        return False
    return op != "count" or bool(settings.periods or {*sums["rows"].tolist()} <= {0, rows, most})


def _is_well_formed(op: str, message: Message, said: Any, rows: int) -> bool:
    question = unpack(message["question"])
    match op:
        case "columns":
            if said is not None and said["array"]:
                ArrayInputs.model_validate(said["array"])
            return said is None or _are_texts(said["columns"])
        case "blind":
            return len(said) == len(question["columns"]) and all(map(_are_points, said))
        case "key":
            return len(said) == len(question["points"]) and _are_points(said)
        case "tokens":
            return len(said) == len(unpack(message["own"])[0]) and _are_texts(said)
    counts = list(said["labels"].values())
    counted = all(type(count) is int and count > 0 for count in counts) and sum(counts) <= rows
    return counted and all(_are_texts(said["categories"][name]) for name in question["columns"])


def _are_texts(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, str) for value in values)


def _are_points(values: Any) -> bool:
    return _are_texts(values) and all(map(is_point, values))
