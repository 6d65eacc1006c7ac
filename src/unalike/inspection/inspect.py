"""An inspection from start to end: both halves in one process, and the findings in words."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits

from unalike.core.errors import listed, quoted
from unalike.data.agreement.server import FREE_TEXT, IDENTIFIER
from unalike.data.config.settings import DataSettings
from unalike.data.encoding.encoding import Category, Encoding, Number, TableInputs
from unalike.data.prepared import PreparedData
from unalike.data.survey import LocalSurvey
from unalike.data.table.names import heading
from unalike.inspection.client import InspectionClient
from unalike.inspection.projection import RowProjection
from unalike.inspection.questions import declare_channels
from unalike.inspection.server import ask_clients

_NAMED = 5


def inspect_data(prepared: PreparedData, settings: DataSettings, seed: int) -> dict[str, Any]:
    """Plain JSON, as docs/inspect.md lists it. Only training rows are read."""
    rows, view = prepared.rows, RowProjection(prepared.encoding, seed)
    spans = {name: rows.span(client, "train") for client, name in enumerate(rows.names)}
    clients = {
        name: InspectionClient(name, rows.x[at], rows.y[at], view) for name, at in spans.items()
    }
    survey = LocalSurvey(
        {name: own.answer for name, own in clients.items()}, partial(declare_channels, view)
    )
    # The products are small, and threads would spend ten times as long in waiting.
    with threadpool_limits(1):
        found = ask_clients(survey.broadcast, view, rows.names)
    found["suspects"] += [
        {"column": name, "kind": "identifier", "used": False, "why": why}
        for name, why in prepared.aside.items()
        if why in (IDENTIFIER, FREE_TEXT)
    ]
    return {
        "format": 1,
        "findings": [*_describe_shifts(found), *_describe_suspects(found["suspects"])],
        "columns": _describe_columns(prepared.encoding, settings, prepared.aside),
        **found,
        "notices": list(prepared.notices),
        "bytes_up": survey.bytes_up,
        "bytes_down": survey.bytes_down,
    }


def _describe_columns(
    encoding: Encoding, settings: DataSettings, aside: Mapping[str, str]
) -> list[dict[str, Any]]:
    if not isinstance(encoding.features, TableInputs):
        return []
    roles = settings.roles | {"target": encoding.target.name}
    taken = set(map(heading, roles.values()))
    unused = {name: "in data.ignore" for name in settings.ignore if heading(name) not in taken}
    return [
        *({"name": name, "kind": role} for role, name in roles.items()),
        *map(_describe_input, encoding.features.columns),
        *({"name": n, "kind": "unused", "why": why} for n, why in {**unused, **aside}.items()),
    ]


def _describe_input(column: Number | Category) -> dict[str, Any]:
    found = {"name": column.name, "kind": column.kind, "missing": column.indicator}
    if isinstance(column, Category):
        return found | {"values": list(column.values)}
    return found | {"mean": column.mean, "spread": column.scale}


def _describe_shifts(found: Mapping[str, Any]) -> Iterator[str]:
    if sum(client["rows"] > 0 for client in found["clients"].values()) < 2:
        yield "Only one client has training rows, so there is nothing to compare."
        return
    label, feature, concept = (found["shifts"][kind] for kind in ("label", "feature", "concept"))
    if label["found"]:
        what = "shares of the classes" if found["target"]["classes"] else "distributions of targets"
        like = f" The nearest Dirichlet alpha is {found['alpha']:.3g}." if found["alpha"] else ""
        yield f"Label shift: the clients have different {what}{_most(label)}.{like}"
    if feature["found"]:
        columns = feature["columns"]
        where = f" It is largest in {listed(columns, _NAMED)}." if columns else ""
        yield (
            "Feature shift: the clients' inputs differ by more than their targets explain"
            f"{_most(feature)}.{where}"
        )
    if concept["found"]:
        yield (
            "Concept shift: like inputs have different targets from client to client"
            f"{_most(concept)}. Check that all record the target in one way."
        )
    if absent := [kind for kind, shift in found["shifts"].items() if not shift["found"]]:
        kinds = " or ".join(filter(None, [", ".join(absent[:-1]), absent[-1]]))
        yield f"No {kinds} shift was found. Few rows can hide one."


def _most(shift: Mapping[str, Any]) -> str:
    return f", most of all {listed(shift['clients'], _NAMED)}" if shift["clients"] else ""


def _describe_suspects(suspects: list[dict[str, Any]]) -> Iterator[str]:
    used = [suspect for suspect in suspects if suspect["used"]]
    for suspect in used[:_NAMED]:
        name, why = quoted(suspect["column"]), suspect["why"]
        if suspect["kind"] == "leak":
            yield (
                f"{name} may leak the target: {why}. Unless it is known at the time of a "
                "prediction, list it in data.ignore."
            )
        else:
            yield f"{name} may be an identifier: {why}. If it is one, list it in data.ignore."
    if more := [suspect["column"] for suspect in used[_NAMED:]]:
        yield f"Also suspect: {listed(more)}."
    if aside := [suspect["column"] for suspect in suspects if not suspect["used"]]:
        yield f"Set aside as identifiers or free text: {listed(aside)}."
