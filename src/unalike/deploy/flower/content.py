"""A task or a reply as the content of a Flower message: the protocol's head, and its body."""

import json
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from unalike.core.messages import Bytes

TYPE = "query"
WHO, FINISHED = "who", "finished"
"""The kinds of task that HTTPS has no need of: a node's name, and the end of the run."""


def pack(head: dict[str, Any], body: Bytes = b"", offer: dict[str, Any] | None = None) -> Any:
    texts = {"head": json.dumps(head), "offer": json.dumps(offer)}
    # As an array, since Flower sends those in chunks.
    arrays = {"body": Array(np.frombuffer(body, np.uint8))} if len(body) else {}
    return RecordDict({"unalike": ConfigRecord(texts), "arrays": ArrayRecord(arrays)})


def unpack(content: Any) -> tuple[dict[str, Any], bytes, dict[str, Any]]:
    """The head, the body and the offer. Raises ValueError for any other content."""
    try:
        head, offer = (json.loads(content["unalike"][key]) or {} for key in ("head", "offer"))
        arrays = content["arrays"]
        body = arrays["body"].numpy().tobytes() if "body" in arrays else b""
    except (AttributeError, EOFError, KeyError, RecursionError, TypeError) as error:
        raise ValueError(f"it lacks {error}") from None
    if not isinstance(head, dict) or not isinstance(offer, dict):
        raise ValueError("its head is not a JSON object")
    return head, body, offer
