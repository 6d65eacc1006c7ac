from unalike.core.phase import Distilling, task_scores
from unalike.core.types import Channels, Client, Federation, Layout, Message
from unalike.methods import base


@base.method("fedmd")
class FedMd(base.Method):
    """Clients learn each other's mean scores on public rows (Li and Wang, 2019).

    Sends: its scores on the public rows. Keeps: the whole model.

    The public rows need no labels, so the paper's pretraining on them is left out. The consensus
    is learned by KL divergence, where the paper's code takes the absolute error.
    """

    digest_epochs: base.Count = 1
    temperature: base.Positive = 1.0

    models_may_differ = True
    needs = (base.PUBLIC_ROWS,)
    ops = ("score", "train")
    reads_outcomes = True

    def uploads(self, op: str, layout: Layout) -> Channels:
        return {"scores": base.Channel(None)} if op == "score" else {}

    def round(self, federation: Federation, state: Message) -> Message:
        consensus = {"scores": federation.ask("score", lambda member: {}).mean("scores")}
        federation.ask("train", lambda member: consensus)
        return state

    def client(self, op: str, client: Client, message: Message) -> Message:
        if op == "score":
            if not client.state:
                return {}  # An untrained model has nothing to teach.
            return {"scores": {"public": client.compute(task_scores, rows=client.public_rows)}}
        if (scores := message.get("scores", {}).get("public")) is not None:
            loss, rows = Distilling(self.temperature), client.public_rows
            client.fit(base.Phase(loss=loss, epochs=self.digest_epochs, rows=rows, extra=scores))
        client.fit(base.Phase())
        client.keep(base.EVERYTHING)
        return {}
