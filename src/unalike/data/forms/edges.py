"""A graph's edges: their table, and each client's part of them as it is in each round."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from unalike.core.errors import InputError, listed, quoted, require
from unalike.core.forms.graph import Edges, hash_names, rewire_edges, simplify
from unalike.core.forms.registry import GraphKeys
from unalike.core.messages import Tensors
from unalike.core.seeds import derive, stream
from unalike.data.config.settings import DataSettings
from unalike.data.io.files import find_files
from unalike.data.io.formats import read_table
from unalike.data.io.parquet import refuse_damaged
from unalike.data.table.cells import Cells
from unalike.data.table.names import canonical
from unalike.data.table.parsing import NUMBER, PADDED
from unalike.data.table.table import Ints, Table


@dataclass(frozen=True)
class EdgeTable:
    """`ends` are places among the sorted keys. `spans` has each edge's first and last round."""

    ends: Edges
    spans: NDArray[np.float64]


def key_nodes(table: Table, column: str) -> Ints:
    """The key of the node that each row names in `column`."""
    words, codes = table.distinct(column)
    if words and not words[0]:
        place = table.place(int(codes.argmin()))
        raise InputError(f"{place}: {quoted(column)} is empty. Name a node, or remove the row.")
    return hash_names(map(canonical, words))[codes]


def read_edges(
    graph: GraphKeys, settings: DataSettings, keys: Ints, notices: list[str], site: bool
) -> EdgeTable:
    """The edges between nodes with these sorted `keys`."""
    dates = {"since": graph.since, "until": graph.until}
    wanted = [("ends", name) for name in graph.ends] + [(k, n) for k, n in dates.items() if n]
    tables = [
        _read_file(file, wanted, settings, keys) for file in _find_files(graph.edges, notices, site)
    ]
    table = Table.joined(tables)
    notices += table.notices
    if unused := table.without(name for _, name in wanted).columns:
        notices.append(f"Edges have no weights or features, so {listed(unused)} is not used.")
    columns = [table.require(name, "data.graph.ends") for name in graph.ends]
    if columns[0] == columns[1]:
        raise InputError(f"data.graph.ends has {quoted(columns[0])} twice. Name two columns.")
    ends = np.stack([key_nodes(table, column) for column in columns])
    known = np.isin(ends, keys)
    whole = known.all(axis=0)
    if not whole.all():
        row = int(whole.argmin())
        first = table.describe(columns[int(known[:, row].argmin())], row)
        if not whole.any():
            raise InputError(
                f"{first}, which is no node, and no edge joins two nodes. Name them as the column "
                f"{quoted(graph.node)} does."
            )
        notices.append(
            f"Dropped edges to nodes that the data does not hold: {np.sum(~whole):,} of "
            f"{whole.size:,}. The first is at {first}."
        )
    spans = np.stack([_read_rounds(table, key, name, settings) for key, name in dates.items()])
    if len(backward := np.flatnonzero(spans[0] > spans[1])):
        place = table.place(int(backward[0]))
        raise InputError(f"{place}: the edge's last round is before its first. Mend one.")
    if (earliest := spans[0].min(initial=np.inf)) > 1 and len(table):
        notices.append(
            f"There is no edge before round {earliest:.0f}. {quoted(graph.since)} counts rounds "
            "from 1, and not years or dates."
        )
    return EdgeTable(keys.searchsorted(ends[:, whole]), spans[:, whole])


def _find_files(edges: str | None, notices: list[str], site: bool) -> list[Path]:
    remedy = (
        "Give this site's own, with --set data.graph.edges=FILE."
        if site
        else "Set data.graph.edges to a table with a row for each edge."
    )
    if edges is None:
        raise InputError(f"There are no edges. {remedy}")
    try:
        files = find_files(edges, notices)
    except InputError:
        raise InputError(f"There is no table of edges at {quoted(edges, 300)}. {remedy}") from None
    refuse_damaged(files)
    return files


def _read_file(
    file: Path, wanted: list[tuple[str, str]], settings: DataSettings, keys: Ints
) -> Table:
    """A bare list of pairs needs no header."""
    names = [name for _, name in wanted]
    # Those two keys describe the files of nodes.
    settings = settings.model_copy(update={"columns": [], "sheet": None})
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
        return Table.of(table.origins[0], names, table.parts.values()).with_notices(*table.notices)
    for key, name in wanted:
        if table.headings.find(name) is None:
            raise InputError(
                f"{table.name} has no column {quoted(name)}, but {listed(table.columns)}. Name its "
                f"columns in its first line, and in data.graph.{key}."
            )
    return table


def _read_rounds(
    table: Table, key: str, name: str | None, settings: DataSettings
) -> NDArray[np.float64]:
    """An empty cell sets no limit."""
    unlimited = -np.inf if key == "since" else np.inf
    if name is None:
        return np.full(len(table), unlimited)
    column = table.require(name, f"data.graph.{key}")
    cells = Cells(table, [column], settings)
    rounds = cells.as_values(column, np.arange(len(table)), [NUMBER, PADDED], "")
    if len(odd := np.flatnonzero((rounds % 1 > 0) | (rounds < 0))):
        cell = cells.describe(column, int(odd[0]))
        raise InputError(f"{cell}, which is no round. Give a whole number, counted from 1.")
    return np.nan_to_num(rounds, nan=unlimited)


def deal_communities(nodes: int, ends: Edges, clients: int, seed: int) -> Ints:
    """Each node's client. Louvain's communities go whole, the largest first, to the smallest."""
    require("graph", "data.graph.communities", "networkx")
    import networkx  # type: ignore[import-untyped]

    graph = networkx.empty_graph(nodes)
    graph.add_edges_from(simplify(ends).T.tolist())
    found = networkx.community.louvain_communities(graph, seed=derive(seed, "communities"))
    if len(found) < clients:
        raise InputError(
            f"data.graph.communities is {clients:,}, and the graph has {len(found):,}. Lower it."
        )
    owner, sizes = np.empty(nodes, np.int64), np.zeros(clients, np.int64)
    for members in sorted(found, key=lambda members: (-len(members), min(members))):
        owner[list(members)] = smallest = sizes.argmin()
        sizes[smallest] += len(members)
    return owner


@dataclass
class Subgraph:
    """Nodes in the order of their `keys`. `spans` has the first and last round of each of `ends`.

    Round 1 has the edges as given. Each later round rewires the share `rewire` of those before it.
    """

    keys: Ints
    features: NDArray[np.float32]
    ends: Edges
    spans: NDArray[np.float64]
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

    def _pooled(self, round: int) -> tuple[Ints, NDArray[np.float32], Edges]:
        """Side by side, as the clients are scored on them, so with no edge between two."""
        parts = self.clients.values()
        keys = np.concatenate([own.keys for own in parts])
        order = keys.argsort()
        ends = np.concatenate([own.keys[own.edges(round)] for own in parts], axis=1)
        features = np.concatenate([own.features for own in parts])[order]
        return keys[order], features, simplify(keys[order].searchsorted(ends))
