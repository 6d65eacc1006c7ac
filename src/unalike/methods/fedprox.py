from unalike.core.averaging import Averaging
from unalike.core.corrections import Proximal
from unalike.core.method import Method
from unalike.core.registry import NonNegative, method


@method("fedprox")
def fedprox(mu: NonNegative = 0.01) -> Method:
    """FedAvg with a pull toward the model as received (Li et al., 2020).

    Sends: the model's update. Keeps: nothing.
    """
    return Averaging(corrections=(Proximal(mu),))
