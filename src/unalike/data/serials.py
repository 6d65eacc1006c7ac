"""Dates that lost their format in a spreadsheet, and so are its counts of days."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from unalike.core.errors import InputError
from unalike.data.parsing import DATE, NUMBER, WORD, parse
from unalike.data.table import Table

_1970 = 25569
"""The serial number of the day that dates are counted from here."""
_NEAR = 20 * 365
_SERIAL = r"[1-6][0-9]{4}([.,][0-9]+)?$"
_DATED = r"[0-9]{1,4}[-/.年 ]+[^-/.,]{1,9}[-/.月 ]+[0-9]|[A-Za-z]{3,9}\.?[- ][0-9]{1,2},?[- ][0-9]"
_EITHER = re.compile(f"{_SERIAL}|{_DATED}")


def refuse_serials(table: Table, columns: Iterable[str], missing: Sequence[str]) -> None:
    """Refuse a column that has dates in some rows, and in others their serial numbers.

    They are not converted, as spreadsheets count from 1900 or from 1904.
    """
    for name in columns:
        if not any(map(_EITHER.match, table.first_cells(name))):
            continue
        text = table.text(name)
        if not all(text.str.contains(f"^({form})").any() for form in (_SERIAL, _DATED)):
            continue
        cells = parse(text, missing)
        dates = np.flatnonzero(cells.kinds == DATE)
        if not len(dates):
            continue
        days, known = cells.values - _1970, cells.values[dates]
        near = (days > known.min() - _NEAR) & (days < known.max() + _NEAR)
        serials = np.flatnonzero((cells.kinds == NUMBER) & near)
        if len(serials) and 2 * (len(serials) + len(dates)) > np.sum(cells.kinds >= WORD):
            raise InputError(
                f"{table.describe(name, int(serials[0]))}, and {table.place(int(dates[0]))} has a "
                "date there. The number seems to be a spreadsheet's serial number of a date. "
                "Format such cells as dates, and save the file again."
            )
