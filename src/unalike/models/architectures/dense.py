"""The multilayer perceptron, and the parts that all built-in models are put together from."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from unalike.core.task import Task

Shape = tuple[int, ...]
Layers = OrderedDict[str, nn.Module]


class ModelRequest(NamedTuple):
    """What to build. `shape` is one row's, which a method may choose; `hidden` is model.hidden."""

    name: str
    task: Task
    shape: Shape
    outputs: int
    hidden: Sequence[int] | None


def classifier(body: Layers, width: int, outputs: int) -> nn.Sequential:
    """The form of every built-in model: a `body` that gives `width` features, then a `head`.

    Layers are named, not numbered: their names are stored with the parameters, and must not
    shift when a layer without parameters comes or goes.
    """
    return nn.Sequential(OrderedDict(body=nn.Sequential(body), head=nn.Linear(width, outputs)))


def hidden_layers(
    inputs: int, hidden: Sequence[int], norm: bool = False, dropout: float = 0.0
) -> Layers:
    """Flatten, then `fc1`, `fc2` and so on, each followed by a ReLU."""
    layers = Layers(flatten=nn.Flatten())
    for number, (before, after) in enumerate(pairwise([inputs, *hidden]), 1):
        layers[f"fc{number}"] = nn.Linear(before, after)
        if norm:
            layers[f"fc{number}_norm"] = nn.BatchNorm1d(after)
        layers[f"fc{number}_relu"] = nn.ReLU()
        if dropout:
            layers[f"fc{number}_dropout"] = nn.Dropout(dropout)
    return layers


def numbered_layers(widths: Sequence[int]) -> nn.Sequential:
    """A linear layer and a ReLU from each width to the next, stored under their numbers."""
    return nn.Sequential(*(m for pair in pairwise(widths) for m in (nn.Linear(*pair), nn.ReLU())))


def mlp(shape: Shape, outputs: int, hidden: Sequence[int], norm: bool = False) -> nn.Sequential:
    """A multilayer perceptron. With no hidden layers, it is linear or logistic regression."""
    inputs = math.prod(shape)
    return classifier(hidden_layers(inputs, hidden, norm), [inputs, *hidden][-1], outputs)


def redraw_linears(model: nn.Sequential, std: float) -> nn.Sequential:
    """`model`, with every linear layer's weights drawn again from a normal, and its bias zero."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)
    return model
