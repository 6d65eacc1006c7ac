from unalike.core.corrections import ControlVariates
from unalike.core.method import Method
from unalike.core.needs import HIDDEN_LAYER
from unalike.core.registry import Count, method
from unalike.methods.base.averaging import Averaging


@method("fedpvr")
def fedpvr(layers: Count = 1) -> Method:
    """SCAFFOLD's control variates on the last layers only (Li et al., 2023).

    Sends: the model's update, and the change of those layers' variate. Keeps: its variate.
    """
    return Averaging(corrections=(ControlVariates(last=layers),), needs=(HIDDEN_LAYER,))
