"""MobileNetV2 at width 1 (Sandler et al., 2018)."""

from collections import OrderedDict

from torch import Tensor, nn

from unalike.models.architectures.convolutional import fitted_strides, is_small, normed_conv
from unalike.models.architectures.dense import classifier, with_normal_linears

# The paper's Table 2: each stage's expansion, width and number of blocks.
STAGES = ((1, 16, 1), (6, 24, 2), (6, 32, 3), (6, 64, 4), (6, 96, 3), (6, 160, 3), (6, 320, 1))
# The stem's stride, then each stage's.
STRIDES = (2, 1, 2, 2, 2, 1, 2, 1)
SMALL_STRIDES = (1, 1, 1, 2, 2, 1, 2, 1)
STEM_WIDTH = 32
FEATURES = 1280


class InvertedResidual(nn.Module):
    """Widen, filter each channel, narrow; the input is added where the shapes agree."""

    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        wide = inputs * expansion
        self.expand = (
            normed_conv(inputs, wide, 1, activation=nn.ReLU6) if expansion > 1 else nn.Identity()
        )
        self.depthwise = normed_conv(wide, wide, 3, stride, groups=wide, activation=nn.ReLU6)
        self.project = normed_conv(wide, outputs, 1, activation=None)
        self.residual = (inputs, stride) == (outputs, 1)

    def forward(self, maps: Tensor) -> Tensor:
        branch = self.project(self.depthwise(self.expand(maps)))
        return maps + branch if self.residual else branch


def mobilenet_v2(shape: tuple[int, ...], outputs: int) -> nn.Sequential:
    """The paper's network, without dropout. A small image skips the first two halvings."""
    stem_stride, *strides = fitted_strides(shape, SMALL_STRIDES if is_small(shape) else STRIDES)
    inputs = STEM_WIDTH
    body: OrderedDict[str, nn.Module] = OrderedDict(
        stem=normed_conv(shape[0], inputs, 3, stem_stride, activation=nn.ReLU6)
    )
    for number, ((expansion, width, depth), stride) in enumerate(zip(STAGES, strides), 1):
        body[f"stage{number}"] = nn.Sequential(
            InvertedResidual(inputs, width, expansion, stride),
            *(InvertedResidual(width, width, expansion, 1) for _ in range(depth - 1)),
        )
        inputs = width
    body.update(
        expand=normed_conv(inputs, FEATURES, 1, activation=nn.ReLU6),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
    )
    return with_normal_linears(classifier(body, FEATURES, outputs), std=0.01)
