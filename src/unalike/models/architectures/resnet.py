"""Residual networks of basic blocks (He et al., 2016)."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from unalike.models.architectures.convolutional import fitted_strides, is_small, normed_conv
from unalike.models.architectures.dense import classifier

WIDTHS = (64, 128, 256, 512)


class BasicBlock(nn.Module):
    """Two 3x3 convolutions, added to their input, which is projected where the shapes differ."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = normed_conv(inputs, outputs, 3, stride)
        self.second = normed_conv(outputs, outputs, 3, activation=None)
        self.shortcut = (
            nn.Identity()
            if (inputs, stride) == (outputs, 1)
            else normed_conv(inputs, outputs, 1, stride, activation=None)
        )

    def forward(self, maps: Tensor) -> Tensor:
        return (self.second(self.first(maps)) + self.shortcut(maps)).relu()


def resnet(shape: tuple[int, ...], outputs: int, depths: Sequence[int]) -> nn.Sequential:
    """Four stages of `depths` blocks. A small image gets a 3x3 stem that keeps every pixel."""
    body: OrderedDict[str, nn.Module] = OrderedDict()
    inputs = WIDTHS[0]
    if is_small(shape):
        body["stem"] = normed_conv(shape[0], inputs, 3)
        strides = fitted_strides(shape, (1, 2, 2, 2))
    else:
        body["stem"] = normed_conv(shape[0], inputs, 7, stride=2)
        body["stem_pool"] = nn.MaxPool2d(3, stride=2, padding=1)
        strides = [1, 2, 2, 2]
    for number, (width, depth, stride) in enumerate(zip(WIDTHS, depths, strides), 1):
        body[f"stage{number}"] = nn.Sequential(
            BasicBlock(inputs, width, stride),
            *(BasicBlock(width, width, 1) for _ in range(depth - 1)),
        )
        inputs = width
    body.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    return classifier(body, inputs, outputs)
