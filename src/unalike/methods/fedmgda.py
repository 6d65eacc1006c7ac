import torch

from unalike.core.types import Federation, Inbox, Message
from unalike.core.vectors import flat, minimise_on_simplex, unflat
from unalike.methods.base import Averaging, PositiveShare, method


@method("fedmgda")
class FedMgda(Averaging):
    """Steps in the direction that is a descent for all clients at once (Hu et al., 2022).

    Sends: the model's update, which the server sees apart. Keeps: nothing.

    This is FedMGDA+: the shortest mixture of the unit updates, with weights within `epsilon` of
    the usual ones. The step is scaled by the median update's length, in place of a schedule.
    The paper could not be opened to check this against.
    """

    epsilon: PositiveShare = 0.1

    combines = "reweighted"
    apart = True

    def apply(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        replies = inbox.each("update")
        updates = torch.stack([flat(update) for update in replies.values()]).double()
        lengths = updates.norm(dim=1)
        units = updates / lengths.clamp(min=1e-300)[:, None]
        usual = torch.tensor([inbox.weights[name] / inbox.weight for name in replies]).double()
        bounds = (usual - self.epsilon).clamp(min=0), usual + self.epsilon
        step = minimise_on_simplex(units @ units.T, *bounds) @ units * lengths.median()
        return self.step_along(state, unflat(step, replies[inbox.clients[0]]), inbox)
