from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from unalike.core.client import Client
from unalike.core.messages import Message
from unalike.core.method import CLASSES, Maker, Need
from unalike.core.parts import Part
from unalike.core.phase import Batch, Phase, head_of, split
from unalike.core.registry import method
from unalike.methods.base.averaging import Averaging
from unalike.methods.base.paired import PERSONAL


@method("fedrod")
@dataclass(frozen=True, kw_only=True)
class FedRoD(Averaging):
    """A shared model under a balanced loss, and a personal head on top (Chen and Chao, 2022).

    Sends: the shared model's update. Keeps: the personal head.

    This is the paper's linear form, without its hypernetwork. A client predicts with the averaged
    model under its head, and half a row is added to each class's count, as some have none.
    """

    personal: Part = PERSONAL
    needs: tuple[Need, ...] = (CLASSES,)

    def build(self, make: Maker) -> nn.Module:
        return TwoHeads(make)

    def features(self, net: Any, x: Tensor) -> Tensor:
        return super().features(net.shared, x)

    def phases_for(self, client: Client, message: Message) -> Iterable[Phase]:
        return [Phase(loss=both_losses, given={"prior": client.log_counts})]


class TwoHeads(nn.Module):
    def __init__(self, make: Maker) -> None:
        super().__init__()
        self.task, self.shared = make.task, make.model()
        self.personal = nn.Linear(head_of(self.shared).in_features, make.task.outputs)
        for parameter in self.personal.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        found, output = split(self.shared, x)
        return self.task.scores(output, x.shape[0]) + self.personal(found)


def both_losses(net: TwoHeads, batch: Batch) -> Tensor:
    found, output = split(net.shared, batch.x)
    generic = batch.scores(output)
    personal = generic.detach() + net.personal(found.detach())
    return batch.loss(generic + batch.given["prior"]) + batch.loss(personal)
