"""A column that may name people, whatever it is called: many values, each in a few alike rows.

Postcodes can look just the same. So this only refuses, and the user says which it is.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import polars as pl

from unalike.core.errors import InputError, quoted
from unalike.data.config.settings import DataSettings
from unalike.data.sources import Source
from unalike.data.splitting.series import names_time
from unalike.data.table.cells import Cells
from unalike.data.table.names import heading
from unalike.data.table.parsing import NUMBER, PADDED, WORD, Floats
from unalike.data.table.table import Ints
from unalike.disclosure.persons import names_things

_FEWEST_VALUES, _FEW_ROWS, _LARGEST_CLIENTS = 15, 30, 4
_ALIKE, _VERY_ALIKE = 0.1, 0.5
"""The correlation of a value's targets that matters, where it has few rows and where many."""


@np.errstate(over="ignore", invalid="ignore")
def refuse_repeats(
    source: Source, cells: Cells, clients: Sequence[Ints], settings: DataSettings
) -> None:
    """`clients` has each one's rows, one for each person that is known already."""
    clients = sorted(clients, key=len, reverse=True)
    rows, sizes = np.concatenate(clients), [len(own) for own in clients]
    owner, target = np.repeat(np.arange(len(sizes)), sizes), source.roles["target"]
    y = pl.Series(cells.as_numbers([target], rows)[0]).rank().to_numpy()
    y = y - (np.bincount(owner, y) / sizes)[owner]
    # Small clients show it only together, and numbers that start anew at each only apart.
    edges = np.cumsum([0, *sizes[: _LARGEST_CLIENTS * (len(sizes) > 1)]]).tolist()
    parts = [slice(None), *(slice(*ends) for ends in pairwise(edges))]
    found = []
    for column, codes, numeric in _coded_columns(source, cells, rows, settings):
        alike = max(_correlation(codes[own], y[own], owner[own], numeric) for own in parts)
        if alike and not _is_a_common_effect(codes, y, owner):
            found.append((alike, column))
    if found:
        name = quoted(max(found)[1])
        raise InputError(
            f"{source.table.name}: {name} has many values that repeat, and rows with the same one "
            f"are alike in {quoted(target)}. If it names people, a model would be tested on those "
            f"that it has seen: set data.group = {name} for the whole run. If it is a category "
            f"that new rows will have too, set data.confirm = [{name}]; or, if all rows are "
            "independent, data.group = false."
        )


def _coded_columns(
    source: Source, cells: Cells, rows: Ints, settings: DataSettings
) -> Iterator[tuple[str, Floats, bool]]:
    """Those of texts or whole numbers, unused ones too: name, codes, and whether numbers."""
    table = (source.whole or source.table).without(source.roles.values())
    categories = settings.schema.categories if settings.schema else settings.categories
    forced = set(map(heading, categories))
    names = [
        name
        for name in table.columns
        if not (settings.confirms(name) or heading(name) in forced)
        and not (names_things(name) or names_time(name))
    ]
    unused = [name for name in names if cells.index(name) < 0]
    more = Cells(table, unused, settings, unused)
    for name in names:
        own = cells if cells.index(name) >= 0 else more
        kinds, codes = own.kinds[own.index(name), rows], own.values[own.index(name), rows]
        if numeric := 2 * np.sum(kinds == NUMBER) > np.sum(kinds >= WORD):
            if (codes > np.floor(codes)).any():
                continue
        elif np.isin(kinds, (WORD, PADDED)).any():
            codes = np.where(kinds >= WORD, own.distinct(name)[1][rows], np.nan)
        else:
            continue
        if np.nanmax(codes) - np.nanmin(codes) >= _FEWEST_VALUES - 1:
            yield name, codes, bool(numeric)


def _correlation(codes: Floats, y: Floats, owner: Ints, numeric: bool) -> float:
    """Of the targets of one value's rows at a client. It is 0 unless the values could be people's,
    and it is large enough to matter and beyond chance.
    """
    values, counts = np.unique(codes, return_counts=True)
    # One frequent value may stand for nobody, as "unknown" does.
    nobody = values[counts.argmax()] if 5 * counts.max() > len(y) else np.nan
    kept = ~np.isnan(codes) & (codes != nobody)
    codes, y, owner = codes[kept], y[kept], owner[kept]
    if 2 * len(y) < len(kept) or not y.std() or (numeric and not _are_serial_numbers(codes)):
        return 0.0
    _, value, counts = np.unique(codes, return_inverse=True, return_counts=True)
    if _FEWEST_VALUES * (counts * (counts - 1)).sum() > len(y) * (len(y) - 1):
        return 0.0
    person = np.unique(owner * len(counts) + value, return_inverse=True)[1]
    sizes = np.bincount(person)
    y, repeated = (y - y.mean()) / y.std(), sizes > 1
    if repeated.sum() < 10 or 3 * sizes[repeated].sum() < len(y):
        return 0.0
    sums = np.bincount(person, y)
    # For each value, its rows times the mean product of two of their targets.
    products = (sums**2 - np.bincount(person, y**2)) / np.maximum(sizes - 1, 1)
    if numeric:
        # Rows of one age are no more alike than those a year apart.
        products -= sums * np.convolve(sums / sizes, [0.5, 0, 0.5], "same")
    products, sizes = products[repeated], sizes[repeated]
    total, chance = products.sum(), np.sqrt(np.sum(2 * sizes / (sizes - 1) + numeric))
    # The second bound keeps a few values of a rare class from deciding.
    significant = total > max(4.5 * chance, 2 * np.sqrt(np.sum(products**2)))
    least = _ALIKE if np.median(counts[value]) <= _FEW_ROWS else _VERY_ALIKE
    return float(total / sizes.sum() * (significant and total >= least * sizes.sum()))


def _are_serial_numbers(numbers: Floats) -> bool:
    """Long, or spread evenly over their range, as counts and amounts are not."""
    found = np.quantile(numbers, shares := np.linspace(0, 1, 5))
    low, span = found[0], found[-1] - found[0]
    return bool(low >= 10_000 or (np.abs(found - low - shares * span) < 0.15 * span).all())


def _is_a_common_effect(codes: Floats, y: Floats, owner: Ints) -> bool:
    """Whether the values come in many rows at several clients, and mean the same at each."""
    known = ~np.isnan(codes)
    value, y, owner = np.unique(codes[known], return_inverse=True)[1], y[known], owner[known]
    if np.median(np.bincount(value)[value]) <= _FEW_ROWS:
        return False
    own = np.unique(owner * len(codes) + value, return_inverse=True)[1]
    # Sums over the pairs of rows with one value: at one client, and at two.
    (within, across), (near, far) = (
        np.diff([np.sum(np.bincount(key, each) ** 2) for key in (np.arange(len(y)), own, value)])
        for each in (y, np.ones_like(y))
    )
    return bool(2 * far > near and 2 * across * near > within * far)
