"""The built-in models, by name.

Their parameters' names and shapes are a stored format. A change to either needs a new name here.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import nn

from unalike.core.errors import InputError, quoted, suggestion
from unalike.models.architectures import graphs, recommenders, sequences, text
from unalike.models.architectures.dense import ModelRequest, Shape, mlp
from unalike.models.architectures.images import cnn, mobilenet_v2, resnet, vgg11, vit

# The small CNNs halve an image twice.
_SMALLEST_SIDE = 4


MODELS: dict[str, Callable[..., nn.Module]] = {
    "linear": partial(mlp, hidden=()),
    "mlp": partial(mlp, hidden=(64, 32)),
    "mlp-bn": partial(mlp, hidden=(64, 32), norm=True),
    # McMahan et al. (2017), unpadded as in PFLlib.
    "cnn": partial(cnn, channels=(32, 64), hidden=(512,)),
    "cnn-bn": partial(cnn, channels=(32, 64), hidden=(512,), norm=True),
    "lenet": partial(cnn, channels=(6, 16), hidden=(120, 84)),
    # The five unlike models of pFedES (Yi et al., 2025).
    "cnn-1": partial(cnn, channels=(16, 32), hidden=(2000, 500)),
    "cnn-2": partial(cnn, channels=(16, 16), hidden=(2000, 500)),
    "cnn-3": partial(cnn, channels=(16, 32), hidden=(1000, 500)),
    "cnn-4": partial(cnn, channels=(16, 32), hidden=(800, 500)),
    "cnn-5": partial(cnn, channels=(16, 32), hidden=(500, 500)),
    "resnet-18": partial(resnet, depths=(2, 2, 2, 2)),
    "resnet-34": partial(resnet, depths=(3, 4, 6, 3)),
    "vgg-11": vgg11,
    "mobilenet-v2": mobilenet_v2,
    "vit": vit,
}
"""Each takes a row's shape and a number of outputs. All but the first three need images."""


@dataclass(frozen=True)
class ModelFamily:
    """Models that are made for one `form` of data, which `data.FORM` sets. In words, `takes`.

    `make` gets the name in lower case. With no `form`, it judges a row by its shape. Where the
    models are `layered`, each width in `hidden` is one layer.
    """

    make: Callable[[ModelRequest], nn.Module]
    form: str | None = None
    takes: str = ""
    layered: bool = True
    has_options: bool = False

    def build(self, request: ModelRequest) -> nn.Module:
        name, task, shape, _, hidden = request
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
        return self.make(request._replace(name=name.casefold()))


FAMILIES = {
    "hf": ModelFamily(text.build, "text", "text", layered=False, has_options=True),
    **dict.fromkeys(("cnn-1d", "gru", "transformer"), ModelFamily(sequences.build)),
    "fusion": ModelFamily(sequences.build_fusion, "modalities", "modalities"),
    **dict.fromkeys(
        ("mf", "ncf"), ModelFamily(recommenders.build, "ratings", "users and items", False)
    ),
    **dict.fromkeys(("gcn", "sage"), ModelFamily(graphs.build, "graph", "the nodes of a graph")),
}
"""By what stands before any colon in a model's name."""


def find_family(name: str) -> ModelFamily | None:
    return FAMILIES.get(name.partition(":")[0].casefold())


def canonical(name: str) -> str | None:
    """The key in `MODELS` that `name` spells, whatever its case, dashes and underscores."""
    letters = re.sub("[-_]", "", name.casefold())
    return next((known for known in MODELS if known.replace("-", "") == letters), None)


def build(name: str, shape: Shape, outputs: int, hidden: Sequence[int] | None = None) -> nn.Module:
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
    if known in ("mlp", "mlp-bn") and hidden is not None:
        return MODELS[known](shape, outputs, hidden=hidden)
    is_image = len(shape) == 3 and min(shape[1:]) >= _SMALLEST_SIDE
    if is_image or known in ("linear", "mlp", "mlp-bn"):
        return MODELS[known](shape, outputs)
    needed = f"at least {_SMALLEST_SIDE}x{_SMALLEST_SIDE} pixels, channels first"
    needed = needed if len(shape) == 3 else "shape (channels, height, width)"
    raise InputError(
        f"The model {quoted(known)} needs images of {needed}, but a row has shape {tuple(shape)}. "
        'Use "linear" or "mlp".'
    )
