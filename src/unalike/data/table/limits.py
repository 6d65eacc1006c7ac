"""How large input may be. Past these, a file is more likely damaged or hostile than meant."""

from unalike.core.errors import InputError

COLUMNS = 100_000
CELL_LENGTH = 100_000
CELLS = 4_000_000_000
VALUES = 10_000
"""Classes, and values of one category."""
SHEET = 200_000_000
"""Cells in the rectangle that a sheet spans."""
PIXELS = 80_000_000
UNPACKED = 16 << 30
_ALWAYS_UNPACKED = 128 << 20
_EXPANSION = 200


def check(count: int, limit: int, subject: str, what: str, remedy: str) -> None:
    if count > limit:
        raise InputError(f"{subject} has {count:,} {what}, and the limit is {limit:,}. {remedy}")


def check_shape(source: str, rows: int, columns: int) -> None:
    check(columns, COLUMNS, source, "columns", "Keep fewer, or give an array.")
    check(rows * columns, CELLS, source, "cells", "Keep fewer rows or columns.")


def check_unpacked(source: str, packed: int, unpacked: int) -> None:
    limit = min(UNPACKED, max(_ALWAYS_UNPACKED, _EXPANSION * packed))
    if unpacked > limit:
        raise InputError(
            f"{source} unpacks to more than {limit:,} bytes, the limit for a file of its size. "
            "If it is sound, save it without compression."
        )
