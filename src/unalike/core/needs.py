"""What a method may ask of the data and the models. It is checked before round one."""

from collections.abc import Callable
from dataclasses import dataclass

from unalike.core.parts import HEAD, Layout


@dataclass(frozen=True)
class Need:
    """`refusal` is the reason and the remedy. In it, {model} stands for the model's name."""

    words: str
    met: Callable[[Layout], bool]
    refusal: str = ""


CLASSES = Need(
    "class labels",
    lambda layout: layout.task.classes is not None,
    "it works class by class, and the target is a number. Use a method that takes numbers, such as "
    'method.name = "fedper", or set data.task = "classification".',
)
HIDDEN_LAYER = Need(
    "a hidden layer",
    lambda layout: layout.width is not None,
    "it works on the features between a model's body and its last nn.Linear, and {model} has none. "
    'Use a model with a hidden layer, such as model.name = "mlp".',
)
NORM_LAYERS = Need(
    "norm layers",
    lambda layout: bool(layout.norms),
    'it keeps norm layers personal, and {model} has none. Use model.name = "mlp-bn" or "cnn-bn".',
)
LINEAR_MODEL = Need(
    "a linear model",
    lambda layout: layout.parameters <= set(layout.names(HEAD)),
    'it relates the weights of linear models, and {model} is not one. Use model.name = "linear".',
)
PUBLIC_ROWS = Need("public rows", lambda layout: True)
"""Clients then have `public`. A simulation without a file of them holds out a slice."""
POOLED_ROWS = Need("all rows in one place", lambda layout: True)
"""The server may then ask `federation.pools`, which only a simulation has."""
COLUMNS = Need(
    "a table",
    lambda layout: len(layout.task.shape) == 1 and layout.task.form is None,
    'it takes a table or a flat array, and this data is neither. Use a network, as in "fedavg".',
)
