from dataclasses import replace

from unalike.core.forms.form import ITEM, count_embeddings
from unalike.core.types import Channels, Client, Federation, Inbox, Layout, Message
from unalike.methods.base import HEAD, Averaging, Channel, Part, Positive, method, under

_TABLE = "items.weight"


@method("fedrec")
class FedRec(Averaging):
    """For ratings: shared item embeddings, with personal user embeddings and a personal head.

    Sends: the update of the items that it rated, and how often it rated each, which both show which
    items those are. Keeps: the users' embeddings and the head.

    Only the rows that changed travel. With `by_item`, an item's update is the mean over its own
    ratings, and over `damping` more that would leave it as it is. Without, it is the mean over all
    clients, and no counts are sent. On other data than ratings it is FedPer.
    """

    by_item: bool = True
    damping: Positive = 3.0

    personal: Part = HEAD | under("users")

    @property
    def combines(self) -> str:  # type: ignore[override]
        return "reweighted" if self.by_item else "mean"

    def uploads(self, op: str, layout: Layout) -> Channels:
        """Both the update and the counts are means, so a secure sum can take them."""
        channels, sparse = dict(super().uploads(op, layout)), _has_table(layout)
        if sparse and self.by_item:
            channels["rated"] = Channel({"share": layout.initial[_TABLE][:, 0]}, sparse=True)
        return channels | {"update": replace(channels["update"], sparse=sparse)}

    def client(self, op: str, client: Client, message: Message) -> Message:
        reply = super().client(op, client, message)
        if not (self.by_item and _has_table(client.layout)):
            return reply
        update = reply["update"][_TABLE]
        counts = client.x[:, ITEM].long().bincount(minlength=len(update))
        share = counts.to(update.dtype) / max(len(client.y), 1)
        weighed = reply["update"] | {_TABLE: update * share[:, None]}
        return reply | {"update": weighed, "rated": {"share": share}}

    def apply(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        update = inbox.mean("update")
        if _TABLE in update and (rated := inbox.mean("rated")):
            rows = sum(member.rows for member in federation.members if member.name in inbox.weights)
            shares = rated["share"].clamp(min=0) + self.damping / max(rows, 1)
            update[_TABLE] = update[_TABLE] / shares[:, None]
        return self.step_along(state, update, inbox)


def _has_table(layout: Layout) -> bool:
    tables = count_embeddings(layout.task.form)
    trains = tables is not None and _TABLE in layout.parameters
    return trains and layout.initial[_TABLE].shape[:-1] == (tables and tables.items,)
