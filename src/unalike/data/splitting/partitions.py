"""Dealing rows to made-up clients. No scheme draws again until it likes the result."""

from pathlib import Path

import numpy as np
from numpy.random import Generator

from unalike.core.errors import InputError, quoted
from unalike.core.seeds import stream
from unalike.data.config.settings import DataSettings, Partition
from unalike.data.io.files import read_table
from unalike.data.splitting.splits import RowAssignment, RowOrder, SplitKeys, lay_out, read_splits
from unalike.data.table.names import canonical, natural, spellings
from unalike.data.table.table import Ints, Table
from unalike.disclosure.persons import first_equal

BY_LABEL = ("dirichlet", "classes")


def deal(
    partition: Partition, labels: Ints, splits: Ints | None, seed: int
) -> tuple[list[str], Ints]:
    """The clients' names, and each row's client, or -1 for a row that `samples` leaves out.

    Where rows come with their `splits`, each split is dealt apart by the same shares, so that
    held-out labels have no say in who trains on what.
    """
    clients = partition.clients or 10
    if splits is not None and partition.samples:
        raise InputError("data.partition.samples needs data.split as shares, not as a column.")
    every = np.arange(len(labels))
    groups = [every] if splits is None else [every[splits == split] for split in range(3)]
    if (needed := clients * (partition.samples or 1)) > len(groups[0]):
        fewer = "clients or samples" if partition.samples else "clients"
        raise InputError(
            f"data.partition needs {needed:,} rows for {clients:,} clients, and there are "
            f"{len(groups[0]):,} to train on. Ask for fewer {fewer}."
        )
    known = np.unique(labels[groups[0]])
    classes = np.searchsorted(known, labels).clip(max=len(known) - 1)
    owner = np.full(len(labels), -1)
    for index, group in enumerate(groups):
        rows = stream(seed, "partition", "rows", index).permutation(group)
        draw = stream(seed, "partition", "shares")
        if partition.kind in BY_LABEL:
            rows = rows[np.argsort(classes[rows], kind="stable")]
            supply = np.bincount(classes[rows], minlength=len(known))
        else:
            supply = np.array([len(rows)])
        counts = _counts(partition, supply, clients, draw)
        for start, count in zip(np.cumsum(supply) - supply, counts):
            owner[rows[start : start + count.sum()]] = np.repeat(np.arange(clients), count)
        if index == 0 and partition.kind != "classes":
            _fill_empty(owner, rows, clients)
    return [str(client) for client in range(clients)], owner


def _read_partition(path: Path, total: int, rows: Ints, splits: Ints | None) -> RowAssignment:
    """From a file with a row for each of the data's `total`."""
    table = read_table(path, DataSettings(), ["client", "split"])
    client, split = table.require("client", "data.partition.path"), table.headings.find("split")
    if odd := [name for name in table.columns if name not in (client, split)]:
        table.require("split", f"it has {quoted(odd[0])}")
    if len(table) != total:
        raise InputError(
            f"{table.name} has {len(table):,} rows, and the data has {total:,}. "
            "Give it one row for each row of the data, in the same order."
        )
    if split and splits is not None:
        raise InputError("Both data.split and the partition's file give splits. Remove one.")
    splits = read_splits(table, split, rows) if split else splits
    names, owner = read_names(table, client, rows)
    return RowAssignment(names, rows, owner, splits)


def read_names(table: Table, column: str, rows: Ints) -> tuple[list[str], Ints]:
    """The names in a column, in natural order, and each row's index among them.

    Names that differ only in letter case or spacing are one, in their most frequent spelling.
    """
    words, codes = table.distinct(column)
    if words and not words[0] and len(blank := rows[codes[rows] == 0]):
        raise InputError(
            f"{table.place(int(blank[0]))}: {quoted(column)} is empty. "
            "Fill it in, or remove the row."
        )
    tally = {word: count for word, count in zip(words, np.bincount(codes).tolist()) if word}
    spelled = spellings(tally)
    keys = sorted(spelled, key=natural)
    index = {key: position for position, key in enumerate(keys)}
    owner = np.array([index.get(canonical(word), -1) for word in words], dtype=np.int64)
    return [spelled[key] for key in keys], owner[codes[rows]]


def _counts(partition: Partition, supply: Ints, clients: int, draw: Generator) -> Ints:
    """How many rows of each group in `supply` each client gets, as (groups, clients)."""
    alpha = partition.alpha or 0.5
    if partition.kind == "classes":
        shares = _held_classes(partition.classes or 2, len(supply), clients, draw)
    elif partition.dealing == "iid":
        if partition.samples:
            return np.full((1, clients), partition.samples)
        shares = np.ones((1, clients))
    elif partition.samples:
        return _sampled(supply, clients, partition.samples, alpha, draw)
    else:
        shares = draw.dirichlet(np.full(clients, alpha), len(supply))
    edges = np.cumsum(shares, axis=1, dtype=np.float64)
    cuts = np.round(edges / edges[:, -1:] * supply[:, None]).astype(np.int64)
    return np.diff(cuts, axis=1, prepend=0)


def _held_classes(each: int, classes: int, clients: int, draw: Generator) -> np.ndarray:
    """1 where a client holds a class. Every class has as many holders as any other, or one more."""
    if not classes / clients <= each <= classes:
        raise InputError(
            f"{clients} clients with {each} classes each cannot share out {classes} classes. "
            f"Set data.partition.classes between {-(-classes // clients)} and {classes}."
        )
    held, holders = np.zeros((classes, clients)), np.zeros(classes)
    for client in range(clients):
        chosen = np.argsort(holders + draw.random(classes))[:each]
        held[chosen, client] = 1
        holders[chosen] += 1
    return held


def _sampled(supply: Ints, clients: int, samples: int, alpha: float, draw: Generator) -> Ints:
    """`samples` rows a client by its own class shares. A class that runs out yields to the rest."""
    left = supply.copy()
    counts = np.zeros((clients, len(supply)), dtype=np.int64)
    for count, shares in zip(counts, draw.dirichlet(np.full(len(supply), alpha), clients)):
        # Each pass fills the client or uses up a class.
        while wanted := samples - count.sum():
            weights = (shares + 1e-12) * (left > 0)
            taken = np.minimum(draw.multinomial(wanted, weights / weights.sum()), left)
            count += taken
            left -= taken
    return counts.T


def _fill_empty(owner: Ints, rows: Ints, clients: int) -> None:
    """Give each client without rows one of the largest clients'."""
    rows = rows[owner[rows] >= 0]
    sizes = np.bincount(owner[rows], minlength=clients)
    if len(empty := np.flatnonzero(sizes == 0)):
        rows = rows[np.argsort(owner[rows], kind="stable")]
        rank = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        owner[rows[np.argsort(-rank, kind="stable")[: len(empty)]]] = empty


def partition_rows(
    partition: Partition, keys: SplitKeys, rows: Ints, splits: Ints | None, seed: int
) -> RowAssignment:
    """Deal `rows` to clients. A group is dealt whole, by its first row."""
    if partition.path is not None:
        return _read_partition(Path(partition.path), len(keys.labels), rows, splits)
    firsts = first_equal(rows if keys.groups is None else keys.groups[rows])
    first, group = np.unique(firsts, return_inverse=True)
    given = None if splits is None else splits[first]
    names, owner = deal(partition, keys.labels[rows[first]], given, seed)
    kept = owner[group] >= 0
    return RowAssignment(names, rows[kept], owner[group[kept]], splits)


def lay_out_common_test(
    labels: Ints, tests: int, settings: DataSettings, seed: int, notices: list[str]
) -> RowOrder:
    """The last `tests` rows are dealt evenly, whatever their labels. The rest are partitioned."""
    partition, first = settings.partition or Partition(), len(labels) - tests
    if partition.path is not None:
        raise InputError("Both data.test and the partition's file say who tests. Remove one.")
    assert not isinstance(settings.split, str)
    train, validation, test = settings.split
    settings = settings.model_copy(update={"split": [train + test, validation, 0.0]})
    keys = SplitKeys(labels[:first])
    assignment = partition_rows(partition, keys, np.arange(first), None, seed)
    own = lay_out(assignment, keys, settings, seed, notices)
    dealt = np.array_split(first + stream(seed, "common test").permutation(tests), len(own.names))
    edges = len(own.order) + np.cumsum([0, *map(len, dealt)])
    order = np.concatenate([own.order, *map(np.sort, dealt)])
    return RowOrder(own.names, order, np.stack([*own.bounds[:2], edges]))
