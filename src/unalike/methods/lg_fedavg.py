from unalike.methods.base import BODY, Averaging, Method, method


@method("lg-fedavg")
def lg_fedavg() -> Method:
    """Personal bodies of one feature width under a shared head (Liang et al., 2020).

    Sends: the head's update. Keeps: the body.

    The paper warms up with FedAvg. This does not, so that the bodies may differ.
    """
    return Averaging(personal=BODY, models_may_differ=True)
