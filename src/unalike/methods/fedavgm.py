from unalike.core.method import Method
from unalike.core.registry import Momentum, Positive, method
from unalike.methods.base.averaging import Averaging
from unalike.methods.base.server_step import ServerStep


@method("fedavgm")
def fedavgm(server_lr: Positive = 1.0, server_momentum: Momentum = 0.7) -> Method:
    """FedAvg with momentum at the server (Hsu et al., 2019).

    Sends: the model's update. Keeps: nothing.
    """
    return Averaging(server=ServerStep(server_lr, server_momentum))
