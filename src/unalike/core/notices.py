"""A notice may quote cells on the user's own terminal. In a stored file it names only the place."""

import re

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_LISTED = rf"{_QUOTED}(?:, {_QUOTED})*(?: and [\d,]+ more)?"
_CELLS = [
    # line 812: "income" is "12k"
    (rf"(\d: {_QUOTED}) is {_QUOTED}(?:, read as [^,]+)?", r"\1 is (not stored)"),
    # in 3 rows: "cook", "spy"
    (rf"(\d (?:rows?|nodes))[:,] {_LISTED}", r"\1"),
    # count as wrong: 2, with "unwell"
    (rf"(\d), with {_LISTED}", r"\1"),
    (rf" If {_QUOTED} is {_QUOTED}, write both with the same leading zeros\.", ""),
    (rf"(do not seem to be images): {_LISTED}", r"\1: some files"),
]


def without_cells(notice: str) -> str:
    """A notice that quotes cells must do so in one of the forms above."""
    for pattern, replacement in _CELLS:
        notice = re.sub(pattern, replacement, notice)
    return notice
