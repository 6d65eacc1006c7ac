"""An extractor for each modality, all into one feature space, under one head."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from unalike.core.task import Task
from unalike.models.architectures import sequences
from unalike.models.architectures.dense import classifier, hidden_layers

_HIDDEN = (64, 64)


def build(
    name: str, task: Task, shape: tuple[int, ...], outputs: int, hidden: Sequence[int] | None
) -> nn.Module:
    assert task.form is not None
    sizes = task.form.facts["sizes"]
    assert isinstance(sizes, list)
    fusion = Fusion([int(str(size)) for size in sizes], shape[1:], hidden)
    return classifier(OrderedDict(fusion=fusion), fusion.width, outputs)


class Fusion(nn.Module):
    """The mean of the vectors of the modalities that a row holds. The others get no gradient."""

    def __init__(
        self, sizes: Sequence[int], steps: tuple[int, ...], hidden: Sequence[int] | None
    ) -> None:
        super().__init__()
        self.sizes, self.extractors = list(sizes), nn.ModuleList()
        for size in sizes:
            if steps:
                layers, self.width = sequences.body("cnn-1d", (size, *steps), hidden)
            else:
                layers, self.width = hidden_layers(size, hidden or _HIDDEN), (hidden or _HIDDEN)[-1]
            self.extractors.append(nn.Sequential(layers))

    def forward(self, x: Tensor) -> Tensor:
        *parts, marks = x.split([*self.sizes, len(self.sizes)], dim=1)
        # A method that computes rows of its own may give marks of any sign.
        held = marks.abs() if marks.dim() == 2 else marks.abs().amax(2)
        shares = held / held.sum(1, keepdim=True).clamp(min=1e-6)
        vectors = torch.stack([own(part) for own, part in zip(self.extractors, parts)], dim=1)
        return (shares.unsqueeze(2) * vectors).sum(1)
