"""`data.test_from` in one spelling, so that every site reads the same moment in it."""

import math
import re
from contextlib import suppress
from datetime import date, datetime, timedelta

from unalike.core.errors import quoted

_WANTED = "Write a date like 2024-01-31, or a number if data.time holds numbers."


def spell_cut_off(given: object, dates: object) -> float | str:
    """A number, or an ISO date. It takes what a table's cells may hold. `dates` is `data.dates`."""
    if isinstance(given, date):
        return given.isoformat()
    if isinstance(given, int | float) and not isinstance(given, bool) and math.isfinite(given):
        return given
    if not isinstance(given, str):
        raise ValueError(f"it is neither a date nor a number. {_WANTED}")
    text = given.strip()
    if re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]{1,15})?", text):
        return float(text) if "." in text else int(text)
    if month := re.fullmatch(r"([0-9]{4})[-/]([0-9]{1,2})", text):
        text = f"{month[1]}-{month[2]:0>2}-01"
    with suppress(ValueError):
        datetime.fromisoformat(text)
        return text
    readings = _list_readings(text)
    if not readings:
        raise ValueError(f"{quoted(given)} is not a date. {_WANTED}")
    if len(readings) > 1 and dates is None:
        raise ValueError(f"{quoted(given)} may be {' or '.join(readings)}. Write the one you mean.")
    return readings[-1 if dates == "month-first" else 0]


def _list_readings(text: str) -> list[str]:
    """With the day first, and then with the month first, where those differ."""
    import polars as pl  # Most settings need no table.

    from unalike.data.table.parsing import DATE, parse

    parsed = parse(pl.Series([text]), [])
    days = [*parsed.values, *parsed.others] if parsed.kinds[0] == DATE else []
    moments = (datetime(1970, 1, 1) + timedelta(seconds=round(own * 86400)) for own in days)
    return [own.isoformat().removesuffix("T00:00:00") for own in moments]
