"""A small vision transformer (Dosovitskiy et al., 2021)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from unalike.models.architectures.dense import Layers, Shape, classifier, with_normal_linears

WIDTH = 128
DEPTH = 6
ATTENTION_HEADS = 4


class ImagePatches(nn.Module):
    """Images to tokens: each square patch, projected, plus a learned code for its position."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        colours, height, width = shape
        patch = next((size for size in (2, 4, 8) if max(height, width) <= 8 * size), 16)
        # Without padding, the pixels beyond the last whole patch would go unseen.
        below, right = -height % patch, -width % patch
        self.pad = nn.ZeroPad2d((0, right, 0, below))
        self.project = nn.Conv2d(colours, WIDTH, patch, stride=patch)
        tokens = (height + below) * (width + right) // patch**2
        self.position = nn.Parameter(0.02 * torch.randn(tokens, WIDTH))

    def forward(self, images: Tensor) -> Tensor:
        return self.project(self.pad(images)).flatten(2).transpose(1, 2) + self.position


class EncoderBlock(nn.Module):
    """Self-attention, then a perceptron; each reads normalised tokens and adds to them."""

    def __init__(self, width: int = WIDTH, heads: int = ATTENTION_HEADS) -> None:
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
        attended = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.project(attended.transpose(1, 2).flatten(2))
        return tokens + self.fc2(functional.gelu(self.fc1(self.mlp_norm(tokens))))


class MeanToken(nn.Module):
    """The tokens' average, which serves as well as a class token (Beyer et al., 2022)."""

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.mean(1)


def vit(shape: Shape, outputs: int) -> nn.Sequential:
    """No dropout. Patches are 2, 4 or 8 pixels a side up to 16, 32 or 64 pixels, and then 16."""
    body = Layers(
        patches=ImagePatches(shape),
        blocks=nn.Sequential(*(EncoderBlock() for _ in range(DEPTH))),
        norm=nn.LayerNorm(WIDTH),
        pool=MeanToken(),
    )
    return with_normal_linears(classifier(body, WIDTH, outputs), std=0.02)
