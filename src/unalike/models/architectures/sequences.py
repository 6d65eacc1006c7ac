"""Models of rows shaped (channels, steps), and the fusion of several modalities.

By default each gives its head 64 features.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from unalike.core.errors import InputError, quoted
from unalike.models.architectures import dense
from unalike.models.architectures.dense import Layers, ModelRequest, Shape
from unalike.models.architectures.images import EncoderBlock

_WIDTH = 32
_MOST_TOKENS = 16
_FUSION_HIDDEN = (64, 64)


def build(request: ModelRequest) -> nn.Module:
    name, task, shape, outputs, hidden = request
    if len(shape) != 2:
        remedy = "Set data.windows" if shape == task.shape else "Use another method or option"
        raise InputError(
            f"The model {quoted(name)} takes rows of (channels, steps), and is given {shape}. "
            f'{remedy}, or use "mlp".'
        )
    return dense.classifier(*_build_body(name, shape, hidden), outputs)


def _build_body(name: str, shape: Shape, hidden: Sequence[int] | None) -> tuple[Layers, int]:
    """The layers under a head, and the number of features that they give."""
    make, depth = _BODIES[name]
    widths = hidden or [_WIDTH] * depth
    layers = make(shape, widths)
    layers["pool"] = MeanAndLast()
    layers["norm"] = nn.LayerNorm(2 * widths[-1])
    return layers, 2 * widths[-1]


def _convolutions(shape: Shape, widths: Sequence[int]) -> Layers:
    layers = Layers()
    for number, pair in enumerate(pairwise([shape[0], *widths]), 1):
        layers[f"conv{number}"] = nn.Conv1d(*pair, 5, stride=2, padding=2)
        layers[f"conv{number}_relu"] = nn.ReLU()
    layers["tokens"] = StepsFirst()
    return layers


def _recurrences(shape: Shape, widths: Sequence[int]) -> Layers:
    layers = Layers(patches=StepPatches(shape, widths[0]), patches_relu=nn.ReLU())
    for number, pair in enumerate(pairwise([widths[0], *widths]), 1):
        layers[f"gru{number}"] = Recurrence(*pair)
    return layers


def _attentions(shape: Shape, widths: Sequence[int]) -> Layers:
    patches = StepPatches(shape, widths[0])
    layers = Layers(patches=patches, positions=Positions(patches.tokens, widths[0]))
    for number, (before, width) in enumerate(pairwise([widths[0], *widths]), 1):
        if before != width:
            layers[f"resize{number}"] = nn.Linear(before, width)
        layers[f"block{number}"] = EncoderBlock(width, math.gcd(width, 2))
    return layers


_BODIES: dict[str, tuple[Callable[[Shape, Sequence[int]], Layers], int]] = {
    "cnn-1d": (_convolutions, 3),
    "gru": (_recurrences, 1),
    "transformer": (_attentions, 1),
}


class StepPatches(nn.Module):
    """Neighbouring steps make one token, so that a long window takes no longer to walk.

    A token also sees two steps before its own, and so always has a slope and a bend.
    """

    def __init__(self, shape: Shape, width: int) -> None:
        super().__init__()
        channels, steps = shape
        size = math.ceil(steps / _MOST_TOKENS)
        self.tokens = math.ceil(steps / size)
        self.pad = nn.ConstantPad1d((-steps % size + 2, 0), 0.0)
        self.project = nn.Conv1d(channels, width, size + 2, stride=size)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.pad(x)).mT


class Positions(nn.Module):
    """Adds sines and cosines of each token's place (Vaswani et al., 2017)."""

    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        entry = torch.arange(width)
        angles = torch.arange(tokens)[:, None] / 100 ** (entry // 2 * 2 / width)
        self.table = nn.Buffer((angles + entry % 2 * math.pi / 2).sin() / 4, persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + self.table


class Recurrence(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.gru = nn.GRU(inputs, width, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.gru(tokens)[0]


class StepsFirst(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mT


class MeanAndLast(nn.Module):
    """The mean tells what goes on in a window, and the last token how it ends."""

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat([tokens.mean(1), tokens[:, -1]], dim=1)


def build_fusion(request: ModelRequest) -> nn.Module:
    sizes = request.task.form and request.task.form.facts["sizes"]
    assert isinstance(sizes, list)
    fusion = Fusion([int(str(size)) for size in sizes], request.shape[1:], request.hidden)
    return dense.classifier(Layers(fusion=fusion), fusion.width, request.outputs)


class Fusion(nn.Module):
    """An extractor for each modality, and the mean of the vectors of those that a row holds."""

    def __init__(self, sizes: Sequence[int], steps: Shape, hidden: Sequence[int] | None) -> None:
        super().__init__()
        self.sizes, self.extractors = list(sizes), nn.ModuleList()
        for size in sizes:
            if steps:
                layers, self.width = _build_body("cnn-1d", (size, *steps), hidden)
            else:
                widths = hidden or _FUSION_HIDDEN
                layers, self.width = dense.hidden_layers(size, widths), widths[-1]
            self.extractors.append(nn.Sequential(layers))

    def forward(self, x: Tensor) -> Tensor:
        *parts, marks = x.split([*self.sizes, len(self.sizes)], dim=1)
        # A method that computes rows of its own may give marks of any sign.
        held = marks.abs() if marks.dim() == 2 else marks.abs().amax(2)
        shares = held / held.sum(1, keepdim=True).clamp(min=1e-6)
        vectors = torch.stack([own(part) for own, part in zip(self.extractors, parts)], dim=1)
        return (shares.unsqueeze(2) * vectors).sum(1)
