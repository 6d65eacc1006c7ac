from unalike.methods.base import BODY, HEAD, Averaging, Count, Method, Phase, method


@method("fedbabu")
def fedbabu(finetune_epochs: Count = 5) -> Method:
    """Shared body under a fixed random head; a copy is fine-tuned to predict (Oh et al., 2022).

    Sends: the body's update. Keeps: the fine-tuned copy, to predict with.
    """
    return Averaging(frozen=HEAD, phases=[Phase(BODY)], adapt=[Phase(epochs=finetune_epochs)])
