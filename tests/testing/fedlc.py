from dataclasses import dataclass

from unalike.kit import CLASSES, Averaging, Method, Phase


def calibrated(net, batch):
    return batch.loss(batch.scores(net(batch.x)) - batch.given["margins"])


@dataclass(frozen=True, kw_only=True)
class FedLc(Averaging):
    tau: float

    def phases_for(self, client, message):
        margins = self.tau * (-client.log_counts / 4).exp()
        return [Phase(loss=calibrated, given={"margins": margins})]


def fedlc(tau: float = 1.0) -> Method:
    """Lowers each class's logit by tau / count^(1/4) in training (Zhang et al., 2022).

    Sends: the model's update. Keeps: nothing.
    """
    return FedLc(tau=tau, needs=(CLASSES,))
