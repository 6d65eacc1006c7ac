"""What each cell of one column can be, judging by that cell alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unalike.data.table.names import DOTS, MISSING, TRUTH, is_number
from unalike.data.table.notation import read_dates, read_numerals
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
        blank = listed.to_numpy() | (
            are_listed(values, missing) & (kinds >= NUMBER) & (forms != EITHER)
        )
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
    readers = ((NUMBER, read_numerals, r"^\D{0,6}\d"), (DATE, read_dates, r"\d\D.*\d\d|\D\d{4}$"))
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
