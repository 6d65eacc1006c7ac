import math

import torch
from torch import Tensor

from unalike.core.types import Client, Federation, Member, Message, Tensors
from unalike.methods.base import NonNegative, Phase, Positive, Share, Steer, method
from unalike.methods.base.tailoring import Replies, Tailoring


@method("fedamp")
class FedAmp(Tailoring):
    """Each client is pulled toward a mixture of the models nearest its own (Huang et al., 2021).

    Sends: its model's update, which the server sees apart. Keeps: its norm statistics, as the
    server holds its model.

    Attention is exp(-squared distance / sigma), with `sigma` in units of the median squared
    distance. As in the paper's HeurFedAMP, it is scaled so that a client's `own` model has a fixed
    share. `mu` is the paper's lambda over alpha.
    """

    mu: NonNegative = 0.1
    own: Share = 0.5
    sigma: Positive = 0.2

    weighs = False

    def start(self, state: Message, member: Member) -> Tensor:
        each = state["each"]
        if "attention" not in each:
            return super().start(state, member)
        return each["attention"][member.number] @ each["models"]

    def phases_for(self, client: Client, message: Message) -> list[Phase]:
        return [Phase(steers=(Steer(anchor=message["model"], pull=self.mu),))]

    def tailor(self, state: Message, replies: Replies, federation: Federation) -> Tensors:
        models = replies.trained
        if len(models) == 1:
            return {"models": models}
        itself = torch.eye(len(models), dtype=torch.bool)
        squares = torch.cdist(models.double(), models.double()).square()
        unit = self.sigma * squares[~itself].median().clamp(min=1e-30)
        others = (-squares / unit).masked_fill(itself, -math.inf).softmax(1)
        return {"models": models, "attention": others.lerp(itself.double(), self.own).to(models)}
