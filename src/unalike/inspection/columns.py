"""How each column was read, from the encoding that the clients agreed on."""

from collections.abc import Mapping
from typing import Any

from unalike.data.agreement.server import FREE_TEXT, IDENTIFIER
from unalike.data.config.settings import DataSettings
from unalike.data.encoding.encoding import Category, Encoding, Number, TableInputs
from unalike.data.table.names import heading


def describe_columns(
    encoding: Encoding, settings: DataSettings, aside: Mapping[str, str]
) -> list[dict[str, Any]]:
    if not isinstance(encoding.features, TableInputs):
        return []
    roles = settings.roles | {"target": encoding.target.name}
    taken = set(map(heading, roles.values()))
    unused = {name: "in data.ignore" for name in settings.ignore if heading(name) not in taken}
    return [
        *({"name": name, "kind": role} for role, name in roles.items()),
        *map(_input, encoding.features.columns),
        *({"name": n, "kind": "unused", "why": why} for n, why in {**unused, **aside}.items()),
    ]


def _input(column: Number | Category) -> dict[str, Any]:
    found = {"name": column.name, "kind": column.kind, "missing": column.indicator}
    if isinstance(column, Category):
        return found | {"values": list(column.values)}
    return found | {"mean": column.mean, "spread": column.scale}


def suspects_set_aside(aside: Mapping[str, str]) -> list[dict[str, Any]]:
    return [
        {"column": name, "kind": "identifier", "used": False, "why": why}
        for name, why in aside.items()
        if why in (IDENTIFIER, FREE_TEXT)
    ]
