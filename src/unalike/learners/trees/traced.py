"""A forest in operators that ONNX has: every tree takes a step at once, until all are at a leaf."""

import numpy as np
import torch
from torch import Tensor, nn

from unalike.learners.trees.binning import MOST_BINS, Array, ColumnSpans


class Traced(nn.Module):
    """The arrays after `outputs` are a `Forest`'s."""

    def __init__(self, spans: ColumnSpans, edges: Array, outputs: int, *forest: Array) -> None:
        super().__init__()
        size, output, column, child, left, value = forest
        roots, reached, self._depth = size.cumsum() - size, size.cumsum() - size, 0
        while len(reached := reached[child[reached] > 0]):
            reached = (reached + child[reached])[:, None] + np.arange(2)
            reached, self._depth = reached.ravel(), self._depth + 1
        # A category's bin is a linear function of its inputs, of which at most one is 1.
        inputs = int(np.maximum(spans.starts + spans.values.clip(1), spans.gaps + 1).max())
        places = np.zeros((inputs, len(spans.starts)), np.float32)
        counts = spans.values.clip(max=MOST_BINS - 2)
        for at, (start, count) in enumerate(zip(spans.starts, counts)):
            places[start : start + count, at] = 1 + np.arange(count)
        self._constants = {
            "starts": spans.starts,
            "gaps": spans.gaps.clip(0),
            "has_gaps": spans.gaps >= 0,
            "edges": np.where(spans.values[:, None] > 0, np.inf, edges).astype(np.float32),
            "places": places,
            "roots": roots.astype(np.int64),
            "column": column.astype(np.int64),
            "child": child.astype(np.int64),
            "left": left.ravel(),
            "powers": 2 ** np.arange(8),
            "value": value,
            "sums": np.eye(outputs, dtype=np.float32)[output],
        }
        for name, array in self._constants.items():
            self.register_buffer(name, torch.from_numpy(np.ascontiguousarray(array)))

    def forward(self, x: Tensor) -> Tensor:
        own = {name: self.get_buffer(name) for name in self._constants}
        below = (x[:, own["starts"]].unsqueeze(2) > own["edges"]).long().sum(2)
        # The largest, should several of a category's inputs be set.
        place = ((x > 0.5).to(x.dtype).unsqueeze(2) * own["places"]).amax(1).long()
        missing = (x[:, own["gaps"]] > 0.5) & own["has_gaps"]
        bins = torch.where(missing, 0, 1 + below + place)
        nodes = own["roots"].expand(x.shape[0], -1)
        for _ in range(self._depth):
            found, step = bins.gather(1, own["column"][nodes]), own["child"][nodes]
            byte = own["left"][nodes * (MOST_BINS // 8) + found // 8].long()
            right = 1 - byte // own["powers"][found % 8] % 2
            nodes = nodes + torch.where(step > 0, step + right, 0)
        return own["value"][nodes] @ own["sums"]
