import inspect
from typing import Annotated, Any, Literal

from pydantic import Field

from unalike.core.errors import InputError
from unalike.core.method import Method
from unalike.core.parts import EVERYTHING
from unalike.core.registry import Count, Momentum, NonNegative, Positive, method
from unalike.methods.base.server_step import ServerStep
from unalike.methods.pfedes import embed, enhance


@method("pfedes")
def pfedes(
    form: Literal["embed", "enhance"] = "embed",
    share: bool = True,
    extractor: str | None = None,
    width: Annotated[int, Field(ge=2)] = 128,
    private: Literal["whole", "head"] = "whole",
    align: NonNegative = 1.0,
    detach: bool = True,
    mu: Annotated[float, Field(gt=0, le=0.5)] = 0.3,
    extractor_epochs: Count = 1,
    server_lr: Positive = 1.0,
    server_momentum: Momentum = 0.0,
    server_clip: Positive | None = None,
    send: Literal["difference", "gradient"] = "difference",
) -> Method:
    """A small shared extractor beside private models of any architecture (Yi et al., 2025).

    Sends: the extractor's update. Keeps: the private model.

    `form = "enhance"` is the paper's algorithm. `form = "embed"` is not: it is how practitioners
    describe the idea. `share = false` is the control: the same training, with nothing averaged.
    """
    forms: dict[str, dict[str, Any]] = {
        "embed": {"width": width, "private": private, "align": align, "detach": detach},
        "enhance": {"mu": mu, "extractor_epochs": extractor_epochs},
    }
    for owner, options in forms.items():
        for name, value in options.items():
            if owner != form and value != inspect.signature(pfedes).parameters[name].default:
                raise InputError(
                    f'method.{name} belongs to form = "{owner}". Remove it, or set method.form.'
                )
    recipe = embed.Embed if form == "embed" else enhance.Enhance
    return recipe(
        personal=EVERYTHING - recipe.SHARED if share else EVERYTHING,
        server=ServerStep(server_lr, server_momentum, server_clip),
        send=send,
        extractor=extractor,
        models_may_differ=True,
        **forms[form],
    )
