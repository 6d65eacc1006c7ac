"""Rows in other splits than those that they were read with."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from unalike.core.outcomes import targets_of
from unalike.data.rows import SPLITS, Rows
from unalike.data.splitting.splits import RowOrder
from unalike.data.table.table import Ints
from unalike.disclosure.minimums import fewest_to_send


def hold_out(layout: RowOrder, names: Collection[str]) -> RowOrder:
    """With all rows of these clients as test rows, and all others as they were."""
    (splits, owners), count = layout.splits_and_owners, len(layout.names)
    held = np.array([name in names for name in layout.names])
    key = np.where(held[owners], SPLITS.index("test"), splits) * count + owners
    edges = np.cumsum([0, *np.bincount(key, minlength=len(SPLITS) * count)])
    bounds = np.stack([edges[s * count : (s + 1) * count + 1] for s in range(len(SPLITS))])
    return replace(layout, order=layout.order[np.argsort(key, kind="stable")], bounds=bounds)


def keep_clients(rows: Rows, names: Collection[str]) -> Rows:
    kept = {name: list_places(rows, n) for n, name in enumerate(rows.names) if name in names}
    return select_rows(rows, kept)[0]


def list_places(rows: Rows, client: int) -> list[Ints]:
    """Those of the client's rows in each split."""
    spans = (rows.span(client, split) for split in SPLITS)
    return [np.arange(span.start, span.stop) for span in spans]


def select_rows(rows: Rows, places: Mapping[str, Sequence[Ints]]) -> tuple[Rows, Ints]:
    """The rows at these places, which are by client and split; and the places in their order."""
    parts = [own[split] for split in range(len(SPLITS)) for own in places.values()]
    order, edges, count = np.concatenate(parts), np.cumsum([0, *map(len, parts)]), len(places)
    bounds = np.stack([edges[s * count : (s + 1) * count + 1] for s in range(len(SPLITS))])
    left_out, numbers = rows.left_out, {name: number for number, name in enumerate(rows.names)}
    if left_out is not None:
        left_out = left_out[[numbers[name] for name in places]]
    return replace(rows.at(order, bounds), names=[*places], left_out=left_out), order


def train_on_all(rows: Rows, hidden: bool, labelled: bool = True) -> Rows:
    """Every row trains, except those whose label is no class, where rows are `labelled`.

    Two updates of one client differ by the rows that were added. So unless its updates are `hidden`
    from the server, a client that has sent one adds no fewer people than the minimum count.
    """
    usable = (targets_of(rows.y.numpy()) >= 0) | (not labelled)
    people, places = rows.people(slice(0, len(rows.y))), {}
    for number, name in enumerate(rows.names):
        train, *held_out = list_places(rows, number)
        added = np.concatenate([own[usable[own]] for own in held_out])
        has_sent = len(np.unique(people[train])) >= fewest_to_send(rows.min_count)
        if has_sent and not hidden and len(np.unique(people[added])) < rows.min_count:
            added = added[:0]
        places[name] = np.concatenate([train, added]), added[:0], added[:0]
    whole, order = select_rows(rows, places)
    return replace(whole, validates_jointly=False, held_out=order >= rows.bounds[0, -1])
