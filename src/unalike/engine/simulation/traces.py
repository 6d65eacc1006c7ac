"""A file of what each client's device can do, perhaps from a given time on."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from unalike.core.errors import InputError, listed, quoted, suggestion
from unalike.data.config.settings import DataSettings
from unalike.data.io.formats import read_table
from unalike.data.splitting.partitions import read_names
from unalike.data.table.cells import Cells
from unalike.data.table.names import canonical
from unalike.data.table.parsing import NUMBER, PADDED

AMOUNTS, CHANCES = ("speed", "bandwidth", "memory", "battery"), ("availability", "dropout")

Trace = dict[tuple[str, int], list[tuple[float, float]]]
"""For a trait and a client's number: each time from which a value holds, and that value."""


def read_trace(path: str, clients: Sequence[str]) -> Trace:
    try:
        return _read(Path(path), clients)
    except InputError as error:
        # The reader offers a setting that bears on the data alone.
        said = re.sub(r"or list .* in data\.missing", "or leave it empty", str(error))
        raise InputError(f"clock.trace: {said}") from None


def _read(path: Path, clients: Sequence[str]) -> Trace:
    table, known = read_table(path, DataSettings(), ["client"]), ["time", *AMOUNTS, *CHANCES]
    client = table.require("client", "it names each row's client")
    columns = {key: own for key in known if (own := table.headings.find(key)) is not None}
    for name in table.columns:
        if name not in (client, *columns.values()):
            raise InputError(f"{table.name} has a column {quoted(name)}. {suggestion(name, known)}")
    if not (columns.keys() - {"time"} and len(table)):
        raise InputError(f"{table.name} gives no value. Add rows, with any of {listed(known[1:])}.")
    rows, cells = np.arange(len(table)), Cells(table, list(columns.values()), DataSettings())
    names, owners = read_names(table, client, rows)
    numbers = {canonical(name): number for number, name in enumerate(clients)}
    for place, name in enumerate(names):
        if canonical(name) not in numbers:
            cell = table.describe(client, int((owners == place).argmax()))
            raise InputError(f"{cell}, which is no client. {suggestion(name, clients)}")
    values = {key: cells.as_values(own, rows, [NUMBER, PADDED], "") for key, own in columns.items()}
    times = np.nan_to_num(values.get("time", np.zeros(len(rows))))
    owned = [numbers[canonical(name)] for name in names]
    trace: dict[tuple[str, int], dict[float, float]] = {}
    for key, column in values.items():
        for row in np.flatnonzero(~np.isnan(column)).tolist():
            if wanted := _wanted(key, column[row]):
                raise InputError(f"{cells.describe(columns[key], row)}. Make it {wanted}.")
            if key != "time":
                steps = trace.setdefault((key, owned[owners[row]]), {})
                if times[row] in steps:
                    cell = cells.describe(columns[key], row)
                    raise InputError(f"{cell}, and an earlier row has it for that time. Keep one.")
                steps[float(times[row])] = float(column[row])
    return {key: sorted(steps.items()) for key, steps in trace.items()}


def _wanted(key: str, value: float) -> str | None:
    if key in CHANCES:
        return None if 0 <= value <= 1 else "a chance from 0 to 1"
    if key == "time":
        return None if 0 <= value < np.inf else "a number of seconds from 0 on"
    return None if 0 < value < np.inf else "a number above 0"
