"""`inspection.json`: what `inspect` shows, less the figures that rest on a few people."""

from typing import Any

import numpy as np

from unalike.core.errors import without_cells
from unalike.data.prepared import PreparedData
from unalike.inspection.label_counts import counts_by_client

_OF_SHARES = ("shares", "entropy", "jensen_shannon", "wasserstein")


def without_small_cells(found: dict[str, Any], data: PreparedData) -> dict[str, Any]:
    plain = data.plain
    rows, target = plain.rows, plain.encoding.target
    labels = rows.y[: rows.bounds[0, -1]].numpy()
    if target.classes is None:
        edges = (np.array(found["target"]["edges"]) - target.mean) / target.scale
        labels = edges.searchsorted(labels)
    counts = counts_by_client(rows, labels, len(found["target"]["shares"]))
    clients = {}
    for number, name in enumerate(rows.names):
        own = found["clients"][name]
        if rows.too_few(rows.span(number, "train")):
            own = {"rows": own["rows"]}
        elif None in counts[name]:
            # The distances follow from the shares, and with two classes give them away.
            own = own | dict.fromkeys(_OF_SHARES)
        clients[name] = own
    stored: dict[str, Any] = found | {
        "clients": clients,
        "notices": list(map(without_cells, found["notices"])),
    }
    if any(own["rows"] and own.get("shares") is None for own in clients.values()):
        stored |= {"pairs": None, "distances": None}
        stored["target"] = found["target"] | {"shares": None, "entropy": None}
    if target.classes is None:
        # Each edge lies between two rows' values, and with few rows near both.
        stored["target"] = stored["target"] | {"edges": None}
    return stored
