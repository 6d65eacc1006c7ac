"""Stata, SPSS and SAS files, with the cells that those programs show."""

import io
import re
from collections.abc import Mapping
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from unalike.core.errors import InputError, printable, require
from unalike.data.io.content import TableFile, read_content, stem
from unalike.data.io.frames import from_frame
from unalike.data.table import limits
from unalike.data.table.table import Table, certain

_STARTS = {
    "dta": re.compile(rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01\0"),
    "sav": re.compile(rb"\$FL[23]@"),
    "por": re.compile(rb".{40}ASCII SPSS PORT FILE", re.DOTALL),
    "sas7bdat": re.compile(rb"\0{12}\xc2\xea\x81\x60"),
    "xport": re.compile(rb"HEADER RECORD\*{7}LIB"),
}
_PROGRAMS = {"dta": "Stata", "sav": "SPSS", "por": "SPSS", "sas7bdat": "SAS", "xport": "SAS"}
_XPORT_RECORD = 80

_DAY = 86400
_FARTHEST = 1e12
"""Seconds from 1970. polars panics far beyond that, and no such year is read as a date anyway."""
_1582, _1960 = ((start - date(1970, 1, 1)).days for start in (date(1582, 10, 14), date(1960, 1, 1)))
# pyreadstat knows only some widths of some formats, and leaves other dates as plain numbers.
_DATES: dict[str, list[tuple[str, float, int]]] = {
    "Stata": [(r"%-?t?d.*", _DAY, _1960), (r"%-?t[cC].*", 0.001, _1960)],
    "SPSS": [(r"([AEJS]?DATE|DATETIME|YMDHMS|(Q|MO|WK)YR)[\d.]*", 1, _1582)],
    "SAS": [
        (r"(DATETIME|(DATE|MDY)AMPM|DT[A-Z]+|NLDATM[A-Z]*|(IS|[BE])8601D[NTXZ])[\d.]*", 1, _1960),
        (
            r"(DATE|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|MONYY|YYMON|JULIAN"
            r"|(WEEK|WORD)DAT[EX]|NLDATE[A-Z]*|EURDF(DD|DE|MY|WDX|WKX)|(IS|[BE])8601DA)[\d.]*",
            _DAY,
            _1960,
        ),
    ],
}
"""Display formats, each with the seconds in its unit and the day that it counts from."""
_STATA_CLOCK = re.compile(r"%-?t[cC][Hh]{2}[:.MSsamAP_]*")
_STATA_PERIOD = re.compile(r"%-?t([wmqh]).*")
_PERIODS = {"w": (52, 7, "d"), "m": (12, 1, "mo"), "q": (4, 3, "mo"), "h": (2, 6, "mo")}
"""How many a year has, and the length of one."""
_NO_ANSWER = re.compile(r"9*[7-9]|7+|8+")


def find_program_format(content: bytes) -> str | None:
    return next((kind for kind, start in _STARTS.items() if start.match(content)), None)


def read_statistical(file: TableFile) -> Table:
    """Labels stand for their codes, dates are dates, and every kind of missing value is blank."""
    content, kind = file.content, find_program_format(file.content) or ""
    source, program, charset = file.name, _PROGRAMS[kind], file.settings.charset
    require("stats", f"{source} is a file of {program}, which", "pyreadstat")
    if kind == "xport" and len(content) % _XPORT_RECORD:
        raise InputError(f"{source} is cut short. Copy it again.")
    # The other formats say what their encoding is.
    unnamed = kind == "xport" or (kind == "dta" and not content.startswith(b"<"))
    parsed = partial(_parse, content, kind, source, **({"encoding": charset} if unnamed else {}))
    about = parsed(metadataonly=True)[1]
    limits.check_shape(source, about.number_rows or 1, about.number_columns)
    cells, about = parsed(disable_datetime_conversion=True)
    catalogue = _read_catalogue(file.path) if program == "SAS" else {}
    columns = []
    for name, values in cells.items():
        stored = about.readstat_variable_types[name]
        dtype = {"string": pl.String, "float": pl.Float32}.get(stored, pl.Float64)
        column = pl.Series(name, values, dtype, strict=False)
        shown = about.original_variable_types.get(name) or ""
        labels = about.variable_value_labels.get(name) or catalogue.get(_bare(shown), {})
        dates = None if stored == "string" else _to_dates(column, program, shown)
        columns.append(_apply_labels(column, labels) if dates is None else dates.alias(name))
    return from_frame(pl.DataFrame(columns), source, first=1)


def _parse(content: bytes, kind: str, source: str, **options: Any) -> tuple[Any, Any]:
    import pyreadstat

    read = getattr(pyreadstat, f"read_{kind}")
    try:
        return read(io.BytesIO(content), output_format="dict", **options)
    except UnicodeDecodeError:
        raise InputError(
            f"{source} holds text that is not UTF-8. Name its encoding in data.charset, such as "
            '"cp1252", or export it as CSV.'
        ) from None
    except Exception as error:  # Damage surfaces as all kinds.
        raise InputError(
            f"Cannot read {source}: it may be damaged or cut short ({printable(str(error))}). "
            "Save it again, or export it as CSV."
        ) from None


def _read_catalogue(path: Path) -> dict[str, dict[Any, str]]:
    """SAS keeps value labels in another file, by the names of their formats."""
    for name in (stem(path), "formats"):
        if (file := path.with_name(f"{name}.sas7bcat")).is_file():
            about = _parse(read_content(file), "sas7bcat", printable(file.name))[1]
            return {_bare(shown): labels for shown, labels in about.value_labels.items()}
    return {}


def _bare(shown: str) -> str:
    return shown.upper().rstrip("0123456789.")


def _to_dates(numbers: pl.Series, program: str, shown: str) -> pl.Series | None:
    """The dates that the format shows, if it does. A time without a date is its seconds."""
    if _STATA_CLOCK.fullmatch(shown):
        return _apply_labels(numbers / 1000 % _DAY, {})
    if period := _STATA_PERIOD.fullmatch(shown):
        in_a_year, length, unit = _PERIODS[period[1]]
        bounded = pl.lit(numbers).clip(-20_000 * in_a_year, 20_000 * in_a_year)
        count = bounded.floor().cast(pl.Int32, strict=False)
        offset = pl.format("{}" + unit, count % in_a_year * length)
        return pl.select(pl.date(1960 + count // in_a_year, 1, 1).dt.offset_by(offset)).to_series()
    for formats, seconds, start in _DATES[program]:
        if re.fullmatch(formats, shown.upper() if program == "SAS" else shown):
            since_1970 = numbers.cast(pl.Float64) * seconds + start * _DAY
            thousandths = (since_1970.clip(-_FARTHEST, _FARTHEST) * 1000).round()
            moments = thousandths.cast(pl.Int64, strict=False).cast(pl.Datetime("ms"))
            return moments.dt.to_string("%F %T%.f").str.strip_suffix(" 00:00:00")
    return None


def _apply_labels(column: pl.Series, labels: Mapping[Any, str]) -> pl.Series:
    textual = column.dtype == pl.String
    labels = {c: word for c, word in labels.items() if word and isinstance(c, str) == textual}
    if textual:
        return column.replace(labels) if labels else column
    column = column.fill_nan(None)
    text = certain(column).str.strip_suffix(".0")
    if labels := _keep_meant(labels, set(column.drop_nulls().unique()) if labels else set()):
        words = {float(code): word for code, word in labels.items()}
        return column.cast(pl.Float64).replace_strict(words, default=None).fill_null(text)
    return text


def _keep_meant(labels: Mapping[float, str], values: set[float]) -> Mapping[float, str]:
    """On a scale, such as 0 "no pain" to 10 "worst", labels only describe the numbers.

    A code beyond the scale, such as -1 or 99 "refused", keeps its label: it is no measurement.
    """
    plain = values - labels.keys()
    if len(plain) < max(2, len(values - plain)):
        return labels
    low, high = min(plain), max(plain)
    return {
        code: word
        for code, word in labels.items()
        if code < 0 <= low or (code > high + 1 and _NO_ANSWER.fullmatch(f"{code:.0f}"))
    }
