"""The small CNNs of the federated-learning papers, ResNet, MobileNetV2, VGG and a small ViT."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from unalike.models.architectures import dense
from unalike.models.architectures.dense import Layers, Shape

_RESNET_WIDTHS = (64, 128, 256, 512)
_VGG_STAGES = ((64,), (128,), (256, 256), (512, 512), (512, 512))
# MobileNetV2's Table 2: each stage's expansion, width and number of blocks.
_V2_STAGES = ((1, 16, 1), (6, 24, 2), (6, 32, 3), (6, 64, 4), (6, 96, 3), (6, 160, 3), (6, 320, 1))
_V2_FEATURES = 1280
VIT_WIDTH, VIT_DEPTH, VIT_HEADS = 128, 6, 4


def cnn(
    shape: Shape, outputs: int, channels: Sequence[int], hidden: Sequence[int], norm: bool = False
) -> nn.Sequential:
    """5x5 convolutions, each with a pool and a ReLU, then dense layers (LeCun et al., 1998).

    Unpadded, as published, unless that would leave nothing of the image: then it is padded.
    """
    colours, *sides = shape
    padding = 0 if _side_left(min(sides), len(channels), 0) > 0 else 2
    body = Layers()
    for number, (before, after) in enumerate(zip([colours, *channels], channels), 1):
        body[f"conv{number}"] = nn.Conv2d(before, after, 5, padding=padding)
        if norm:
            body[f"conv{number}_norm"] = nn.BatchNorm2d(after)
        # The pool and the ReLU commute, and in this order the ReLU has a quarter of the work.
        body[f"conv{number}_pool"] = nn.MaxPool2d(2)
        body[f"conv{number}_relu"] = nn.ReLU()
    height, width = (_side_left(side, len(channels), padding) for side in sides)
    body.update(dense.hidden_layers(channels[-1] * height * width, hidden))
    return dense.classifier(body, hidden[-1], outputs)


def _side_left(side: int, convolutions: int, padding: int) -> int:
    for _ in range(convolutions):
        side = (side + 2 * padding - 4) // 2
    return side


def _is_small(shape: Shape) -> bool:
    """Whether the image has too few pixels for the early downsampling meant for ImageNet."""
    return max(shape[1:]) <= 64


def _fit_strides(shape: Shape, strides: Iterable[int]) -> list[int]:
    """`strides`, applied in turn, with 1 for each that would leave a single pixel.

    Batch normalisation cannot train on one value, and a client's last batch may be one row.
    """
    side, fitted = max(shape[1:]), []
    for stride in strides:
        fitted.append(stride if side > stride else 1)
        side = -(-side // fitted[-1])
    return fitted


def _normed_conv(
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
    layers = Layers(conv=conv, norm=nn.BatchNorm2d(outputs))
    if activation is not None:
        layers["activation"] = activation()
    return nn.Sequential(layers)


class BasicBlock(nn.Module):
    """Two 3x3 convolutions, added to their input, which is projected where the shapes differ."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _normed_conv(inputs, outputs, 3, stride)
        self.second = _normed_conv(outputs, outputs, 3, activation=None)
        self.shortcut: nn.Module = nn.Identity()
        if (inputs, stride) != (outputs, 1):
            self.shortcut = _normed_conv(inputs, outputs, 1, stride, activation=None)

    def forward(self, maps: Tensor) -> Tensor:
        return (self.second(self.first(maps)) + self.shortcut(maps)).relu()


def resnet(shape: Shape, outputs: int, depths: Sequence[int]) -> nn.Sequential:
    """Four stages of blocks (He et al., 2016). A small image's 3x3 stem keeps every pixel."""
    body = Layers()
    inputs = _RESNET_WIDTHS[0]
    if _is_small(shape):
        body["stem"] = _normed_conv(shape[0], inputs, 3)
        strides = _fit_strides(shape, (1, 2, 2, 2))
    else:
        body["stem"] = _normed_conv(shape[0], inputs, 7, stride=2)
        body["stem_pool"] = nn.MaxPool2d(3, stride=2, padding=1)
        strides = [1, 2, 2, 2]
    for number, (width, depth, stride) in enumerate(zip(_RESNET_WIDTHS, depths, strides), 1):
        body[f"stage{number}"] = nn.Sequential(
            BasicBlock(inputs, width, stride),
            *(BasicBlock(width, width, 1) for _ in range(depth - 1)),
        )
        inputs = width
    body.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    return dense.classifier(body, inputs, outputs)


class InvertedResidual(nn.Module):
    """Widen, filter each channel, narrow; the input is added where the shapes agree."""

    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        wide = inputs * expansion
        self.expand = (
            _normed_conv(inputs, wide, 1, activation=nn.ReLU6) if expansion > 1 else nn.Identity()
        )
        self.depthwise = _normed_conv(wide, wide, 3, stride, groups=wide, activation=nn.ReLU6)
        self.project = _normed_conv(wide, outputs, 1, activation=None)
        self.residual = (inputs, stride) == (outputs, 1)

    def forward(self, maps: Tensor) -> Tensor:
        branch = self.project(self.depthwise(self.expand(maps)))
        return maps + branch if self.residual else branch


def mobilenet_v2(shape: Shape, outputs: int) -> nn.Sequential:
    """At width 1, without dropout (Sandler et al., 2018). A small image skips two halvings."""
    # The stem's stride, then each stage's.
    usual = (1, 1, 1, 2, 2, 1, 2, 1) if _is_small(shape) else (2, 1, 2, 2, 2, 1, 2, 1)
    stem_stride, *strides = _fit_strides(shape, usual)
    inputs = 32
    body = Layers(stem=_normed_conv(shape[0], inputs, 3, stem_stride, activation=nn.ReLU6))
    for number, ((expansion, width, depth), stride) in enumerate(zip(_V2_STAGES, strides), 1):
        body[f"stage{number}"] = nn.Sequential(
            InvertedResidual(inputs, width, expansion, stride),
            *(InvertedResidual(width, width, expansion, 1) for _ in range(depth - 1)),
        )
        inputs = width
    body["expand"] = _normed_conv(inputs, _V2_FEATURES, 1, activation=nn.ReLU6)
    body.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    return dense.redraw_linears(dense.classifier(body, _V2_FEATURES, outputs), std=0.01)


def vgg11(shape: Shape, outputs: int) -> nn.Sequential:
    """Eight convolutions; then an average for a small image, or else dense layers.

    It is Simonyan and Zisserman's (2015), with batch normalisation, which would cancel biases.
    """
    body = Layers()
    inputs = shape[0]
    strides = _fit_strides(shape, [2] * len(_VGG_STAGES))
    # No normalisation follows the last pool, so it may leave a single pixel.
    strides[-1] = 2
    for number, (widths, stride) in enumerate(zip(_VGG_STAGES, strides), 1):
        body[f"stage{number}"] = nn.Sequential(
            *(_normed_conv(before, after, 3) for before, after in zip([inputs, *widths], widths))
        )
        if stride > 1:
            # Rounding up keeps the short side of a narrow image from vanishing.
            body[f"stage{number}_pool"] = nn.MaxPool2d(stride, ceil_mode=True)
        inputs = widths[-1]

    grid, hidden = (1, []) if _is_small(shape) else (7, [4096, 4096])
    body["pool"] = nn.AdaptiveAvgPool2d(grid)
    inputs *= grid * grid
    body.update(dense.hidden_layers(inputs, hidden, dropout=0.5))
    return dense.redraw_linears(dense.classifier(body, [inputs, *hidden][-1], outputs), std=0.01)


class ImagePatches(nn.Module):
    """Images to tokens: each square patch, projected, plus a learned code for its position."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        colours, height, width = shape
        patch = next((size for size in (2, 4, 8) if max(height, width) <= 8 * size), 16)
        # Without padding, the pixels beyond the last whole patch would go unseen.
        below, right = -height % patch, -width % patch
        self.pad = nn.ZeroPad2d((0, right, 0, below))
        self.project = nn.Conv2d(colours, VIT_WIDTH, patch, stride=patch)
        tokens = (height + below) * (width + right) // patch**2
        self.position = nn.Parameter(0.02 * torch.randn(tokens, VIT_WIDTH))

    def forward(self, images: Tensor) -> Tensor:
        return self.project(self.pad(images)).flatten(2).transpose(1, 2) + self.position


class EncoderBlock(nn.Module):
    """Self-attention, then a perceptron; each reads normalised tokens and adds to them."""

    def __init__(self, width: int = VIT_WIDTH, heads: int = VIT_HEADS) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(tokens)).unflatten(2, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        attended = nn.functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.project(attended.transpose(1, 2).flatten(2))
        return tokens + self.fc2(nn.functional.gelu(self.fc1(self.mlp_norm(tokens))))


class MeanToken(nn.Module):
    """The tokens' average, which serves as well as a class token (Beyer et al., 2022)."""

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.mean(1)


def vit(shape: Shape, outputs: int) -> nn.Sequential:
    """A small vision transformer, without dropout (Dosovitskiy et al., 2021).

    Patches are 2, 4 or 8 pixels a side up to 16, 32 or 64 pixels, and then 16.
    """
    patches = ImagePatches(shape)
    blocks = nn.Sequential(*(EncoderBlock() for _ in range(VIT_DEPTH)))
    body = Layers(patches=patches, blocks=blocks, norm=nn.LayerNorm(VIT_WIDTH), pool=MeanToken())
    return dense.redraw_linears(dense.classifier(body, VIT_WIDTH, outputs), std=0.02)
