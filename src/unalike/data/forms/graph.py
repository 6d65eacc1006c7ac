"""A row is a node. The client's nodes and edges are its context."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from unalike.core.errors import InputError, listed, printable, quoted, suggestion
from unalike.core.forms.form import DataForm
from unalike.core.forms.graph import KEY_COLUMNS, append_keys, locate
from unalike.core.forms.registry import GraphKeys
from unalike.core.messages import Tensors
from unalike.data.config.settings import DataSettings
from unalike.data.forms.edges import (
    EdgeTable,
    Subgraph,
    Subgraphs,
    deal_communities,
    key_nodes,
    read_edges,
)
from unalike.data.io.arrays import Array, as_inputs
from unalike.data.io.files import find_files
from unalike.data.io.formats import open_table
from unalike.data.io.frames import from_arrays, is_array_file, load_arrays, pick_array
from unalike.data.sources import Source, read_plain
from unalike.data.splitting.partitions import read_names
from unalike.data.table.cells import Cells
from unalike.data.table.names import canonical, heading, natural
from unalike.data.table.parsing import YES_NO
from unalike.data.table.table import Ints, Table

_LARGEST = float(np.finfo(np.float32).max)
_COMMUNITY = "@community"


def read(
    given: object, settings: DataSettings, seed: int, notices: list[str], site: str | None
) -> Source:
    graph = _check_keys(settings)
    source = read_plain(given, settings, notices, site)
    keys, features, columns = _read_nodes(given, source, graph, settings, notices)
    _check_schema(settings, graph, features.shape[1], columns)
    # In the order of the keys, nothing depends on the order of the files' rows.
    order = keys.argsort()
    edges = read_edges(graph, settings, keys[order], notices, site is not None)
    if site is None and graph.communities:
        source = _deal_nodes(source, order, edges, graph.communities, seed)
    names, owner = _find_owners(source, site)
    held = [name for name in names if site is None or canonical(name) == canonical(site)]
    shares = _find_rewiring(graph, held, notices, site)
    owner = owner[order]
    at = owner[edges.ends]
    if between := np.count_nonzero(at[0] != at[1]):
        notices.append(f"Dropped the edges between clients: {between:,} of {at.shape[1]:,}.")
    clients = {}
    for number, name in ((n, canonical(name)) for n, name in enumerate(names) if name in held):
        places, inside = np.flatnonzero(owner == number), (at == number).all(axis=0)
        clients[name] = Subgraph(
            keys[order[places]],
            features[order[places]],
            places.searchsorted(edges.ends[:, inside]),
            edges.spans[:, inside],
            shares.get(name, 0.0),
            (seed, "rewire", name),
        )
    return source.with_inputs(append_keys(features, keys), _make_form(columns), Subgraphs(clients))


def declare(settings: DataSettings) -> DataForm:
    return _make_form(_check_keys(settings).features)


def read_new(
    given: object, form: DataForm, settings: DataSettings, context: Tensors, notices: list[str]
) -> tuple[Array, list[pl.Series]]:
    """A node of the client's graph needs only its name. Any other needs its features."""
    table, node, features, used = _read_new_nodes(given, form, settings, notices)
    keys = key_nodes(table, node)
    known = np.zeros(len(keys), dtype=bool)
    if context:
        found, places = locate(torch.from_numpy(keys), context["keys"])
        known, stored = found.numpy(), context["features"][places[found]].float().numpy()
        if features is None and known.all():
            features = stored
        elif features is not None and (changed := (features[known] != stored).any(axis=1)).any():
            raise InputError(
                f"{table.describe(node, int(np.flatnonzero(known)[changed][0]))}, which has other "
                "features in this client's graph. Leave the features out to score it as it was, "
                "or rename it to score it with no neighbours."
            )
    if features is None:
        lack = "which is not in this client's graph" if context else "and the model holds no graph"
        first = table.describe(node, int(known.argmin())) if len(keys) else f"{table.name} is empty"
        raise InputError(f"{first}, {lack}. Give the nodes' features too.")
    if context and not known.all():
        strangers = listed(table.written(node).filter(pl.Series(~known)), 3)
        notices.append(
            f"Scored with no neighbours, as they are not in this client's graph: "
            f"{np.sum(~known):,} of {len(known):,} nodes, {strangers}."
        )
    return append_keys(features, keys), table.written_except([*used, *settings.label_columns])


def _check_keys(settings: DataSettings) -> GraphKeys:
    graph = settings.graph
    assert graph is not None
    if settings.partition:
        raise InputError("data.partition would cut most edges. Use data.graph.communities.")
    if settings.categories:
        raise InputError("A node's features are numbers. Remove data.categories, and encode them.")
    if graph.rewires and (graph.since or graph.until):
        raise InputError("data.graph.rewire is for edges that have no rounds. Remove it, or them.")
    if settings.schema and not settings.schema.shape:
        raise InputError(
            "For a graph, data.schema takes no columns. Name them in data.graph.features, and set "
            f"data.schema.shape to [their number + {KEY_COLUMNS}]."
        )
    return graph


def _check_schema(
    settings: DataSettings, graph: GraphKeys, count: int, columns: Sequence[str] | None
) -> None:
    if settings.schema is None:
        return
    if columns and not graph.features:
        raise InputError("Under data.schema the columns are public. Set data.graph.features.")
    if settings.schema.shape != [count + KEY_COLUMNS]:
        raise InputError(
            f"A node's row has {count:,} features, and {KEY_COLUMNS} numbers that name it. Set "
            f"data.schema.shape to [{count + KEY_COLUMNS}]."
        )


def _make_form(columns: Sequence[str] | None) -> DataForm:
    names = sorted(map(heading, columns or ()), key=natural)
    return DataForm(kind="graph", facts={"features": [*names]}, linked=True)


def _read_nodes(
    given: object, source: Source, graph: GraphKeys, settings: DataSettings, notices: list[str]
) -> tuple[Ints, NDArray[np.float32], list[str] | None]:
    """Each row's key and features, and the features' columns where they have names."""
    table = source.table
    if source.x is not None:
        if not isinstance(given, str | Path) or not isinstance(source.x, np.ndarray):
            raise InputError(
                f"The nodes of {table.name} have no names. Give a table or a .npz file that has "
                f"{quoted(graph.node)}."
            )
        if graph.features:
            raise InputError(f'{table.name} has its features in "x". Remove data.graph.features.')
        files = zip(find_files(str(given), []), np.diff(table.edges).tolist())
        names = Table.joined([_read_names(file, graph.node, rows) for file, rows in files])
        return _key_once(names, graph.node), _check_features(source.x, table.name), None
    if heading(graph.node) in map(heading, settings.ignore):
        raise InputError(f"{quoted(graph.node)} is in data.ignore, and names the nodes. Remove it.")
    node = table.require(graph.node, "data.graph.node")
    others = table.without([node, *source.roles.values()])
    columns = [others.require(name, "data.graph.features") for name in graph.features or ()]
    if not (columns := sorted(columns or others.columns, key=lambda name: natural(heading(name)))):
        raise InputError(f"{table.name} has no features. Add a column of numbers, such as degree.")
    if len(set(map(heading, columns))) < len(columns):
        raise InputError(f"Two of the features of {table.name} have one name. Rename or drop one.")
    return _key_once(table, node), _read_features(table, columns, settings, notices), columns


def _deal_nodes(source: Source, order: Ints, edges: EdgeTable, clients: int, seed: int) -> Source:
    if source.clients or "client" in source.roles:
        raise InputError("This data has clients of its own. Remove data.graph.communities.")
    owner = deal_communities(len(order), edges.ends, clients, seed)[order.argsort()]
    table = replace(source.table, parts=source.table.parts | {_COMMUNITY: [pl.Series(owner)]})
    return replace(source, table=table, roles=source.roles | {"client": _COMMUNITY})


def _find_owners(source: Source, site: str | None) -> tuple[list[str], Ints]:
    """The clients, and that of every node, whether or not it has a label."""
    table, rows = source.table, np.arange(len(source.table))
    if "client" in source.roles:
        return read_names(table, source.roles["client"], rows)
    if site is not None:
        return [site], np.zeros_like(rows)
    if source.clients:
        return source.clients, table.origin_of(rows)
    raise InputError(
        f"{table.name} would be a single client. Name the column of clients with --client "
        "(data.client), give a file for each client, or set data.graph.communities."
    )


def _find_rewiring(
    graph: GraphKeys, names: list[str], notices: list[str], site: str | None
) -> dict[str, float]:
    """The share of each client, by its canonical name."""
    given = graph.rewire if isinstance(graph.rewire, dict) else dict.fromkeys(names, graph.rewire)
    shares = {canonical(name): share for name, share in given.items()}
    if site is None:
        for name in (name for name in given if canonical(name) not in map(canonical, names)):
            hint = suggestion(name, names)
            raise InputError(f"data.graph.rewire: no client is {quoted(name)}. {hint}")
    elif shares.get(canonical(site)):
        notices.append(
            "data.graph.rewire moves this site's edges at random, in its stored model too. It is "
            "for experiments."
        )
    return shares


def _read_new_nodes(
    given: object, form: DataForm, settings: DataSettings, notices: list[str]
) -> tuple[Table, str, NDArray[np.float32] | None, list[str]]:
    """The table, its column of names, and the features with their columns, if it has any."""
    name, columns = _check_keys(settings).node, form.names("features")
    if isinstance(given, Path) and is_array_file(given):
        if columns:
            raise InputError("This model was trained on a table. Give a file of one, or a frame.")
        x, place = load_arrays(given).get("x"), quoted(given.name)
        features = None if x is None else _check_features(as_inputs(x, f"{place}: x"), place)
        rows = None if features is None else len(features)
        return _read_names(given, name, rows), name, features, []
    refusal = f"This model takes nodes. Give a table with the column {quoted(name)}."
    table = open_table(given, settings, [name], notices, refusal)
    node = table.require(name, "data.graph.node")
    if not (found := table.find_all(columns)):
        return table, node, None, []
    if lacking := [column for column in columns if not table.headings.find(column)]:
        raise InputError(f"{table.name} lacks {listed(lacking)}. Give all the features, or none.")
    return table, node, _read_features(table, found, settings, notices), found


def _key_once(table: Table, column: str) -> Ints:
    keys = key_nodes(table, column)
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    if len(again := np.flatnonzero(first[which] != np.arange(len(keys)))):
        raise InputError(
            f"{table.describe(column, int(again[0]))}, as at "
            f"{table.place(int(first[which[again[0]]]))}. Give each node one row, and a name that "
            "no other has, at any client and in any letter case."
        )
    return keys


def _read_names(file: Path, node: str, rows: int | None = None) -> Table:
    """The array of names in a .npz file, as a table."""
    name = printable(file.name)
    names = pick_array(load_arrays(file), node, "data.graph.node", name)
    return from_arrays({node: names}, name, rows)


def _read_features(
    table: Table, columns: Sequence[str], settings: DataSettings, notices: list[str]
) -> NDArray[np.float32]:
    """The features as they are written: nothing is scaled or filled in."""
    cells = Cells(table, columns, settings)
    notices += cells.notices
    complaint = (
        "and a node's features must be numbers that float32 holds. Mend it, or leave the column "
        "out of the run with data.ignore."
    )
    return cells.as_matrix(YES_NO, complaint, _LARGEST).astype(np.float32)


def _check_features(x: Array, place: str) -> NDArray[np.float32]:
    if x.ndim != 2 or (x.dtype.itemsize > 4 and np.abs(x).max(initial=0) > _LARGEST):
        raise InputError(
            f"{place}: x is {x.dtype} {x.shape}. Give a row for each node, of numbers that "
            "float32 holds."
        )
    return x.astype(np.float32, copy=False)
