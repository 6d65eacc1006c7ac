from unalike.core.method import NORM_LAYERS, Method
from unalike.core.parts import NORMS
from unalike.core.registry import method
from unalike.methods.base.averaging import Averaging


@method("fedbn")
def fedbn() -> Method:
    """FedAvg with personal norm layers, against feature shift (Li et al., 2021).

    Sends: the other layers' update. Keeps: the norm layers and their statistics.
    """
    return Averaging(personal=NORMS, needs=(NORM_LAYERS,))
