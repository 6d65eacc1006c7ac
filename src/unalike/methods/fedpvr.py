from unalike.methods.base import HIDDEN_LAYER, Averaging, Count, Method, method
from unalike.methods.base.corrections import ControlVariates


@method("fedpvr")
def fedpvr(layers: Count = 1) -> Method:
    """SCAFFOLD's control variates on the last layers only (Li et al., 2023).

    Sends: the model's update, and the change of those layers' variate. Keeps: its variate.
    """
    return Averaging(corrections=(ControlVariates(last=layers),), needs=(HIDDEN_LAYER,))
