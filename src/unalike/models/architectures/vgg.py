"""VGG-11 (Simonyan and Zisserman, 2015), with batch normalisation."""

from collections import OrderedDict

from torch import nn

from unalike.models.architectures.convolutional import fitted_strides, is_small, normed_conv
from unalike.models.architectures.dense import classifier, with_normal_linears

STAGES = ((64,), (128,), (256, 256), (512, 512), (512, 512))


def vgg11(shape: tuple[int, ...], outputs: int) -> nn.Sequential:
    """Eight convolutions; then an average for a small image, or else the paper's dense layers.

    The convolutions have no biases, which the normalisation would cancel.
    """
    body: OrderedDict[str, nn.Module] = OrderedDict()
    inputs = shape[0]
    strides = fitted_strides(shape, [2] * len(STAGES))
    # No normalisation follows the last pool, so it may leave a single pixel.
    strides[-1] = 2
    for number, (widths, stride) in enumerate(zip(STAGES, strides), 1):
        body[f"stage{number}"] = nn.Sequential(
            *(normed_conv(before, after, 3) for before, after in zip([inputs, *widths], widths))
        )
        if stride > 1:
            # Rounding up keeps the short side of a narrow image from vanishing.
            body[f"stage{number}_pool"] = nn.MaxPool2d(stride, ceil_mode=True)
        inputs = widths[-1]

    grid, hidden = (1, []) if is_small(shape) else (7, [4096, 4096])
    body.update(pool=nn.AdaptiveAvgPool2d(grid), flatten=nn.Flatten())
    inputs *= grid * grid
    for number, width in enumerate(hidden, 1):
        body[f"fc{number}"] = nn.Linear(inputs, width)
        body[f"fc{number}_relu"] = nn.ReLU()
        body[f"fc{number}_dropout"] = nn.Dropout(0.5)
        inputs = width

    return with_normal_linears(classifier(body, inputs, outputs), std=0.01)
