"""Text values that the shared encoding lacks. A model that stays with its rows may read them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from unalike.data.encoding.encoding import UNKNOWN, Category, Encoding, OwnValues, TableInputs
from unalike.data.encoding.tensors import read_positions
from unalike.data.rows import SPLITS, Rows, Unshared
from unalike.data.table.cells import Cells
from unalike.data.table.names import canonical, heading
from unalike.data.table.parsing import WORD
from unalike.data.table.table import Ints
from unalike.data.table.value_counts import count_holders
from unalike.disclosure.persons import may_identify

# Each value takes an input, so only the commonest are read.
_MOST_VALUES, _MOST_CELLS = 500, 50_000_000


def find_unshared(
    cells: Cells, inputs: Collection[str], features: TableInputs, rows: Rows, order: Ints
) -> Iterator[Unshared]:
    """Among the columns `inputs`. `order` has each row's place in `cells`."""
    shared = {cells.index(column.name): column for column in features.columns}
    train = slice(0, int(rows.bounds[0, -1]))
    for name in inputs:
        column = shared.get(index := cells.index(name))
        if isinstance(column, Category):
            lacking = read_positions(column, cells, order) == UNKNOWN
        elif column is None and not may_identify(name):
            lacking = cells.kinds[index, order] == WORD
        else:
            continue
        if not lacking.any():
            continue
        words, codes = cells.distinct(name)
        values, place = np.unique(np.array([*map(canonical, words)], object), return_inverse=True)
        codes = np.where(lacking, place[codes[order]], -1)
        if len(_common(codes[train], rows.people(train), rows.min_people)[0]):
            yield Unshared(column.name if column else name, values.tolist(), codes)


def own_values(rows: Rows, client: int | None) -> OwnValues:
    """Those that enough people have in a client's training rows, or with None in all clients'."""
    span = slice(0, int(rows.bounds[0, -1])) if client is None else rows.span(client, "train")
    found = sorted(
        (-count, heading(own.column), own.values[code], own.column)
        for own in rows.unshared
        for code, count in zip(*_common(own.codes[span], rows.people(span), rows.min_people))
    )
    chosen: dict[str, list[str]] = {}
    for _, _, value, column in found[
        : min(_MOST_VALUES, _MOST_CELLS // max(span.stop - span.start, 1))
    ]:
        chosen.setdefault(column, []).append(value)
    return chosen


def with_own_values(rows: Rows, encoding: Encoding, client: int | None) -> tuple[Rows, Encoding]:
    """Encoded with `own_values` too. Other clients keep their numbers, and have no rows."""
    values = own_values(rows, client)
    if client is not None:
        sizes = np.zeros((len(SPLITS), len(rows.names) + 1), np.int64)
        sizes[:, client + 1] = np.diff(rows.bounds[:, client : client + 2]).ravel()
        places = np.r_[tuple(rows.span(client, split) for split in SPLITS)]
        rows = rows.at(places, sizes.cumsum().reshape(sizes.shape))
    x = add_own_values(rows.x, encoding, values, rows.unshared)
    return replace(rows, x=x, unshared=()), encoding.widened(values)


def add_own_values(
    x: torch.Tensor,
    encoding: Encoding,
    values: OwnValues,
    unshared: Sequence[Unshared],
    places: Ints | slice = slice(None),
) -> torch.Tensor:
    """`x` with an input for each of `values`. Its rows are those at `places` in `unshared`."""
    if not values:
        return x
    wider = encoding.widened(values)
    wide = x.new_zeros(len(x), *wider.task.shape)
    wide[:, encoding.places_in(wider)] = x
    ends = {own.name: own.start + own.values for own in wider.task.columns}
    for own in (own for own in unshared if own.column in values):
        first, codes = ends[own.column] - len(values[own.column]), own.codes[places]
        for place, value in enumerate(values[own.column], first):
            wide[:, place] = torch.from_numpy(codes == own.values.index(value))
    return wide


def _common(codes: Ints, people: Ints, least: int) -> tuple[Ints, Ints]:
    """The values that so many people have, and how many. One that all rows have tells nothing."""
    known = codes >= 0
    counts = count_holders(codes[known], people[known])
    common = np.flatnonzero((counts >= least) & (np.bincount(codes[known]) < len(codes)))
    return common, counts[common]
