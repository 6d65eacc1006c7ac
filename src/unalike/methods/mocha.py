from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from unalike.core.method import LINEAR_MODEL
from unalike.core.types import Client, Federation, Member, Message, Tensors
from unalike.core.vectors import unflat
from unalike.methods.base import Need, Phase, Positive, Steer, method
from unalike.methods.base.tailoring import Replies, Tailoring


@method("mocha")
class Mocha(Tailoring):
    """Linear models, tied by a learned matrix of how clients relate (Smith et al., 2017).

    Sends: its model's update, which the server sees apart. Keeps: nothing, as the server holds
    its model.

    It minimises the clients' losses plus (mu / 2) tr(W' inv(Omega) W). Omega is the root of W W',
    scaled to a mean diagonal of 1, with a share `own` of the identity. A client solves the paper's
    dual subproblem in its primal form, as far as its local epochs go, so any loss will do.
    The paper could not be opened to check this against.
    """

    mu: Positive = 0.01
    own: Annotated[float, Field(gt=0, lt=1)] = 0.1

    needs: tuple[Need, ...] = (LINEAR_MODEL,)
    weighs = False

    def init(self, federation: Federation) -> Message:
        return {"each": self._related(super().init(federation)["each"]["models"])}

    def message(self, state: Message, member: Member) -> Message:
        message, each = super().message(state, member), state["each"]
        dual = unflat(each["duals"][member.number], message["model"])
        pull = self.mu / each["omega"][member.number].abs().sum()
        return message | {"dual": dual, "subproblem": {"pull": pull}}

    def phases_for(self, client: Client, message: Message) -> list[Phase]:
        pull = float(message["subproblem"]["pull"])
        return [Phase(steers=(Steer(message["dual"], message["model"], pull),))]

    def tailor(self, state: Message, replies: Replies, federation: Federation) -> Tensors:
        omega, models = state["each"]["omega"], state["each"]["models"]
        steps = (replies.trained - models) / omega.abs().sum(1, keepdim=True)
        return self._related(models + (omega @ steps).to(models))

    def _related(self, models: Tensor) -> Tensors:
        axes, values, _ = torch.linalg.svd(models.double(), full_matrices=False)
        root = (axes * values) @ axes.T * len(models) / values.sum().clamp(min=1e-300)
        omega = root.lerp(torch.eye(len(models), dtype=torch.float64), self.own)
        duals = self.mu * torch.linalg.solve(omega, models.double())
        return {"models": models, "omega": omega, "duals": duals}
