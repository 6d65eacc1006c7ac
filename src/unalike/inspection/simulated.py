"""Both halves of an inspection in one process."""

from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits

from unalike.data.exchange import Exchange
from unalike.data.prepare import Prepared
from unalike.data.settings import DataSettings
from unalike.inspection.columns import describe_columns, suspects_set_aside
from unalike.inspection.informant import Informant
from unalike.inspection.inquiry import inquire
from unalike.inspection.questions import channels
from unalike.inspection.view import View
from unalike.inspection.words import findings


def inspect_data(prepared: Prepared, settings: DataSettings, seed: int) -> dict[str, Any]:
    """Plain JSON, as docs/inspect.md lists it. Only training rows are read."""
    rows, view = prepared.rows, View(prepared.encoding, seed)
    spans = {name: rows.span(client, "train") for client, name in enumerate(rows.names)}
    clients = {name: Informant(name, rows.x[at], rows.y[at], view) for name, at in spans.items()}
    exchange = Exchange(clients, partial(channels, view))
    # The products are small, and threads would spend ten times as long in waiting.
    with threadpool_limits(1):
        found = inquire(exchange.ask, view, rows.names)
    found["suspects"] += suspects_set_aside(prepared.aside)
    return {
        "format": 1,
        "findings": findings(found),
        "columns": describe_columns(prepared.encoding, settings, prepared.aside),
        **found,
        "notices": list(prepared.notices),
        "bytes_up": exchange.bytes_up,
        "bytes_down": exchange.bytes_down,
    }
