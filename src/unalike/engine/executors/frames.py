"""Orders and outcomes as JSON and safetensors, over a socket."""

import json
import socket
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from unalike.core.messages import Bytes
from unalike.engine.batches import ClientBatch, ClientOutcome, ClientRef

Frame = tuple[dict[str, Any], list[Bytes]]


def of_order(order: ClientBatch) -> Frame:
    return vars(order) | {"messages": None}, order.messages


def to_order(head: dict[str, Any], blobs: list[Bytes]) -> ClientBatch:
    head.update(seats=[ClientRef(*seat) for seat in head["seats"]], messages=blobs)
    return ClientBatch(**head)


def of_outcomes(outcomes: list[ClientOutcome]) -> Frame:
    head = {"outcomes": [vars(outcome) | {"reply": None} for outcome in outcomes]}
    return head, [outcome.reply for outcome in outcomes]


def to_outcomes(head: dict[str, Any], blobs: list[Bytes]) -> list[ClientOutcome]:
    return [
        ClientOutcome(**fields | {"reply": blob}) for fields, blob in zip(head["outcomes"], blobs)
    ]


def send(link: socket.socket, head: dict[str, Any], blobs: list[Bytes]) -> None:
    text = json.dumps([head, [len(blob) for blob in blobs]]).encode()
    link.sendall(len(text).to_bytes(8, "little") + text)
    link.sendall(blobs[0] if len(blobs) == 1 else b"".join(blobs))


def receive(link: socket.socket) -> Frame:
    head, sizes = json.loads(bytes(_read(link, int.from_bytes(_read(link, 8), "little"))))
    body = _read(link, sum(sizes))
    return head, [body[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


def _read(link: socket.socket, size: int) -> memoryview:
    content = rest = np.empty(size, np.uint8).data
    while rest:
        count = link.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return content
