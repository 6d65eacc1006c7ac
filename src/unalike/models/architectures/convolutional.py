"""The small CNNs of the federated-learning papers, and the parts that the deep ones share."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from torch import nn

from unalike.models.architectures.dense import classifier, hidden_layers


def cnn(
    shape: tuple[int, ...],
    outputs: int,
    channels: Sequence[int],
    hidden: Sequence[int],
    norm: bool = False,
) -> nn.Sequential:
    """5x5 convolutions, each with a pool and a ReLU, then dense layers (LeCun et al., 1998).

    Unpadded, as published, unless that would leave nothing of the image: then it is padded.
    """
    colours, *sides = shape
    padding = 0 if _side_left(min(sides), len(channels), 0) > 0 else 2
    body: OrderedDict[str, nn.Module] = OrderedDict()
    for number, (before, after) in enumerate(zip([colours, *channels], channels), 1):
        body[f"conv{number}"] = nn.Conv2d(before, after, 5, padding=padding)
        if norm:
            body[f"conv{number}_norm"] = nn.BatchNorm2d(after)
        # The pool and the ReLU commute, and in this order the ReLU has a quarter of the work.
        body[f"conv{number}_pool"] = nn.MaxPool2d(2)
        body[f"conv{number}_relu"] = nn.ReLU()
    height, width = (_side_left(side, len(channels), padding) for side in sides)
    body.update(hidden_layers(channels[-1] * height * width, hidden))
    return classifier(body, hidden[-1], outputs)


def _side_left(side: int, convolutions: int, padding: int) -> int:
    for _ in range(convolutions):
        side = (side + 2 * padding - 4) // 2
    return side


def is_small(shape: tuple[int, ...]) -> bool:
    """Whether the image has too few pixels for the early downsampling meant for ImageNet."""
    return max(shape[1:]) <= 64


def fitted_strides(shape: tuple[int, ...], strides: Iterable[int]) -> list[int]:
    """`strides`, applied in turn, with 1 for each that would leave a single pixel.

    Batch normalisation cannot train on one value, and a client's last batch may be one row.
    """
    side, fitted = max(shape[1:]), []
    for stride in strides:
        fitted.append(stride if side > stride else 1)
        side = -(-side // fitted[-1])
    return fitted


def normed_conv(
    inputs: int,
    outputs: int,
    kernel: int,
    stride: int = 1,
    groups: int = 1,
    activation: type[nn.Module] | None = nn.ReLU,
) -> nn.Sequential:
    """A padded `conv`, initialised as in He et al. (2015), its batch `norm`, and an activation."""
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    layers = OrderedDict(conv=conv, norm=nn.BatchNorm2d(outputs))
    if activation is not None:
        layers["activation"] = activation()
    return nn.Sequential(layers)
