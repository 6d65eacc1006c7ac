"""A row is a node. The client's nodes, and its edges as they are in each round, are its context."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from unalike.core.errors import InputError, listed, printable, quoted, require, suggestion
from unalike.core.forms.form import DataForm, GraphKeys
from unalike.core.forms.graph import (
    KEY_COLUMNS,
    Edges,
    append_keys,
    hash_names,
    locate,
    rewire_edges,
    simplify,
)
from unalike.core.messages import Tensors
from unalike.core.seeds import derive, stream
from unalike.data.cells import Cells
from unalike.data.forms.readers import NewInputs, Reader
from unalike.data.io.arrays import Array, as_inputs
from unalike.data.io.files import find_files, read_table
from unalike.data.io.frames import is_array_file, load_arrays, pick_columns
from unalike.data.io.parquet import refuse_damaged
from unalike.data.sources import Source, read_plain
from unalike.data.table.names import canonical, heading, natural
from unalike.data.table.parsing import NUMBER, PADDED, YES_NO, Floats
from unalike.data.table.table import Ints, Table

Features = NDArray[np.float32]

_LARGEST = float(np.finfo(np.float32).max)
_COMMUNITY = "@community"


@dataclass
class Subgraph:
    """Nodes in the order of their `keys`. `spans` has the first and last round of each of `ends`.

    Round 1 has the edges as given. Each later round rewires the share `rewire` of those before it.
    """

    keys: Ints
    features: Features
    ends: Edges
    spans: Floats
    rewire: float
    seed: tuple[int | str, ...]
    _latest: tuple[int, Edges] | None = field(default=None, init=False)

    def edges(self, round: int) -> Edges:
        round = max(round, 1)
        if not self.rewire:
            return simplify(self.ends[:, (self.spans[0] <= round) & (round <= self.spans[1])])
        if self._latest is None or self._latest[0] > round:
            self._latest = 1, simplify(self.ends)
        done, edges = self._latest
        for later in range(done + 1, round + 1):
            edges = rewire_edges(edges, len(self.keys), self.rewire, stream(*self.seed, later))
        self._latest = round, edges
        return edges


@dataclass(frozen=True)
class Subgraphs:
    """The `Contexts` of a graph. `clients` are by their canonical names."""

    clients: dict[str, Subgraph]

    @property
    def mark(self) -> str:
        summed = hashlib.sha256()
        for name, own in self.clients.items():
            summed.update(repr((name, len(own.keys), own.ends.shape, own.rewire)).encode())
            for array in (own.keys, own.features, own.ends, own.spans):
                summed.update(array.tobytes())
        return summed.hexdigest()

    def of(self, client: str | None, round: int) -> Tensors:
        if client is None:
            keys, features, edges = self._pooled(round)
        else:
            own = self.clients[canonical(client)]
            keys, features, edges = own.keys, own.features, own.edges(round)
        found = {"keys": keys, "features": features, "edges": edges}
        return {name: torch.from_numpy(array) for name, array in found.items()}

    def _pooled(self, round: int) -> tuple[Ints, Features, Edges]:
        """Side by side, as the clients are scored on them, so with no edge between two."""
        parts = self.clients.values()
        keys = np.concatenate([own.keys for own in parts])
        order = keys.argsort()
        ends = np.concatenate([own.keys[own.edges(round)] for own in parts], axis=1)
        features = np.concatenate([own.features for own in parts])[order]
        return keys[order], features, simplify(keys[order].searchsorted(ends))


class GraphReader(Reader):
    @cached_property
    def graph(self) -> GraphKeys:
        """Checked against the other settings."""
        settings, graph = self.settings, self.settings.graph
        assert graph is not None
        if settings.partition:
            raise InputError("data.partition would cut most edges. Use data.graph.communities.")
        if settings.categories:
            raise InputError(
                "Nodes' features are numbers. Remove data.categories, and encode them."
            )
        if graph.rewires and (graph.since or graph.until):
            raise InputError("data.graph.rewire is for edges without rounds. Remove it, or them.")
        if settings.schema and not settings.schema.shape:
            raise InputError(
                "For a graph, data.schema takes no columns. Name them in data.graph.features, and "
                f"set data.schema.shape to [their number + {KEY_COLUMNS}]."
            )
        return graph

    def read(self, given: object, seed: int) -> Source:
        graph, schema, notices = self.graph, self.settings.schema, self.notices
        source = read_plain(given, self.settings, notices, self.site)
        keys, features, columns = self._read_nodes(given, source)
        x = append_keys(features, keys)
        if schema and columns and not graph.features:
            raise InputError("Under data.schema the columns are public. Set data.graph.features.")
        if schema and schema.shape != [x.shape[1]]:
            raise InputError(
                f"A node's row has {features.shape[1]:,} features, and {KEY_COLUMNS} numbers that "
                f"name it. Set data.schema.shape to [{x.shape[1]}]."
            )
        # In the order of the keys, nothing depends on the order of the files' rows.
        order = keys.argsort()
        ends, spans = self._read_edges(keys[order])
        if self.site is None and graph.communities:
            source = _deal_communities(source, order, ends, graph.communities, seed)
        if self.site is None and not (source.clients or "client" in source.roles):
            raise InputError(
                f"{source.table.name} would be a single client. Name the column of clients with "
                "--client (data.client), give a file for each client, or set "
                "data.graph.communities."
            )
        names, owner = self.find_owners(source, np.arange(len(keys)))
        shares, owner = self._find_rewiring([*filter(self.holds, names)]), owner[order]
        at = owner[ends]
        if between := np.count_nonzero(at[0] != at[1]):
            notices.append(f"Dropped the edges between clients: {between:,} of {at.shape[1]:,}.")
        clients = {}
        for number, name in ((n, canonical(own)) for n, own in enumerate(names) if self.holds(own)):
            places, inside = np.flatnonzero(owner == number), (at == number).all(axis=0)
            clients[name] = Subgraph(
                keys[order[places]],
                features[order[places]],
                places.searchsorted(ends[:, inside]),
                spans[:, inside],
                shares.get(name, 0.0),
                (seed, "rewire", name),
            )
        return source.with_inputs(x, _make_form(columns), Subgraphs(clients))

    def declare(self) -> DataForm:
        return _make_form(self.graph.features or [])

    def read_new(self, given: object, form: DataForm, context: Tensors) -> NewInputs:
        """A node of the client's graph needs only its name. Any other needs its features."""
        table, features, used = self._read_new_nodes(given, form.names("features"))
        node = table.require(self.graph.node, "data.graph.node")
        keys, known = _hash_nodes(table, node), np.zeros(len(table), bool)
        if context:
            found, places = locate(torch.from_numpy(keys), context["keys"])
            known, stored = found.numpy(), context["features"][places[found]].float().numpy()
            if features is None and known.all():
                features = stored
            elif features is not None and (changed := (features[known] != stored).any(1)).any():
                raise InputError(
                    f"{table.describe(node, int(np.flatnonzero(known)[changed][0]))}, which has "
                    "other features in this client's graph. Leave the features out to score it as "
                    "it was, or rename it to score it with no neighbours."
                )
        if features is None:
            lack = (
                "which is not in this client's graph" if context else "and the model holds no graph"
            )
            first = table.describe(node, int(known.argmin())) if table else f"{table.name} is empty"
            raise InputError(f"{first}, {lack}. Give the nodes' features too.")
        if context and not known.all():
            strangers = listed(table.written(node).filter(pl.Series(~known)), 3)
            self.notices.append(
                f"Scored with no neighbours, as they are not in this client's graph: "
                f"{np.sum(~known):,} of {len(known):,} nodes, {strangers}."
            )
        kept = table.written_except([*used, *self.settings.label_columns])
        return append_keys(features, keys), kept

    def _read_nodes(self, given: object, source: Source) -> tuple[Ints, Features, list[str]]:
        """Each row's key and features, and the features' columns where they have names."""
        table, node, named = source.table, self.graph.node, self.graph.features
        if source.x is not None:
            if not isinstance(given, str | Path) or not isinstance(source.x, np.ndarray):
                raise InputError(
                    f"The nodes of {table.name} have no names. Give a table or a .npz file that "
                    f"has {quoted(node)}."
                )
            if named:
                raise InputError(f'{table.name} has features in "x". Remove data.graph.features.')
            files = zip(find_files(str(given), []), np.diff(table.edges).tolist())
            names = Table.joined([self._read_names(file, rows) for file, rows in files])
            return _hash_unique_nodes(names, node), _check_features(source.x, table.name), []
        if heading(node) in map(heading, self.settings.ignore):
            raise InputError(f"{quoted(node)} is in data.ignore, and names the nodes. Remove it.")
        node = table.require(node, "data.graph.node")
        others = table.without([node, *source.roles.values()])
        columns = [others.require(name, "data.graph.features") for name in named or others.columns]
        if not columns:
            raise InputError(f"{table.name} has no features. Add a column of numbers, like degree.")
        if len(set(map(heading, columns))) < len(columns):
            raise InputError(f"Two features of {table.name} have one name. Rename or drop one.")
        columns.sort(key=lambda name: natural(heading(name)))
        return _hash_unique_nodes(table, node), self._read_features(table, columns), columns

    def _read_new_nodes(
        self, given: object, columns: list[str]
    ) -> tuple[Table, Features | None, list[str]]:
        """The table, and the features with their columns, if it has any."""
        node = self.graph.node
        if isinstance(given, Path) and is_array_file(given):
            if columns:
                raise InputError("This model was trained on a table. Give a file or frame of one.")
            x, place = load_arrays(given).get("x"), quoted(given.name)
            features = None if x is None else _check_features(as_inputs(x, f"{place}: x"), place)
            return self._read_names(given, None if x is None else len(x)), features, []
        refusal = f"This model takes nodes. Give a table with the column {quoted(node)}."
        table = self.open_table(given, [node], refusal)
        if not (found := table.find_all(columns)):
            return table, None, []
        if lacking := [column for column in columns if not table.headings.find(column)]:
            raise InputError(f"{table.name} lacks {listed(lacking)}. Give all features, or none.")
        return table, self._read_features(table, found), found

    def _read_names(self, file: Path, rows: int | None) -> Table:
        """The array of names in a .npz file, as a table."""
        wanted = {"graph.node": self.graph.node}
        return pick_columns(load_arrays(file), wanted, printable(file.name), rows)

    def _read_features(self, table: Table, columns: list[str]) -> Features:
        """The features as they are written: nothing is scaled or filled in."""
        cells = Cells(table, columns, self.settings)
        self.notices.extend(cells.notices)
        complaint = (
            "and a node's features must be numbers that float32 holds. Mend it, or leave the "
            "column out of the run with data.ignore."
        )
        return cells.as_matrix(YES_NO, complaint, _LARGEST).astype(np.float32)

    def _read_edges(self, keys: Ints) -> tuple[Edges, Floats]:
        """Each edge's places among the sorted `keys`, and its first and last round."""
        graph, notices = self.graph, self.notices
        dates = {"since": graph.since, "until": graph.until}
        wanted = [("ends", name) for name in graph.ends] + [(k, n) for k, n in dates.items() if n]
        table = Table.joined([self._read_file(file, wanted, keys) for file in self._find_files()])
        notices += table.notices
        if unused := table.without(name for _, name in wanted).columns:
            notices.append(f"Edges have no weights or features, so {listed(unused)} is not used.")
        columns = [table.require(name, "data.graph.ends") for name in graph.ends]
        if columns[0] == columns[1]:
            raise InputError(f"data.graph.ends has {quoted(columns[0])} twice. Name two columns.")
        ends = np.stack([_hash_nodes(table, column) for column in columns])
        known = np.isin(ends, keys)
        whole = known.all(axis=0)
        if not whole.all():
            row = int(whole.argmin())
            first = table.describe(columns[int(known[:, row].argmin())], row)
            if not whole.any():
                raise InputError(
                    f"{first}, which is no node, and no edge joins two nodes. Name them as the "
                    f"column {quoted(graph.node)} does."
                )
            notices.append(
                f"Dropped edges to nodes that the data does not hold: {np.sum(~whole):,} of "
                f"{whole.size:,}. The first is at {first}."
            )
        spans = np.stack([self._read_rounds(table, key, name) for key, name in dates.items()])
        if len(backward := np.flatnonzero(spans[0] > spans[1])):
            place = table.place(int(backward[0]))
            raise InputError(f"{place}: the edge's last round is before its first. Mend one.")
        if (earliest := spans[0].min(initial=np.inf)) > 1 and len(table):
            notices.append(
                f"There is no edge before round {earliest:.0f}. {quoted(graph.since)} counts "
                "rounds from 1, and not years or dates."
            )
        return keys.searchsorted(ends[:, whole]), spans[:, whole]

    def _find_files(self) -> list[Path]:
        path, remedy = self.graph.edges, "Set data.graph.edges to a table with a row for each edge."
        if self.site is not None:
            remedy = "Give this site's own, with --set data.graph.edges=FILE."
        if path is None:
            raise InputError(f"There are no edges. {remedy}")
        try:
            files = find_files(path, self.notices)
        except InputError:
            raise InputError(
                f"There is no table of edges at {quoted(path, 300)}. {remedy}"
            ) from None
        refuse_damaged(files)
        return files

    def _read_file(self, file: Path, wanted: list[tuple[str, str]], keys: Ints) -> Table:
        """A bare list of pairs needs no header."""
        names = [name for _, name in wanted]
        # Those two keys describe the files of nodes.
        settings = self.settings.model_copy(update={"columns": [], "sheet": None})
        try:
            table = read_table(file, settings, names)
            bare = len(table.columns) == len(names) == 2 and not table.unnamed
            bare = bare and bool(np.isin(hash_names(map(canonical, table.columns)), keys).any())
            if bare and not all(map(table.headings.find, names)):
                table = read_table(file, settings.model_copy(update={"columns": names}), names)
        except InputError as error:
            raise InputError(f"data.graph.edges: {error}") from None
        if len(table.columns) == len(names) == 2 and not all(map(table.headings.find, names)):
            # An edge has no direction, so two columns are its ends under any names.
            renamed = Table.of(table.origins[0], names, table.parts.values())
            return renamed.with_notices(*table.notices)
        for key, name in wanted:
            if table.headings.find(name) is None:
                raise InputError(
                    f"{table.name} has no column {quoted(name)}, but {listed(table.columns)}. "
                    f"Name its columns in its first line, and in data.graph.{key}."
                )
        return table

    def _read_rounds(self, table: Table, key: str, name: str | None) -> Floats:
        """An empty cell sets no limit."""
        unlimited = -np.inf if key == "since" else np.inf
        if name is None:
            return np.full(len(table), unlimited)
        column = table.require(name, f"data.graph.{key}")
        cells = Cells(table, [column], self.settings)
        rounds = cells.as_values(column, np.arange(len(table)), [NUMBER, PADDED], "")
        if len(odd := np.flatnonzero((rounds % 1 > 0) | (rounds < 0))):
            cell = cells.describe(column, int(odd[0]))
            raise InputError(f"{cell}, which is no round. Give a whole number, counted from 1.")
        return np.nan_to_num(rounds, nan=unlimited)

    def _find_rewiring(self, names: list[str]) -> dict[str, float]:
        """The share of each client, by its canonical name."""
        rewire = self.graph.rewire
        given = rewire if isinstance(rewire, dict) else dict.fromkeys(names, rewire)
        shares = {canonical(name): share for name, share in given.items()}
        if self.site is None:
            for name in (name for name in given if canonical(name) not in map(canonical, names)):
                hint = suggestion(name, names)
                raise InputError(f"data.graph.rewire: no client is {quoted(name)}. {hint}")
        elif shares.get(canonical(self.site)):
            self.notices.append(
                "data.graph.rewire moves this site's edges at random, in its stored model too. "
                "It is for experiments."
            )
        return shares


def _make_form(columns: list[str]) -> DataForm:
    names = sorted(map(heading, columns), key=natural)
    return DataForm(kind="graph", facts={"features": [*names]}, linked=True)


def _deal_communities(source: Source, order: Ints, ends: Edges, clients: int, seed: int) -> Source:
    """Louvain's communities go whole, the largest first, to the smallest client."""
    if source.clients or "client" in source.roles:
        raise InputError("This data has clients of its own. Remove data.graph.communities.")
    require("graph", "data.graph.communities", "networkx")
    import networkx  # type: ignore[import-untyped]

    graph = networkx.empty_graph(len(order))
    graph.add_edges_from(simplify(ends).T.tolist())
    found = networkx.community.louvain_communities(graph, seed=derive(seed, "communities"))
    if len(found) < clients:
        raise InputError(
            f"data.graph.communities is {clients:,}, and the graph has {len(found):,}. Lower it."
        )
    owner, sizes = np.empty(len(order), np.int64), np.zeros(clients, np.int64)
    for members in sorted(found, key=lambda members: (-len(members), min(members))):
        owner[order[list(members)]] = smallest = sizes.argmin()
        sizes[smallest] += len(members)
    table = replace(source.table, parts=source.table.parts | {_COMMUNITY: [pl.Series(owner)]})
    return replace(source, table=table, roles=source.roles | {"client": _COMMUNITY})


def _hash_nodes(table: Table, column: str) -> Ints:
    """The key of the node that each row names in `column`."""
    words, codes = table.distinct(column)
    if words and not words[0]:
        place = table.place(int(codes.argmin()))
        raise InputError(f"{place}: {quoted(column)} is empty. Name a node, or remove the row.")
    return hash_names(map(canonical, words))[codes]


def _hash_unique_nodes(table: Table, column: str) -> Ints:
    keys = _hash_nodes(table, column)
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    if len(again := np.flatnonzero(first[which] != np.arange(len(keys)))):
        raise InputError(
            f"{table.describe(column, int(again[0]))}, as at "
            f"{table.place(int(first[which[again[0]]]))}. Give each node one row, and a name that "
            "no other has, at any client and in any letter case."
        )
    return keys


def _check_features(x: Array, place: str) -> Features:
    if x.ndim != 2 or (x.dtype.itemsize > 4 and np.abs(x).max(initial=0) > _LARGEST):
        raise InputError(
            f"{place}: x is {x.dtype} {x.shape}. Give a row for each node, of numbers that "
            "float32 holds."
        )
    return x.astype(np.float32, copy=False)
