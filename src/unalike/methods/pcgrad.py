import torch

from unalike.core.types import Federation, Inbox, Message
from unalike.core.vectors import flat, unflat
from unalike.methods.base import Averaging, method


@method("pcgrad")
class PcGrad(Averaging):
    """Strips each update of what conflicts with the others, and then averages (Yu et al., 2020).

    Sends: the model's update, which the server sees apart. Keeps: nothing.

    The paper's tasks are the clients here, and its gradients their updates.
    """

    combines = "reweighted"
    apart = True

    def apply(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        replies = inbox.each("update")
        updates = torch.stack([flat(update) for update in replies.values()]).double()
        gram, count = updates @ updates.T, len(updates)
        # Row i says how much of each update is in client i's projected one.
        mix, own = torch.eye(count, dtype=torch.float64), torch.arange(count)
        orders = torch.from_numpy(federation.rng.random((count, count)).argsort(0))
        for other in orders:
            conflict = (mix * gram[other]).sum(1).clamp(max=0) * (other != own)
            mix[own, other] -= conflict / gram[other, other].clamp(min=1e-300)
        shares = torch.tensor([inbox.weights[name] / inbox.weight for name in replies]).double()
        step = unflat(shares @ mix @ updates, replies[inbox.clients[0]])
        return self.step_along(state, step, inbox)
