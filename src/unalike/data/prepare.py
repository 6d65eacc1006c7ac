"""From the `[data]` table to every client's encoded rows."""

import hashlib
import json
from dataclasses import dataclass

import numpy as np
import torch

from unalike.core.errors import InputError, listed, quoted
from unalike.core.messages import digest
from unalike.data.agreement import MOST_VALUES, agree, order_classes
from unalike.data.cells import MISSING, Cells
from unalike.data.encoding import ArrayInputs, Encoding, TableInputs, Target
from unalike.data.exchange import Exchange
from unalike.data.images import load_images
from unalike.data.layout import Holders, Layout, lay_out, partitioned
from unalike.data.names import canonical, lookalikes
from unalike.data.partitions import BY_LABEL, read_clients
from unalike.data.respondent import Respondent
from unalike.data.rows import Rows
from unalike.data.settings import NAMED, DataSettings, Partition, Synthetic
from unalike.data.sources import Source, from_files, from_python, is_pixels, refuse_column_keys
from unalike.data.splits import read_splits
from unalike.data.synthetic import synthetic_inputs, synthetic_labels
from unalike.data.table import Ints, Table


@dataclass(frozen=True)
class Prepared:
    """`fingerprint` changes with any value, label, client or split. Bytes are the exchange's."""

    rows: Rows
    encoding: Encoding
    fingerprint: str
    notices: list[str]
    bytes_up: int = 0
    bytes_down: int = 0


def prepare(
    settings: DataSettings, seed: int, given: object = None, dtype: torch.dtype = torch.float32
) -> Prepared:
    """Read, deal, split and encode. `given`, data from Python, stands in for `settings.source`."""
    notices: list[str] = []
    if given is not None:
        return _own(from_python(given, settings), settings, seed, dtype, notices)
    if not settings.source:
        raise InputError(f"Set data.source to a file, folder or glob, or one of {listed(NAMED)}.")
    if settings.synthetic and settings.source != "synthetic":
        raise InputError('data.synthetic is for data.source = "synthetic". Remove it.')
    if settings.source in NAMED:
        return _named(settings.source, settings, seed, dtype)
    return _own(from_files(settings.source, settings, notices), settings, seed, dtype, notices)


def _named(name: str, settings: DataSettings, seed: int, dtype: torch.dtype) -> Prepared:
    """A set whose shape and classes are public, so that there is nothing to agree on."""
    refuse_column_keys(settings, name)
    if settings.task == "regression" or settings.missing:
        key = "missing" if settings.missing else "task"
        raise InputError(f"{name} has classes, and no missing values. Remove data.{key}.")
    notices: list[str] = []
    if name == "synthetic":
        if settings.partition:
            raise InputError("synthetic has its own clients: use data.synthetic, not a partition.")
        size = settings.synthetic or Synthetic()
        labels, classes = synthetic_labels(size, seed), size.classes
        layout = lay_out(_blocks(size.clients, size.rows), labels, settings, seed, notices)
        features = ArrayInputs(shape=[size.features])
        x = synthetic_inputs(size, seed, labels, layout.order, dtype)
    else:
        images = load_images(name)
        labels, classes = images.labels, images.classes
        partition = settings.partition or Partition()
        holders = partitioned(partition, labels, np.arange(len(labels)), None, seed)
        layout = lay_out(holders, labels, settings, seed, notices)
        features = ArrayInputs(shape=list(images.pixels.shape[1:]), pixel_max=images.pixel_max)
        x = features.encode(images.pixels, layout.order, dtype)
    names = order_classes(dict.fromkeys(map(str, range(classes)), 0), settings.positive, "label")
    y = torch.from_numpy(np.argsort([int(name) for name in names])[labels[layout.order]])
    encoding = Encoding(features=features, target=Target(name="label", classes=names))
    rows = Rows(layout.names, x, y, layout.bounds, layout.order)
    return Prepared(rows, encoding, _fingerprint(rows, encoding), notices)


def _blocks(clients: int, rows: int) -> Holders:
    every = np.arange(clients * rows)
    return Holders([str(client) for client in range(clients)], every, every // rows)


def _own(
    source: Source, settings: DataSettings, seed: int, dtype: torch.dtype, notices: list[str]
) -> Prepared:
    """The user's data, whose encoding the clients must agree on."""
    table, target = source.table, source.target
    if table.unnamed:
        notices.append(f"Set aside a column without a name in {listed(table.unnamed)}.")
    columns = [name for name in table.columns if name not in (settings.client, settings.split)]
    cells = Cells(table, columns, [*MISSING, *settings.missing])
    layout = _lay_out_own(source, cells, settings, seed, notices)
    order, edges = layout.order, layout.bounds[0].tolist()

    array = None
    if source.x is not None:
        pixel_max = 255 if is_pixels(source.x) else None
        array = ArrayInputs(shape=list(source.x.shape[1:]), pixel_max=pixel_max)
    exchange = Exchange(
        {
            name: Respondent(cells, order[start:end], target, array)
            for name, start, end in zip(layout.names, edges, edges[1:])
        }
    )
    encoding, judged = agree(exchange.ask, settings, target)
    notices += judged

    y = encoding.target.encode(cells, order, dtype)
    if encoding.classes is None:
        _refuse_partition_by_label(settings, target)
    elif len(unseen := order[y.numpy() < 0]):
        notices.append(
            f"Held-out rows with a label that no training row has count as wrong: "
            f"{len(unseen):,}, with {listed(cells.tally(target, unseen))}."
        )
    if isinstance(encoding.features, TableInputs):
        x = encoding.features.encode(cells, order, dtype)
        numeric = [column.name for column in encoding.features.columns if column.kind == "number"]
        if padded := [name for name in numeric if table.text[name].str.contains("^0[0-9]").any()]:
            notices.append(
                f"Read as numbers, though they have leading zeros: {listed(padded)}. "
                "If they are codes, list them in data.categories."
            )
    else:
        assert source.x is not None
        x = encoding.features.encode(source.x, order, dtype)
    rows = Rows(layout.names, x, y, layout.bounds, order - table.edges[table.source_of(order)])
    fingerprint = _fingerprint(rows, encoding, table)
    return Prepared(rows, encoding, fingerprint, notices, exchange.bytes_up, exchange.bytes_down)


def _lay_out_own(
    source: Source, cells: Cells, settings: DataSettings, seed: int, notices: list[str]
) -> Layout:
    table, target = source.table, source.target
    has_target = cells.filled[cells.index[target]]
    rows = np.flatnonzero(has_target)
    if not len(rows):
        raise InputError(f"{table.name} has no row with a value for {quoted(target)}. Add rows.")
    if len(rows) < len(table):
        notices.append(
            f"Left out rows without {quoted(target)}: {len(table) - len(rows):,} of "
            f"{len(table):,}, the first at {table.place(int(has_target.argmin()))}."
        )
    labels = _label_codes(cells, target)
    splits = None if source.splits is None else source.splits[rows]
    if isinstance(settings.split, str):
        splits = read_splits(table, settings.split, rows)

    if settings.partition and (source.clients or settings.client is not None):
        raise InputError("This data has clients of its own. Remove data.partition.")
    if settings.partition:
        if settings.task == "regression" or len(np.unique(labels[rows])) > MOST_VALUES:
            _refuse_partition_by_label(settings, target)
        holders = partitioned(settings.partition, labels, rows, splits, seed)
    elif source.clients:
        holders = Holders(source.clients, rows, table.source_of(rows), splits)
    elif settings.client is not None:
        names, owner = read_clients(table, settings.client, rows)
        holders = Holders(names, rows, owner, splits)
        if pair := lookalikes(names):
            notices.append(
                f"{quoted(pair[0])} and {quoted(pair[1])} are read as different clients. "
                "If they are one, spell them alike."
            )
    elif source.x is None:
        raise InputError(
            f"{table.name} would be a single client. Name the column of clients with --client "
            "(data.client), give a file for each client, or deal the rows with data.partition."
        )
    else:
        raise InputError(
            "One (x, y) pair would be a single client. Give a mapping from client names to "
            "pairs, or deal the rows with data.partition."
        )
    return lay_out(holders, labels, settings, seed, notices)


def _label_codes(cells: Cells, target: str) -> Ints:
    """A number for each row's target. Their order does not depend on which others there are."""
    words, codes = cells.distinct(target)
    spelled = [canonical(word) for word in words]
    rank = {word: index for index, word in enumerate(sorted(set(spelled)))}
    return np.array([rank[word] for word in spelled])[codes]


def _refuse_partition_by_label(settings: DataSettings, target: str) -> None:
    if settings.partition and settings.partition.kind in BY_LABEL:
        raise InputError(
            f"data.partition.kind {quoted(settings.partition.kind)} deals rows by class, and "
            f'{quoted(target)} is not a class. Use "iid", "quantity" or "file".'
        )


def _fingerprint(rows: Rows, encoding: Encoding, table: Table | None = None) -> str:
    places = {"bounds": torch.from_numpy(rows.bounds), "origin": torch.from_numpy(rows.origin)}
    tensors = digest({"x": rows.x, "y": rows.y, **places})
    summed = hashlib.sha256(json.dumps([rows.names, encoding.to_json(), tensors]).encode())
    if table is not None:
        # The text too: encoding hides a change from one unseen category to another.
        for name in sorted(table.columns):
            summed.update(json.dumps([name, table.text[name].str.join("\n").item()]).encode())
    return summed.hexdigest()
