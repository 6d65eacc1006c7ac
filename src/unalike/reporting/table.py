"""One table in every form: exact in CSV, and rounded for the page, LaTeX and the terminal."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median_low
from typing import Any, Literal, Self

import polars as pl

from unalike.reporting.escapes import csv_text, latex

Kind = Literal["text", "count", "score", "gain", "interval", "range", "share", "bytes"]
"""How a column is rounded. An interval and a range are pairs, and only the interval is signed."""
Columns = Mapping[str, tuple[str | None, Kind]]
"""Each key's heading and kind. A column without a heading is only in the CSV."""

_PAIRS = ("interval", "range")
_ROWS_ON_A_SHEET = 40


@dataclass(frozen=True)
class ReportTable:
    """A row for each record. The key "rows.test" stands for `record["rows"]["test"]`.

    `name` is that of the file in `tables/` which has all of it.
    """

    name: str
    columns: Columns
    records: Sequence[Mapping[str, Any]]

    def select(self, headings: Mapping[str, str]) -> Self:
        """Only the columns with these keys, under these headings."""
        return replace(self, columns={k: (own, self.columns[k][1]) for k, own in headings.items()})

    def values(self, key: str) -> list[Any]:
        outer, dot, inner = key.partition(".")
        return [own.get(outer, {}).get(inner) if dot else own.get(key) for own in self.records]

    def cells(self, key: str, digits: str | None = None, blank: str = "") -> list[str]:
        """A column as text. `digits`, such as ".3f", fixes the format, and makes shares whole."""
        values = self.values(key)
        form = _formatter(self.columns[key][1], [own for own in values if own is not None], digits)
        return [blank if value is None else form(value) for value in values]

    @cached_property
    def shown(self) -> dict[str, tuple[str, Kind]]:
        """The columns that have a heading and any value."""
        return {
            key: (heading, kind)
            for key, (heading, kind) in self.columns.items()
            if heading and any(value is not None for value in self.values(key))
        }

    def csv(self, header: bool = True) -> str:
        exact = {}
        for key, (_, kind) in self.columns.items():
            name, values = _unicode(key), self.values(key)
            if kind in _PAIRS:
                for i, end in enumerate(("low", "high")):
                    exact[f"{name}_{end}"] = pl.Series(
                        [v and v[i] for v in values], dtype=pl.Float64
                    )
            elif kind == "text":
                exact[name] = pl.Series([own and _unicode(own) for own in values], dtype=pl.String)
            else:
                exact[name] = pl.Series(values, strict=False)
        return csv_text(exact, header)

    def tex(self) -> str:
        def line(cells: Sequence[str]) -> str:
            return " & ".join(cells) + r" \\"

        def escaped(key: str) -> list[str]:
            if self.shown[key][1] == "text":
                return list(map(latex, self.cells(key)))
            return [cell.replace("%", r"\%").replace("-", "$-$") for cell in self.cells(key)]

        rows = list(zip(*map(escaped, self.shown)))
        long = len(rows) > _ROWS_ON_A_SHEET
        form = "longtable" if long else "tabular"
        sides = "".join("l" if kind == "text" else "r" for _, kind in self.shown.values())
        lines = [
            rf"% Needs \usepackage{{booktabs{',longtable' * long}}}",
            rf"\begin{{{form}}}{{{sides}}}",
            r"\toprule",
            line([latex(heading) for heading, _ in self.shown.values()]),
            r"\midrule" + r"\endhead" * long,
            *map(line, rows),
            r"\bottomrule",
            rf"\end{{{form}}}",
        ]
        return "\n".join(lines) + "\n"


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"


def rounding(values: Sequence[float], digits: int, sign: str = "") -> Callable[[float], str]:
    """The same decimals for all, so that a typical value has `digits` that count."""
    typical = median_low([abs(value) for value in values if value] or [1])
    decimals = max(digits - 1 - math.floor(math.log10(typical)), 0)

    def rounded(value: float) -> str:
        plain = decimals < 8 and abs(value) < 1e9
        return f"{value:{sign}z,.{decimals}f}" if plain else f"{value:{sign}.{digits}g}"

    return rounded


def _formatter(kind: Kind, values: Sequence[Any], digits: str | None) -> Callable[[Any], str]:
    def number(values: Sequence[float], count: int, sign: str = "") -> Callable[[float], str]:
        return f"{{:{sign}{digits}}}".format if digits else rounding(values, count, sign)

    if kind in _PAIRS:
        end = number([end for pair in values for end in pair], 2, "+" * (kind == "interval"))
        return lambda pair: f"{end(pair[0])} to {end(pair[1])}"
    if kind in ("score", "gain"):
        return number(values, 4) if kind == "score" else number(values, 2, "+")
    if kind == "share":
        percent = "{:.0f}".format if digits else rounding([100 * own for own in values], 3)
        return lambda value: f"{percent(100 * value)}%"
    return format_bytes if kind == "bytes" else "{:,}".format if kind == "count" else str


def _unicode(text: str) -> str:
    """A name that came from a file's name need not be valid Unicode."""
    return text.encode(errors="backslashreplace").decode()
