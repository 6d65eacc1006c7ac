import torch
from torch import Tensor

from unalike.core.types import Channels, Client, Federation, Layout, Member, Message, Tensors
from unalike.core.vectors import flat, unflat
from unalike.methods.base import Channel, Count, Phase, Share, method
from unalike.methods.base.tailoring import Replies, Tailoring


@method("fedfomo")
class FedFomo(Tailoring):
    """Each client moves toward the peers' models that lower its loss (Zhang et al., 2021).

    Sends: its whole model, which the server forwards to peers; and how much each peer helped.
    Keeps: its norm statistics, as the server holds its model.

    A client judges models on a fifth of its training rows, and trains on the rest. It is sent the
    `peers` that have helped it most, each swapped for a random one with the chance `explore`.
    Peers are judged against its latest model. The paper's baseline is the one before that, and its
    chance to explore decays.
    """

    peers: Count = 5
    explore: Share = 0.3

    weighs = False
    lockstep = True

    def uploads(self, op: str, layout: Layout) -> Channels:
        helped = Channel({"gains": torch.zeros(self.peers, dtype=torch.float64)}, "each")
        return {**super().uploads(op, layout), "helped": helped}

    def init(self, federation: Federation) -> Message:
        count = len(federation.members)
        affinity = torch.zeros(count, count, dtype=torch.float64)
        chosen = torch.zeros(count, 0, dtype=torch.int64)
        return {"each": super().init(federation)["each"] | {"affinity": affinity, "peers": chosen}}

    def message(self, state: Message, member: Member) -> Message:
        models = state["each"]["models"][state["each"]["peers"][member.number]]
        return super().message(state, member) | {"peers": {"models": models}}

    def phases_for(self, client: Client, message: Message) -> list[Phase]:
        return [Phase(rows=_rows(client, judging=False))]

    def client(self, op: str, client: Client, message: Message) -> Message:
        like, peers = message["model"], message["peers"]["models"]
        own, rows = flat(like), _rows(client, judging=True)
        losses = [client.compute(weights=unflat(m, like), rows=rows).mean() for m in (own, *peers)]
        gains = torch.zeros(self.peers, dtype=torch.float64)
        for i, (peer, loss) in enumerate(zip(peers, losses[1:])):
            gains[i] = ((losses[0] - loss) / (peer - own).norm()).nan_to_num(0, 0, 0)
        shares = gains[: len(peers)].clamp(min=0)
        move = (shares / shares.sum().clamp(min=1e-300)).to(own) @ (peers - own)
        reply = super().client(op, client, message | {"model": unflat(own + move, like)})
        update = unflat(flat(reply["update"]) + move, like)
        return reply | {"update": update, "helped": {"gains": gains}}

    def tailor(self, state: Message, replies: Replies, federation: Federation) -> Tensors:
        affinity, rng = state["each"]["affinity"].clone(), federation.rng
        helped = replies.inbox.each("helped")
        for member in replies.updates:
            sent = state["each"]["peers"][member.number]
            affinity[member.number, sent] += helped[member.name]["gains"][: len(sent)]
        chosen = []
        for number, row in enumerate(affinity.tolist()):
            others = [other for other in rng.permutation(len(row)).tolist() if other != number]
            others.sort(key=row.__getitem__, reverse=True)
            swaps = rng.random(min(self.peers, len(others))) < self.explore
            chosen.append([others.pop(rng.integers(len(others)) if swap else 0) for swap in swaps])
        peers = torch.tensor(chosen, dtype=torch.int64)
        return {"models": replies.trained, "affinity": affinity, "peers": peers}


def _rows(client: Client, judging: bool) -> tuple[Tensor, Tensor]:
    """A client too small to spare a fifth uses all its rows for both."""
    picked = (torch.arange(len(client.y)) % 5 == 4) == judging
    return (client.x[picked], client.y[picked]) if len(client.y) >= 5 else (client.x, client.y)
