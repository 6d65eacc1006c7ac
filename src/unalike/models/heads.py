"""Which layer of a user's model is its head: the one that it names, or that feeds its output."""

from torch import nn

from unalike.core.errors import InputError, quoted, suggestion
from unalike.models.probe import Probe

_NAMED = "unalike_head"


def find_head(name: str, model: nn.Module, found: Probe) -> nn.Module | None:
    fed = set(map(id, found.feeding))
    feeders = {p: m for p, m in model.named_modules() if fed.intersection(map(id, m.parameters()))}
    if (named := getattr(model, _NAMED, None)) is not None:
        if not isinstance(named, str) or named not in feeders:
            raise InputError(
                f"The model {quoted(name)} has {_NAMED} = {quoted(named)}, which is not the name "
                "of a submodule whose parameters feed its output. "
                f"{suggestion(str(named), filter(None, feeders))}"
            )
        return feeders[named]
    layers = [layer for layer in reversed(found.layers) if layer in feeders.values()]
    for layer in layers:
        width = layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
        if width == found.output[0].numel():
            return layer
    # No layer gives the scores, so `forward` uses a matrix itself, as a cosine classifier does.
    matrix = next((parameter for parameter in found.feeding if parameter.dim() > 1), None)
    inner = (layer for layer in reversed(feeders.values()) if layer is not model)
    owners = (m for m in (*layers, *inner) if any(p is matrix for p in m.parameters()))
    return next(owners, None)
