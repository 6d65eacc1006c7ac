from unalike.core.method import NORM_LAYERS
from unalike.methods.base import NORMS, Averaging, Method, method


@method("fedbn")
def fedbn() -> Method:
    """FedAvg with personal norm layers, against feature shift (Li et al., 2021).

    Sends: the other layers' update. Keeps: the norm layers and their statistics.
    """
    return Averaging(personal=NORMS, needs=(NORM_LAYERS,))
