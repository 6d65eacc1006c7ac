from unalike.methods.base import Averaging, Count, Method, Phase, method


@method("fedavg")
def fedavg() -> Method:
    """One model for all, averaged by training rows (McMahan et al., 2017).

    Sends: the model's update. Keeps: nothing.
    """
    return Averaging()


@method("fedavg-ft")
def fedavg_ft(finetune_epochs: Count = 1) -> Method:
    """FedAvg, then each client fine-tunes a copy on its own training rows.

    Sends: the model's update. Keeps: the fine-tuned copy, to predict with.
    """
    return Averaging(adapt=[Phase(epochs=finetune_epochs)])
