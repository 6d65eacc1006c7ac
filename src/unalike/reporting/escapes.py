"""Users' text, made to stay text in a spreadsheet, a chart and LaTeX."""

import re
from collections.abc import Mapping

import polars as pl

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_PLOTLY = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "%": "&#37;"})
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    # After a row's end, [ and * would be read as its options. The others form ligatures.
    | {sign: f"{{{sign}}}" for sign in "[]*-`'"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def csv_text(columns: Mapping[str, pl.Series], header: bool = True) -> str:
    """CSV in which no cell and no heading is a formula."""
    headings = _inert(pl.Series(list(columns))).to_frame().transpose()
    cells = [_inert(own) if own.dtype == pl.String else own for own in columns.values()]
    body = pl.DataFrame({str(place): own for place, own in enumerate(cells)})
    return "".join(part.write_csv(include_header=False) for part in [headings] * header + [body])


def _inert(text: pl.Series) -> pl.Series:
    """A spreadsheet would run text such as =1+1. Text such as -1 is only a number."""
    formula = text.str.contains(r"(?s)^[=+\-@\t\r].") & ~text.str.contains(r"^[-+][0-9.,]+$")
    return ("'" + text).zip_with(formula.fill_null(False), text)


def clipped(text: str, limit: int) -> str:
    """On one line, and without its middle if it is too long: names often differ at the end."""
    if len(text) > limit:
        text = f"{text[: limit - limit // 3 - 1]}…{text[-(limit // 3) :]}"
    return _CONTROLS.sub(" ", text)


def label(text: str, limit: int = 28) -> str:
    """For plotly, which reads tags, entities and %{fields} in its labels and hovers."""
    return clipped(text, limit).translate(_PLOTLY)


def latex(text: str) -> str:
    return _CONTROLS.sub(" ", text).translate(_LATEX)
