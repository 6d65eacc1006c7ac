from dataclasses import dataclass

from unalike.core.channels import Channel, Channels
from unalike.core.client import Client
from unalike.core.messages import Message
from unalike.core.method import PUBLIC_ROWS, Federation, Method
from unalike.core.parts import EVERYTHING, Layout
from unalike.core.phase import Distilling, Phase, task_scores
from unalike.core.registry import Count, Positive, method


@method("fedmd")
@dataclass(frozen=True, kw_only=True)
class FedMd(Method):
    """Clients learn each other's mean scores on public rows (Li and Wang, 2019).

    Sends: its scores on the public rows. Keeps: the whole model.

    The public rows need no labels, so the paper's pretraining on them is left out. The consensus
    is learned by KL divergence, where the paper's code takes the absolute error.
    """

    digest_epochs: Count = 1
    temperature: Positive = 1.0

    models_may_differ = True
    needs = (PUBLIC_ROWS,)
    ops = ("score", "train")

    def uploads(self, op: str, layout: Layout) -> Channels:
        return {"scores": Channel(None)} if op == "score" else {}

    def round(self, federation: Federation, state: Message) -> Message:
        consensus = {"scores": federation.ask("score", lambda member: {}).mean("scores")}
        federation.ask("train", lambda member: consensus)
        return state

    def client(self, op: str, client: Client, message: Message) -> Message:
        if op == "score":
            # An untrained model has nothing to teach.
            scores = client.compute(task_scores, rows=client.public_rows) if client.state else None
            return {} if scores is None else {"scores": {"public": scores}}
        if (scores := message.get("scores", {}).get("public")) is not None:
            epochs, rows = self.digest_epochs, client.public_rows
            client.fit(
                Phase(loss=Distilling(self.temperature), epochs=epochs, rows=rows, extra=scores)
            )
        client.fit(Phase())
        client.keep(EVERYTHING)
        return {}
