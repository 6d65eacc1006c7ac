"""Two models at a client: one that is shared, and a personal one that predicts."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from unalike.core.method import Maker
from unalike.core.parts import HEAD, Part, under
from unalike.core.phase import Batch, Phase
from unalike.core.types import Client, Layout, Message
from unalike.core.vectors import prefixed, within
from unalike.methods.base.averaging import Averaging

SHARED, PERSONAL = under("shared"), under("personal")


class Pair(nn.Module):
    def __init__(self, shared: nn.Module, personal: nn.Module) -> None:
        super().__init__()
        self.shared, self.personal = shared, personal

    def forward(self, x: Tensor) -> Tensor:
        return self.personal(x)


def shared_loss(net: Pair, batch: Batch) -> Tensor:
    return batch.loss(net.shared(batch.x))


@dataclass(frozen=True, kw_only=True)
class Paired(Averaging):
    personal: Part = PERSONAL
    featured = "shared"

    def build(self, make: Maker) -> nn.Module:
        return Pair(make.model(), make.model())

    def predicts_with(self, layout: Layout) -> Sequence[str]:
        return [name for name in layout.initial if name.startswith("personal.")]

    def arrive(self, client: Client, welcome: Message) -> Sequence[Phase]:
        """A newcomer's personal model starts as a copy of the shared one."""
        client.load_warm_start(welcome.get("model", {}), self.shared)
        client.load_warm_start(prefixed("personal", within("shared", client.weights)), PERSONAL)
        return [Phase(PERSONAL & HEAD), Phase(PERSONAL)]
