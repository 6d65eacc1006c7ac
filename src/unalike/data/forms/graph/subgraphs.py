"""Each client's part of the graph, as it is in each round.

Clients for a graph that has none of its own.
"""

import hashlib
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from unalike.core.errors import InputError, require
from unalike.core.forms.graph import Edges, rewired, simple
from unalike.core.messages import Tensors
from unalike.core.seeds import derive, stream
from unalike.data.table.names import canonical
from unalike.data.table.table import Ints


def deal(nodes: int, ends: Edges, clients: int, seed: int) -> Ints:
    """Each node's client. Louvain's communities go whole, the largest first, to the smallest."""
    require("graph", "data.graph.communities", "networkx")
    import networkx  # type: ignore[import-untyped]

    graph = networkx.empty_graph(nodes)
    graph.add_edges_from(simple(ends).T.tolist())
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
            return simple(self.ends[:, (self.spans[0] <= round) & (round <= self.spans[1])])
        if self._latest is None or self._latest[0] > round:
            self._latest = 1, simple(self.ends)
        done, edges = self._latest
        for later in range(done + 1, round + 1):
            edges = rewired(edges, len(self.keys), self.rewire, stream(*self.seed, later))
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
        return keys[order], features, simple(keys[order].searchsorted(ends))
