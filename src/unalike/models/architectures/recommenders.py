"""Matrix factorisation with biases, and the same beside a network over both embeddings."""

import math

import torch
from torch import Tensor, nn

from unalike.core.errors import InputError
from unalike.core.forms.form import ITEM, USER, EmbeddingSizes, count_embeddings
from unalike.models.architectures.dense import ModelRequest, numbered_layers

_HIDDEN = (4, 16)
_SPREAD = 0.1
_MOST_GAIN = 4.0


def build(request: ModelRequest) -> nn.Module:
    deep, tables = request.name == "ncf", count_embeddings(request.task.form)
    assert tables is not None
    factors, *widths = _HIDDEN if request.hidden is None else request.hidden or [0]
    if deep and not widths:
        raise InputError(
            "The model \"ncf\" needs the embeddings' width and then its layers' in model.hidden, "
            "such as [8, 16]. Give two or more."
        )
    return Recommender(tables, factors, widths if deep else [], request.outputs)


class Recommender(nn.Module):
    """An embedding is a bias and then the factors. The head starts as their plain sum.

    A row of a table is in few of a batch's ratings, and the head is in all. So embeddings are
    stored smaller than they are used, which lets one learning rate suit both. Users start at zero,
    so that nothing depends on their places, and one who never trained gets the items' own scores.
    """

    def __init__(
        self, tables: EmbeddingSizes, factors: int, widths: list[int], outputs: int
    ) -> None:
        super().__init__()
        self.gains = [_MOST_GAIN, min(math.sqrt(tables.users), _MOST_GAIN)]
        items = torch.randn(tables.items, 1 + factors) * _SPREAD / _MOST_GAIN
        items[:, 0] = 0
        self.items = nn.Embedding.from_pretrained(items, freeze=False)
        self.body = numbered_layers([2 + 2 * factors, *widths])
        self.head = nn.Linear(2 + factors + sum(widths[-1:]), outputs)
        self.users = nn.Embedding.from_pretrained(torch.zeros(tables.users, 1 + factors), False)
        if tables.users > 1:
            self.context_users = nn.Parameter(torch.zeros(tables.users, dtype=torch.int64), False)
        with torch.no_grad():
            # For classes, a larger sum speaks for a later class.
            self.head.weight[:, : 2 + factors] = torch.linspace(1, -1, outputs).flip(0)[:, None]
            self.head.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        item = self.items(x[:, ITEM].long()) * self.gains[ITEM]
        user = self.users(x[:, USER].long()) * self.gains[USER]
        features = [item[:, :1], user[:, :1], item[:, 1:] * user[:, 1:]]
        if len(self.body):
            features.append(self.body(torch.cat([item, user], dim=1)))
        return self.head(torch.cat(features, dim=1))
