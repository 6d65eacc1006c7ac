"""The built-in models, by name.

Their parameters' names and shapes are a stored format. A change to either needs a new name here.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import nn

from unalike.core.errors import InputError, quoted, suggestion
from unalike.core.task import Task
from unalike.models.architectures import graphs, recommenders, sequences, text
from unalike.models.architectures.convolutional import cnn, mobilenet_v2, resnet, vgg11
from unalike.models.architectures.dense import mlp
from unalike.models.architectures.vit import vit

# The small CNNs halve an image twice.
SMALLEST_SIDE = 4


@dataclass(frozen=True)
class Architecture:
    """How to `make` a model from a row's shape and a number of outputs."""

    make: Callable[..., nn.Module]
    needs_images: bool = True
    takes_hidden: bool = False


MODELS: dict[str, Architecture] = {
    "linear": Architecture(partial(mlp, hidden=()), needs_images=False),
    "mlp": Architecture(partial(mlp, hidden=(64, 32)), needs_images=False, takes_hidden=True),
    "mlp-bn": Architecture(
        partial(mlp, hidden=(64, 32), norm=True), needs_images=False, takes_hidden=True
    ),
    # McMahan et al. (2017), unpadded as in PFLlib.
    "cnn": Architecture(partial(cnn, channels=(32, 64), hidden=(512,))),
    "cnn-bn": Architecture(partial(cnn, channels=(32, 64), hidden=(512,), norm=True)),
    "lenet": Architecture(partial(cnn, channels=(6, 16), hidden=(120, 84))),
    # The five unlike models of pFedES (Yi et al., 2025).
    "cnn-1": Architecture(partial(cnn, channels=(16, 32), hidden=(2000, 500))),
    "cnn-2": Architecture(partial(cnn, channels=(16, 16), hidden=(2000, 500))),
    "cnn-3": Architecture(partial(cnn, channels=(16, 32), hidden=(1000, 500))),
    "cnn-4": Architecture(partial(cnn, channels=(16, 32), hidden=(800, 500))),
    "cnn-5": Architecture(partial(cnn, channels=(16, 32), hidden=(500, 500))),
    "resnet-18": Architecture(partial(resnet, depths=(2, 2, 2, 2))),
    "resnet-34": Architecture(partial(resnet, depths=(3, 4, 6, 3))),
    "vgg-11": Architecture(vgg11),
    "mobilenet-v2": Architecture(mobilenet_v2),
    "vit": Architecture(vit),
}


@dataclass(frozen=True)
class Family:
    """Models that are made for one `form` of data, which `data.FORM` sets. In words, `takes`.

    `make` gets the name in lower case. With no `form`, it judges a row by its shape. Where the
    models are `layered`, each width in `hidden` is one layer.
    """

    make: Callable[[str, Task, tuple[int, ...], int, Sequence[int] | None], nn.Module]
    form: str | None = None
    takes: str = ""
    layered: bool = True
    has_options: bool = False

    def build(
        self,
        name: str,
        task: Task,
        shape: tuple[int, ...],
        outputs: int,
        hidden: Sequence[int] | None,
    ) -> nn.Module:
        """A method may ask for another `shape` than the task's."""
        model = f"The model {quoted(name)}"
        if ":" in name and not self.has_options:
            raise InputError(f"{model} takes no options in its name. Use model.hidden.")
        if self.form and (task.form and task.form.kind) != self.form:
            raise InputError(f'{model} takes {self.takes}. Set data.{self.form}, or use "mlp".')
        if self.form and shape != task.shape:
            raise InputError(
                f'{model} takes {self.takes}, and the method gives it other inputs. Use "mlp", or '
                "another method."
            )
        if self.layered and hidden is not None and not hidden:
            raise InputError(f"{model} has a layer for each width in model.hidden. Give some.")
        return self.make(name.casefold(), task, shape, outputs, hidden)


FAMILIES = {
    "hf": Family(text.build, "text", "text", layered=False, has_options=True),
    **dict.fromkeys(("cnn-1d", "gru", "transformer"), Family(sequences.build)),
    "fusion": Family(sequences.build_fusion, "modalities", "modalities"),
    **dict.fromkeys(("mf", "ncf"), Family(recommenders.build, "ratings", "users and items", False)),
    **dict.fromkeys(("gcn", "sage"), Family(graphs.build, "graph", "the nodes of a graph")),
}
"""By what stands before any colon in a model's name."""


def find_family(name: str) -> Family | None:
    return FAMILIES.get(name.partition(":")[0].casefold())


def canonical(name: str) -> str | None:
    """The key in `MODELS` that `name` spells, whatever its case, dashes and underscores."""
    return next((known for known in MODELS if _folded(known) == _folded(name)), None)


def build(
    name: str, shape: tuple[int, ...], outputs: int, hidden: Sequence[int] | None = None
) -> nn.Module:
    """A new model, a `body` and then a linear `head`, that gives `outputs` raw scores a row.

    `shape` is one row's: (features,) or (channels, height, width). `hidden` is the widths of
    `mlp`'s layers, as are the numbers in "mlp-64-8"; the others ignore it. Initial values come from
    torch's global generator. Raises `InputError` for an unknown name, or rows that do not fit.
    """
    if re.fullmatch(r"mlp(-[1-9]\d*)+", name):
        return mlp(shape, outputs, [int(width) for width in name.split("-")[1:]])
    known = canonical(name)
    if known is None:
        raise InputError(f"There is no built-in model {quoted(name)}. {suggestion(name, MODELS)}")
    architecture = MODELS[known]
    if architecture.needs_images:
        _require_images(known, shape)
    if architecture.takes_hidden and hidden is not None:
        return architecture.make(shape, outputs, hidden=hidden)
    return architecture.make(shape, outputs)


def _folded(name: str) -> str:
    return name.casefold().replace("-", "").replace("_", "")


def _require_images(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 3:
        needed = "images of shape (channels, height, width)"
    elif min(shape[1:]) < SMALLEST_SIDE:
        needed = f"images of at least {SMALLEST_SIDE}x{SMALLEST_SIDE} pixels, channels first"
    else:
        return
    raise InputError(
        f"The model {quoted(name)} needs {needed}, but a row has shape {tuple(shape)}. "
        'Use "linear" or "mlp".'
    )
