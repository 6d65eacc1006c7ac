"""GCN (Kipf and Welling, 2017) and GraphSAGE (Hamilton et al., 2017), on a client's own graph."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from unalike.core.errors import quoted, require
from unalike.core.forms.graph import KEY_COLUMNS, extract_keys, locate
from unalike.models.architectures.dense import ModelRequest

_HIDDEN = (64, 64)
_DROPOUT = 0.5


def build(request: ModelRequest) -> nn.Module:
    require("graph", f"The model {quoted(request.name)}", "torch_geometric")
    from torch_geometric.nn import GCNConv, SAGEConv

    layer = GCNConv if request.name == "gcn" else SAGEConv
    widths = [request.shape[0] - KEY_COLUMNS, *(request.hidden or _HIDDEN)]
    return GraphNetwork([layer(*pair) for pair in pairwise(widths)], widths, request.outputs)


class GraphNetwork(nn.Module):
    """It runs on the whole graph, and then picks out the nodes that the rows name.

    A row that names none of them, such as a public one, is a node with no neighbours.
    """

    def __init__(self, layers: Sequence[nn.Module], widths: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.context_keys = nn.Parameter(torch.empty(0, dtype=torch.int64), False)
        self.context_features = nn.Parameter(torch.empty(0, widths[0]), False)
        self.context_edges = nn.Parameter(torch.empty(2, 0, dtype=torch.int64), False)
        self.body = nn.ModuleDict({f"conv{n}": layer for n, layer in enumerate(layers, 1)})
        self.dropout = nn.Dropout(_DROPOUT)
        self.head = nn.Linear(widths[-1], outputs)

    def forward(self, x: Tensor) -> Tensor:
        known, places = locate(extract_keys(x), self.context_keys)
        nodes = self.context_features.to(x.dtype)
        if not known.all():
            places = torch.where(known, places, len(nodes) + (~known).cumsum(0) - 1)
            nodes = torch.cat([nodes, x[~known, :-KEY_COLUMNS]])
        both_ways = torch.cat([self.context_edges, self.context_edges.flip(0)], dim=1)
        for layer in self.body.values():
            nodes = self.dropout(layer(nodes, both_ways).relu())
        return self.head(nodes[places])
