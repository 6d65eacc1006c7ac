from unalike.core.method import DefaultSchedule
from unalike.methods.base import Averaging, method


@method("fedbuff")
class FedBuff(Averaging):
    """The server steps once a few updates have come, and waits for nobody (Nguyen et al., 2022).

    Sends: the model's update. Keeps: nothing.

    `schedule.buffer` is the paper's K, and a stale update counts for less. A client whose update is
    in the buffer starts again after the step, where the paper starts another at once.
    """

    default_schedule = DefaultSchedule("async")
