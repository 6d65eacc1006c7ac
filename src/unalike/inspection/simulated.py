"""Both halves of an inspection in one process."""

from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits

from unalike.data.agreement.exchange import LocalSurvey
from unalike.data.config.settings import DataSettings
from unalike.data.prepare import PreparedData
from unalike.inspection.client import InspectionClient
from unalike.inspection.columns import describe_columns, suspects_set_aside
from unalike.inspection.findings import findings
from unalike.inspection.projection import RowProjection
from unalike.inspection.questions import channels
from unalike.inspection.server import inquire


def inspect_data(prepared: PreparedData, settings: DataSettings, seed: int) -> dict[str, Any]:
    """Plain JSON, as docs/inspect.md lists it. Only training rows are read."""
    rows, view = prepared.rows, RowProjection(prepared.encoding, seed)
    spans = {name: rows.span(client, "train") for client, name in enumerate(rows.names)}
    clients = {
        name: InspectionClient(name, rows.x[at], rows.y[at], view) for name, at in spans.items()
    }
    exchange = LocalSurvey(clients, partial(channels, view))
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
