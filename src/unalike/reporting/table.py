"""One table in three forms: exact in CSV, and rounded for LaTeX and the page."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low
from typing import Any, Literal

import polars as pl

from unalike.reporting.escapes import inert, latex

Kind = Literal["text", "count", "score", "gain", "interval", "range", "share", "bytes"]

_PAIRS = ("interval", "range")
_ROWS_ON_A_SHEET = 40


def size(count: float) -> str:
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


@dataclass(frozen=True)
class ReportColumn:
    """Without a `heading`, it is only in the CSV. An interval is signed, and a range is not."""

    name: str
    heading: str | None
    kind: Kind
    values: Sequence[Any]

    @cached_property
    def cells(self) -> list[str]:
        form = self._form([value for value in self.values if value is not None])
        return ["" if value is None else form(value) for value in self.values]

    def _form(self, known: Sequence[Any]) -> Callable[[Any], str]:
        if self.kind in _PAIRS:
            ends = [end for pair in known for end in pair]
            end = rounding(ends, 2, "+" * (self.kind == "interval"))
            return lambda pair: f"{end(pair[0])} to {end(pair[1])}"
        if self.kind in ("score", "gain"):
            return rounding(known, 4) if self.kind == "score" else rounding(known, 2, "+")
        if self.kind == "bytes":
            return size
        if self.kind == "share":
            percent = rounding([100 * value for value in known], 3)
            return lambda value: f"{percent(100 * value)}%"
        return "{:,}".format if self.kind == "count" else str

    def exact(self) -> Iterator[tuple[str, pl.Series]]:
        if self.kind in _PAIRS:
            for i, end in enumerate(("low", "high")):
                yield (
                    f"{self.name}_{end}",
                    pl.Series([v and v[i] for v in self.values], dtype=pl.Float64),
                )
        elif self.kind == "text":
            yield self.name, _text(self.values)
        else:
            yield self.name, pl.Series(self.values, strict=False)


@dataclass(frozen=True)
class ReportTable:
    """`name` is that of the file which has it all."""

    name: str
    columns: Sequence[ReportColumn]

    @cached_property
    def shown(self) -> list[ReportColumn]:
        return [c for c in self.columns if c.heading and any(v is not None for v in c.values)]

    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*(column.cells for column in self.shown)))

    def csv(self, headed: bool = True) -> str:
        names, series = zip(*(pair for column in self.columns for pair in column.exact()))
        header = _text(names).to_frame().transpose()
        cells = pl.DataFrame({str(i): own for i, own in enumerate(series)})
        parts = (header, cells) if headed else (cells,)
        return "".join(part.write_csv(include_header=False) for part in parts)

    def tex(self) -> str:
        def line(cells: Sequence[str]) -> str:
            return " & ".join(cells) + r" \\"

        def escaped(column: ReportColumn) -> list[str]:
            if column.kind == "text":
                return list(map(latex, column.cells))
            return [cell.replace("%", r"\%").replace("-", "$-$") for cell in column.cells]

        rows = list(zip(*map(escaped, self.shown)))
        long = len(rows) > _ROWS_ON_A_SHEET
        form = "longtable" if long else "tabular"
        sides = "".join("l" if column.kind == "text" else "r" for column in self.shown)
        lines = [
            rf"% Needs \usepackage{{booktabs{',longtable' * long}}}",
            rf"\begin{{{form}}}{{{sides}}}",
            r"\toprule",
            line([latex(column.heading or "") for column in self.shown]),
            r"\midrule" + r"\endhead" * long,
            *map(line, rows),
            r"\bottomrule",
            rf"\end{{{form}}}",
        ]
        return "\n".join(lines) + "\n"


def _text(values: Sequence[str | None]) -> pl.Series:
    # A name that came from a file's name need not be valid Unicode.
    valid = [value and value.encode(errors="backslashreplace").decode() for value in values]
    return inert(pl.Series(valid, dtype=pl.String))
