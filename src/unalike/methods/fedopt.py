from unalike.methods.base import Averaging, Method, Momentum, Positive, ServerStep, method


@method("fedadam")
def fedadam(
    server_lr: Positive = 0.01,
    server_momentum: Momentum = 0.9,
    beta2: Momentum = 0.99,
    tau: Positive = 1e-3,
) -> Method:
    """The server follows the mean update with Adam, without bias correction (Reddi et al., 2021).

    Sends: the model's update. Keeps: nothing.
    """
    return Averaging(server=ServerStep(server_lr, server_momentum, None, "adam", beta2, tau))


@method("fedyogi")
def fedyogi(
    server_lr: Positive = 0.01,
    server_momentum: Momentum = 0.9,
    beta2: Momentum = 0.99,
    tau: Positive = 1e-3,
) -> Method:
    """As FedAdam, with a second moment that changes additively (Reddi et al., 2021).

    Sends: the model's update. Keeps: nothing.
    """
    return Averaging(server=ServerStep(server_lr, server_momentum, None, "yogi", beta2, tau))


@method("fedadagrad")
def fedadagrad(
    server_lr: Positive = 0.03, server_momentum: Momentum = 0.0, tau: Positive = 1e-3
) -> Method:
    """The server follows the mean update with Adagrad (Reddi et al., 2021).

    Sends: the model's update. Keeps: nothing.
    """
    return Averaging(server=ServerStep(server_lr, server_momentum, optimizer="adagrad", tau=tau))
