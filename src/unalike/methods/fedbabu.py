from unalike.core.method import Method
from unalike.core.parts import BODY, HEAD
from unalike.core.phase import Phase
from unalike.core.registry import Count, method
from unalike.methods.base.averaging import Averaging


@method("fedbabu")
def fedbabu(finetune_epochs: Count = 5) -> Method:
    """Shared body under a fixed random head; a copy is fine-tuned to predict (Oh et al., 2022).

    Sends: the body's update. Keeps: the fine-tuned copy, to predict with.
    """
    return Averaging(frozen=HEAD, phases=[Phase(BODY)], adapt=[Phase(epochs=finetune_epochs)])
