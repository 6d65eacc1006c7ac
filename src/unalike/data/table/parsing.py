"""What each cell of one column can be, judging by that cell alone.

Numbers are read as spreadsheets dress them (1.234,5 and $1,200 and 12%), and dates as days since
1970. Each word is read both ways where notations differ. `Cells` then settles which a file uses.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unalike.data.table.names import DOTS, MISSING, TRUTH, is_number
from unalike.data.table.table import DOUBTFUL, Ints, factorised

Floats = NDArray[np.float64]
Bytes = NDArray[np.uint8]

_NULLS = (
    *("\\N", "(null)", "[null]", "NaT", "0000-00-00", "0000-00-00 00:00:00", "00.00.0000"),
    *("#NV", "#DIV/0!", "#VALUE!", "#WERT!", "#VALEUR!", "#REF!", "#NUM!", "#NULL!"),
)
"""How databases and spreadsheets write a missing value. These belong to a file's form."""

BLANK, NA, WORD, DATE, YES_NO, NUMBER, PADDED = range(7)
"""Kinds of cell. NA is missing, unless a category has it. PADDED is a number such as 007."""

FIRST, SECOND, EITHER = 1, 2, 3
"""Forms of cell. FIRST has a decimal point, or the day first; EITHER has a value in each form."""


@dataclass
class Parsed:
    """`values` are in the first form where both are possible; `others` has those in the second.

    Of a column of words, `words` has the different texts, and each cell's index among them.
    """

    kinds: Bytes
    forms: Bytes
    values: Floats
    others: Floats
    signs: list[str]
    short_year: int | None = None
    words: tuple[pl.Series, Ints] | None = None


def parse(text: pl.Series, missing: Sequence[str], dots: bool = True) -> Parsed:
    """`missing` has the user's own words and numbers for a missing value."""
    values = _floats(text)
    plain = np.isfinite(values)
    commas = np.zeros_like(plain)
    if len(at := _matching(text, ~plain, ",")):
        # The commonest of the other forms, at nearly the speed of the plain one.
        values[at] = _floats(text.gather(at).str.replace(",", ".", literal=True))
        commas = np.isfinite(values) & ~plain
    numeric = plain | commas
    kinds = numeric * np.uint8(NUMBER)
    points = plain & text.str.contains(".", literal=True).to_numpy()
    forms = points * np.uint8(FIRST) + commas * np.uint8(SECOND)
    others = np.empty(len(text))
    with np.errstate(over="ignore", invalid="ignore"):
        thousands = np.round(values * 1000)
        suspects = (forms > 0) & (thousands / 1000 == values) & (np.abs(values) >= 1)
    doubtful = _matching(text, suspects, f"^{DOUBTFUL}$")
    pointed, forms[doubtful] = plain[doubtful], EITHER
    others[doubtful] = np.where(pointed, thousands[doubtful], values[doubtful])
    values[doubtful] = np.where(pointed, values[doubtful], thousands[doubtful])
    kinds[_matching(text, numeric & (forms == 0), "^0[0-9]+$")] = PADDED
    parsed = Parsed(kinds, forms, values, others, [])
    if len(rest := np.flatnonzero(~numeric)):
        _parse_words(text.gather(rest), rest, parsed, dots)
    if missing:
        listed = text.str.to_lowercase().is_in([word.strip().lower() for word in missing])
        as_number = are_listed(values, missing) & (kinds >= NUMBER) & (forms != EITHER)
        blank = listed.to_numpy() | as_number
        kinds[blank], forms[blank], values[blank] = BLANK, 0, np.nan
    parsed.others = others[forms == EITHER]
    return parsed


def are_listed(values: Floats, missing: Sequence[str]) -> NDArray[np.bool_]:
    return np.isin(values, [float(word) for word in missing if is_number(word.strip())])


def _parse_words(text: pl.Series, rows: Ints, parsed: Parsed, dots: bool) -> None:
    words, codes = factorised(text)
    lower = words.str.to_lowercase()
    first = _floats(lower.replace_strict(TRUTH, default=None, return_dtype=pl.String))
    second = first.copy()
    kinds = np.where(np.isnan(first), WORD, YES_NO)
    kinds[lower.is_in([word.lower() for word in MISSING + _NULLS + DOTS * dots]).to_numpy()] = BLANK
    kinds[(words == "NA").to_numpy()] = NA
    dated = r"\d\D.*\d\d|\D\d{4}$|^\d{4}\D\d\D\d"
    readers = (NUMBER, _read_numerals, r"^\D{0,6}\d"), (DATE, _read_dates, dated)
    for kind, reader, sieve in readers:
        at = np.flatnonzero((kinds == WORD) & words.str.contains(sieve).to_numpy())
        if not len(at):
            continue
        read = reader(words.gather(at))
        first[at], second[at] = read["first"].to_numpy(), read["second"].to_numpy()
        found = ~(np.isnan(first[at]) & np.isnan(second[at]))
        kinds[at[found]] = kind
        if kind == NUMBER:
            parsed.signs = read["sign"].filter(found).drop_nulls().unique().sort().to_list()
        elif len(short := at[found & read["short"].fill_null(False).to_numpy()]):
            parsed.short_year = int(rows[np.isin(codes, short).argmax()])
    forms = np.where(first == second, 0, FIRST * ~np.isnan(first) + SECOND * ~np.isnan(second))
    parsed.kinds[rows], parsed.forms[rows] = kinds[codes], forms[codes]
    parsed.values[rows] = np.where(np.isnan(first), second, first)[codes]
    parsed.others[rows] = second[codes]
    if len(rows) == len(parsed.kinds) and (kinds == WORD).any():
        parsed.words = words, codes


def _matching(text: pl.Series, among: NDArray[np.bool_], pattern: str) -> Ints:
    rows = np.flatnonzero(among)
    if 2 * len(rows) > len(text):
        return rows[text.str.contains(pattern).to_numpy()[rows]]
    return rows[text.gather(rows).str.contains(pattern).to_numpy()] if len(rows) else rows


def _floats(text: pl.Series) -> Floats:
    return text.cast(pl.Float64, strict=False).to_numpy(writable=True)


_SIGN = r"(?:[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|CNY|RMB|JPY|kr\.?|zł|元)"
_DRESSED = (
    rf"^(?<open>\()?(?<minus>[-+])?(?<before>{_SIGN}|%)?\s*(?<inner>-)?"
    r"(?<body>[.,]?[0-9](?:[0-9.,'\s]*[0-9])?)(?<power>[eE][-+]?[0-9]+)?"
    rf"\s?(?<after>{_SIGN}|%)?(?<trailing>-)?(?<close>\))?$"
)
_CLOCK = (
    r"^(?:(?<days>-?[0-9]+) days?,? \+?)?(?<minus>-)?"
    r"(?<hours>[0-9]+):(?<minutes>[0-5][0-9]):(?<seconds>[0-5][0-9](?:\.[0-9]+)?)$"
)
_PLAINER = {chr(0xFEE0 + ord(mark)): mark for mark in "0123456789.,-+%"} | {
    "\u2212": "-",
    "\u2013": "-",
    "\u2019": "'",
}


def _read_numerals(words: pl.Series) -> pl.DataFrame:
    """Each word's value with a decimal point (`first`) and with a decimal comma (`second`).

    A value is null where the word is no number in that form. `sign` is its currency or percent
    sign, which is dropped: 12% is 12. A duration or a time of day is its seconds.
    """
    plain = words.str.replace_many(_PLAINER)
    # Accountants write $ (12), and SAP writes 12- EUR.
    plain = plain.str.replace(rf"^({_SIGN})\s*\(", "($1").str.replace(rf"-\s*({_SIGN})$", "${1}-")
    parts = plain.str.extract_groups(_DRESSED).struct.unnest()
    has = {name: pl.col(name).is_not_null() for name in parts.columns}
    minuses = pl.sum_horizontal(has["open"], pl.col("minus") == "-", has["inner"], has["trailing"])
    sound = (has["open"] == has["close"]) & (minuses <= 1)
    factor = pl.when(sound).then(1.0 - 2.0 * minuses)
    seconds = _read_durations(plain)
    return parts.select(
        first=pl.coalesce(factor * _read_value(".", ","), seconds),
        second=pl.coalesce(factor * _read_value(",", "."), seconds),
        sign=pl.coalesce("before", "after"),
    )


def _read_durations(words: pl.Series) -> pl.Series:
    parts = words.str.extract_groups(_CLOCK).struct.unnest()
    days, hours, minutes, seconds = parts.drop("minus").cast(pl.Float64)
    sign = 1 - 2 * parts["minus"].is_not_null().cast(pl.Float64)
    return days.fill_null(0) * 86400 + sign * (hours * 3600 + minutes * 60 + seconds)


def _read_value(decimal: str, thousands: str) -> pl.Expr:
    mark = rf"[{thousands}'\s]"
    lakhs = "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" * (thousands == ",")
    form = rf"^(?:[0-9]*|[1-9][0-9]{{0,2}}(?:{mark}[0-9]{{3}})+{lakhs})(?:[{decimal}][0-9]+)?$"
    body = pl.col("body")
    digits = body.str.replace_all(mark, "").str.replace(",", ".", literal=True)
    value = (digits + pl.col("power").fill_null("")).cast(pl.Float64, strict=False)
    return pl.when(body.str.contains(form) & value.is_finite()).then(value)


_DATED = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?<date>.{6,20}?)"
    r"(?:(?:[t:]|,? +)(?<hour>[01]?[0-9]|2[0-3])[:.h](?<minute>[0-5][0-9])"
    r"(?:[:.](?<second>[0-5][0-9](?:\.[0-9]+)?))? ?(?<half>[ap]m)?"
    r" ?(?:z|utc|gmt|(?<side>[-+])(?<hours>[0-9]{2}):?(?<minutes>[0-9]{2})?)?)?$"
)
_DAY, _YEAR, _NAME = "([0-9]{1,2})(?:st|nd|rd|th)?", "([0-9]{4})", r"([a-zäéû]{3,9})\.?"
_ANY_YEAR = "([0-9]{4}|[0-9]{2})"
_SPELLINGS = {
    f"{_YEAR}[-/.年]([0-9]{{1,2}})[-/.月]([0-9]{{1,2}})日?": "$1 $2 $3",
    rf"([0-9]{{1,2}})\. ?([0-9]{{1,2}})\. ?{_YEAR}": "$3 $2 $1",
    r"([0-9]{2})\.([0-9]{2})\.([0-9]{2})": "$3 $2 $1",
    rf"{_DAY}\.?[- /]?{_NAME},?[- /]?{_ANY_YEAR}": "$3 $2 $1",
    f"{_NAME}[- ]{_DAY},?[- ]{_ANY_YEAR}": "$3 $1 $2",
    f"{_NAME}[- ]{_YEAR}": "$2 $1 1",
}
_EITHER_ORDER = f"([0-9]{{1,2}})[-/]([0-9]{{1,2}})[-/]{_ANY_YEAR}"
_MONTHS = (
    "january february march april may june july august september october november december",
    "januar februar märz april mai juni juli august september oktober november dezember",
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
)
_NUMBERS = {"mrz": "3"} | {
    spelled: str(number)
    for months in _MONTHS
    for number, month in enumerate(months.split(), 1)
    for spelled in (month, month[:3], month[:4])
    if spelled != "jui"
}


def _read_dates(words: pl.Series) -> pl.DataFrame:
    """Each word's value with the day first (`first`) and with the month first (`second`).

    A value is null where the word is no date in that order. Times with a zone are brought to UTC.
    `short` marks years of two digits, which are taken to lie from 1969 to 2068.
    """
    plain = words.str.to_lowercase().str.replace_all(r"\s", " ")
    parts = plain.str.extract_groups(_DATED).struct.unnest()
    day_first, month_first = _order_date("$3 $2 $1"), _order_date("$3 $1 $2")
    return parts.with_columns(first=day_first, second_order=month_first).select(
        first=_count_days("first") + _count_seconds() / 86400,
        second=_count_days("second_order") + _count_seconds() / 86400,
        short=pl.col("first").str.contains("^[0-9]{2} "),
    )


def _order_date(either: str) -> pl.Expr:
    """Year, month and day, parted by spaces. `either` orders the dates that may be in either."""
    date = pl.col("date")
    return pl.coalesce(
        pl.when(date.str.contains(f"^{form}$")).then(date.str.replace(f"^{form}$", order))
        for form, order in (_SPELLINGS | {_EITHER_ORDER: either}).items()
    )


def _count_days(column: str) -> pl.Expr:
    year, month, day = (pl.col(column).str.split(" ").list.get(index) for index in range(3))
    century = pl.when(year < "69").then(pl.lit("20")).otherwise(pl.lit("19"))
    year = pl.when(year.str.len_bytes() > 2).then(year).otherwise(century + year)
    spelled = pl.concat_str(year, month.replace(_NUMBERS), day, separator="-")
    return spelled.str.to_date("%Y-%m-%d", strict=False).cast(pl.Float64)


def _count_seconds() -> pl.Expr:
    hour, minute, second, hours, minutes = (
        pl.col(name).cast(pl.Float64).fill_null(0)
        for name in ("hour", "minute", "second", "hours", "minutes")
    )
    half = pl.col("half")
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "pm"))
    ahead = pl.when(pl.col("side") == "-").then(-1).otherwise(1) * (hours * 60 + minutes)
    return (hour * 60 + minute - ahead) * 60 + second
