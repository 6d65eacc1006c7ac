from unalike.methods.base import Averaging, Method, Momentum, Positive, ServerStep, method


@method("fedavgm")
def fedavgm(server_lr: Positive = 1.0, server_momentum: Momentum = 0.7) -> Method:
    """FedAvg with momentum at the server (Hsu et al., 2019).

    Sends: the model's update. Keeps: nothing.
    """
    return Averaging(server=ServerStep(server_lr, server_momentum))
