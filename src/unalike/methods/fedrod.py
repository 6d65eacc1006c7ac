from torch import Tensor, nn

from unalike.core.types import Client, Message
from unalike.methods import base
from unalike.methods.base.paired import PERSONAL


@base.method("fedrod")
class FedRoD(base.Averaging):
    """A shared model under a balanced loss, and a personal head on top (Chen and Chao, 2022).

    Sends: the shared model's update. Keeps: the personal head.

    This is the paper's linear form, without its hypernetwork. A client predicts with the averaged
    model under its head, and half a row is added to each class's count, as some have none.
    """

    personal: base.Part = PERSONAL
    needs: tuple[base.Need, ...] = (base.CLASSES,)
    featured = "shared"

    def build(self, make: base.Maker) -> nn.Module:
        return TwoHeads(make)

    def phases_for(self, client: Client, message: Message) -> list[base.Phase]:
        return [base.Phase(loss=both_losses, given={"prior": client.log_counts})]


class TwoHeads(nn.Module):
    def __init__(self, make: base.Maker) -> None:
        super().__init__()
        self.task, self.shared = make.task, make.model()
        self.personal = nn.Linear(base.head_of(self.shared).in_features, make.task.outputs)
        for parameter in self.personal.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        found, output = base.split(self.shared, x)
        return self.task.scores(output, x.shape[0]) + self.personal(found)


def both_losses(net: TwoHeads, batch: base.Batch) -> Tensor:
    found, output = base.split(net.shared, batch.x)
    generic = batch.scores(output)
    personal = generic.detach() + net.personal(found.detach())
    return batch.loss(generic + batch.given["prior"]) + batch.loss(personal)
