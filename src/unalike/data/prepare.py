"""From the `[data]` table to every client's encoded rows."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from unalike.core.errors import InputError, listed, quoted
from unalike.data.agreement.client import SchemaClient
from unalike.data.agreement.exchange import LocalSurvey
from unalike.data.agreement.server import agree
from unalike.data.agreement.targets import order_classes, weights
from unalike.data.config.settings import NAMED, WITH_TEST_SET, DataSettings, Partition, Synthetic
from unalike.data.dataset import SplitDataset
from unalike.data.datasets.images import load_images
from unalike.data.datasets.shifts import plant
from unalike.data.datasets.synthetic import synthetic_inputs, synthetic_labels
from unalike.data.encoding.declared import UNDECLARED, declared
from unalike.data.encoding.encoding import ArrayInputs, Encoding, Target, with_pixel_range
from unalike.data.encoding.tensors import (
    encode_array,
)
from unalike.data.forms.readers import read
from unalike.data.io.image_folders import ImageFolder
from unalike.data.new_rows import read_new_rows
from unalike.data.prepared import PreparedData, fingerprint
from unalike.data.rows import Rows
from unalike.data.sources import Source, refuse_column_keys
from unalike.data.splitting.row_order import (
    RowAssignment,
    SplitKeys,
    lay_out,
    partitioned,
    with_common_test,
)

__all__ = ["PreparedData", "prepare"]

Outsiders = Callable[[Sequence[str]], Collection[str]]


def prepare(
    settings: DataSettings,
    seed: int,
    given: object = None,
    dtype: torch.dtype = torch.float32,
    outsiders: Outsiders = lambda names: (),
) -> PreparedData:
    """Read, deal, split and encode. `given`, data from Python, stands in for `settings.source`.

    `outsiders` picks, from the clients' names, those who have no say in the encoding.
    """
    notices: list[str] = []
    if settings.test and (given is not None or settings.source not in WITH_TEST_SET):
        raise InputError(
            f"data.test needs a set with official test rows: {listed(WITH_TEST_SET)}. Remove it, "
            "and mark your own test rows with a column or folders (data.split)."
        )
    if given is not None:
        return _own(read(given, settings, seed, notices), settings, seed, dtype, notices, outsiders)
    if not settings.source:
        raise InputError(f"Set data.source to a file, folder or glob, or one of {listed(NAMED)}.")
    if settings.synthetic and settings.source != "synthetic":
        raise InputError('data.synthetic is for data.source = "synthetic". Remove it.')
    if settings.source in NAMED:
        return _named(settings.source, settings, seed, dtype)
    source = read(settings.source, settings, seed, notices)
    return _own(source, settings, seed, dtype, notices, outsiders)


def _named(name: str, settings: DataSettings, seed: int, dtype: torch.dtype) -> PreparedData:
    """A set whose shape and classes are public, so that there is nothing to agree on."""
    refuse_column_keys(settings, name)
    fixed = [key for key in ("missing", "labels", "image_size", "schema") if getattr(settings, key)]
    if fixed := fixed + ["task"] * (settings.task == "regression"):
        raise InputError(f"{name} has its own shape and classes. Remove data.{fixed[0]}.")
    notices: list[str] = []
    if name == "synthetic":
        if settings.partition:
            raise InputError("synthetic has its own clients: use data.synthetic, not a partition.")
        size = settings.synthetic or Synthetic()
        labels, classes = synthetic_labels(size, seed), size.classes
        layout = lay_out(
            _blocks(size.clients, size.rows), SplitKeys(labels), settings, seed, notices
        )
        features = with_pixel_range(ArrayInputs(shape=[size.features]), settings.pixels)
        x = synthetic_inputs(size, seed, labels, layout.order, dtype)
    else:
        images = load_images(name)
        labels, classes = images.labels, images.classes
        if settings.test:
            layout = with_common_test(labels, images.tests, settings, seed, notices)
        else:
            partition = settings.partition or Partition()
            holders = partitioned(partition, SplitKeys(labels), np.arange(len(labels)), None, seed)
            layout = lay_out(holders, SplitKeys(labels), settings, seed, notices)
        shape = list(images.pixels.shape[1:])
        features = with_pixel_range(
            ArrayInputs(shape=shape, pixel_max=images.pixel_max), settings.pixels
        )
        x = encode_array(features, images.pixels, layout.order, dtype)
    names = order_classes(dict.fromkeys(map(str, range(classes)), 0), settings.positive, "label")
    y = torch.from_numpy(np.argsort([int(name) for name in names])[labels[layout.order]])
    counts = y[: layout.bounds[0, -1]].bincount(minlength=classes).tolist()
    target = Target(name="label", classes=names, weights=weights(counts, settings))
    encoding = Encoding(features=features, target=target)
    rows = Rows(layout.names, x, y, layout.bounds, layout.order, min_people=1)
    plant(settings.partition, rows, encoding, seed)
    rows = _with_public(rows, encoding, settings, notices)
    return PreparedData(rows, encoding, fingerprint(rows, encoding), notices)


def _blocks(clients: int, rows: int) -> RowAssignment:
    every = np.arange(clients * rows)
    return RowAssignment([str(client) for client in range(clients)], every, every // rows)


def _own(
    source: Source,
    settings: DataSettings,
    seed: int,
    dtype: torch.dtype,
    notices: list[str],
    outsiders: Outsiders,
) -> PreparedData:
    """The user's data. Without a schema, the clients must agree on its encoding."""
    encoding = declared(settings) if settings.schema else None
    dataset, aside, sent = SplitDataset(source, settings, seed, notices), dict[str, str](), (0, 0)
    if encoding is None:
        clients = dataset.schema_clients()
        for name in outsiders(list(clients)):
            del clients[name]
        dataset.refuse_too_few(clients.values())
        exchange, pictures = LocalSurvey(clients), isinstance(source.x, ImageFolder)
        encoding, judged = agree(exchange.ask, settings, dataset.target, pictures, aside)
        notices += [*judged, *_other_units(clients), *_too_small(clients)]
        sent = exchange.bytes_up, exchange.bytes_down
    else:
        dataset.check(encoding)
        aside = dict.fromkeys(dataset.undeclared, UNDECLARED)
    dataset = dataset.without_rare_labels(encoding, notices)
    rows = dataset.encoded(encoding, dtype, notices)
    plant(settings.partition, rows, encoding, seed)
    rows = _with_public(rows, encoding, settings, notices)
    mark = fingerprint(rows, encoding, dataset.texts(encoding))
    return PreparedData(rows, encoding, mark, notices, *sent, aside, dataset.strata)


def _with_public(
    rows: Rows, encoding: Encoding, settings: DataSettings, notices: list[str]
) -> Rows:
    return replace(rows, public=public_rows(encoding, settings, rows.x.dtype, notices))


def public_rows(
    encoding: Encoding, settings: DataSettings, dtype: torch.dtype, notices: list[str]
) -> torch.Tensor | None:
    """Those of `data.public`, where that is a path."""
    if not isinstance(settings.public, str):
        return None
    try:
        public = read_new_rows(Path(settings.public), encoding, settings, dtype)
    except InputError as error:
        raise InputError(f"data.public: {error}") from None
    if not len(public.x):
        raise InputError(f"data.public: {quoted(settings.public, 300)} has no rows. Add some.")
    notices += [f"data.public: {notice}" for notice in public.notices]
    return public.x


def _too_small(clients: Mapping[str, SchemaClient]) -> Iterator[str]:
    small = [n for n, c in clients.items() if c.visible.too_few and len(c.visible.rows)]
    if small:
        yield (
            "These clients have no say in the encoding, as their training rows have fewer than "
            f"data.min_count people: {listed(small)}."
        )


def _other_units(clients: Mapping[str, SchemaClient]) -> Iterator[str]:
    found: dict[str, dict[str, float]] = {}
    for name, client in clients.items():
        for column, ratio in client.scales.items():
            found.setdefault(column, {})[name] = ratio
    for column, ratios in found.items():
        name, ratio = max(ratios.items(), key=lambda item: abs(np.log(item[1])))
        yield (
            f"{quoted(column)} may be in other units at {listed(ratios)}: at {quoted(name)} its "
            f"numbers are about {ratio:.3g} times the other clients'. If so, convert them."
        )
