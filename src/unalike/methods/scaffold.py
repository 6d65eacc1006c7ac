from unalike.methods.base import Averaging, Method, method
from unalike.methods.base.corrections import ControlVariates


@method("scaffold")
def scaffold() -> Method:
    """FedAvg with control variates against client drift (Karimireddy et al., 2020).

    Sends: the model's update and its variate's change. Keeps: its variate.

    The paper weighs clients equally; here they are weighed by rows, in model and variate alike.
    """
    return Averaging(corrections=(ControlVariates(),))
