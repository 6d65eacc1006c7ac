"""Encoded rows, with what was found on the way to them."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from unalike.core.messages import digest
from unalike.data.encoding.encoding import Encoding
from unalike.data.rows import Rows
from unalike.data.table.strata import Strata
from unalike.data.table.table import Ints


@dataclass(frozen=True)
class PreparedData:
    """`fingerprint` changes with any value, label, client or split. Bytes are the exchange's.

    `aside` has the columns that the agreement did not use, each with the reason.
    """

    rows: Rows
    encoding: Encoding
    fingerprint: str
    notices: list[str]
    bytes_up: int = 0
    bytes_down: int = 0
    aside: dict[str, str] = field(default_factory=dict)
    strata: Strata = field(default_factory=dict)


def fingerprint(
    rows: Rows, encoding: Encoding, texts: Iterable[tuple[list[str], Ints]] = ()
) -> str:
    places = {"bounds": torch.from_numpy(rows.bounds), "origin": torch.from_numpy(rows.origin)}
    public = {} if rows.public is None else {"public": rows.public}
    if rows.periods is not None:
        places["periods"] = torch.from_numpy(rows.periods)
    tensors = digest({"x": rows.x, "y": rows.y, **places, **public})
    summed = hashlib.sha256(json.dumps([rows.names, encoding.to_json(), tensors]).encode())
    if rows.contexts is not None:
        summed.update(rows.contexts.mark.encode())
    # The text too: encoding hides a change from one unseen category to another.
    for words, codes in texts:
        summed.update(json.dumps(words).encode() + codes.tobytes())
    return summed.hexdigest()
