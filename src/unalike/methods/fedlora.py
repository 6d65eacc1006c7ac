import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from unalike.core.channels import leading
from unalike.core.types import Channels, Client, Federation, Inbox, Layout, Member, Message, Tensors
from unalike.methods.base import EVERYTHING, PARAMETERS, Averaging, Channel, method

_FIRST_FACTOR = re.compile(r"\b(lora_|lora_embedding_)A\b")


@method("fedlora")
class FedLora(Averaging):
    """LoRA adapters of any ranks, averaged as products, as in FlexLoRA (Bai et al., 2024).

    Sends: the update of its adapters' factors, and of whatever else trains. Keeps: nothing.

    Each client gets the best approximation of its own rank to the mean product. Factors are found
    by peft's names, `lora_A` and `lora_B`, and all clients must scale their product alike. On a
    model without them, this is FedAvg.
    """

    models_may_differ: bool = True
    combines = "tailored"
    lockstep = True

    def check(self, layouts: Sequence[Layout]) -> None:
        cut = [replace(own, initial=own.initial | _at_rank_one(own)) for own in layouts]
        Averaging().check(cut)

    def uploads(self, op: str, layout: Layout) -> Channels:
        rest, factors = _parted(layout.take(PARAMETERS))
        update, apart = Channel(rest, kind="update"), Channel(factors, "each", "update")
        return {**super().uploads(op, layout), "update": update, "factors": apart}

    def init(self, federation: Federation) -> Message:
        every = [layout.take(EVERYTHING) for layout in federation.layouts]
        return {"model": {n: max((own[n] for own in every), key=torch.numel) for n in every[0]}}

    def publish(self, state: Message, member: Member) -> Message:
        """Factors are in order of weight, so the best of any rank are their leading slices."""
        like = member.layout.initial
        return {"model": {n: leading(t, like[n].shape) for n, t in state["model"].items()}}

    message = publish

    def client(self, op: str, client: Client, message: Message) -> Message:
        reply = super().client(op, client, message)
        reply["update"], reply["factors"] = _parted(reply["update"])
        return reply

    def apply(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        model, updates = super().apply(state, inbox, federation)["model"], inbox.each("factors")
        for a, b in _pairs(model).items():
            sent = {client: own for client, own in updates.items() if a in own and b in own}
            if not sent:
                continue
            total = sum(inbox.weights[client] for client in sent)
            firsts = [leading(model[a], own[a].shape) + own[a] for own in sent.values()]
            seconds = [
                (leading(model[b], own[b].shape) + own[b]) * (inbox.weights[client] / total)
                for client, own in sent.items()
            ]
            # Side by side, the factors multiply to the sum of the products.
            model[b], model[a] = _refactored(torch.cat(seconds, 1), torch.cat(firsts), model[a])
        return {"model": model}


def _refactored(b: Tensor, a: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
    """U S and V^T of the product `b a`, at the rank of `old`, without forming that product."""
    # The old rows, at no weight, fill out a rank that this round's clients do not reach.
    basis, mixing = torch.linalg.qr(torch.cat([a, old]).flatten(1).double().T)
    product = b.flatten(1).double() @ mixing[:, : len(a)].T
    turn = torch.linalg.svd(product, full_matrices=len(product) < len(mixing))[2][: len(old)]
    turn = torch.cat([turn, turn.new_zeros(len(old) - len(turn), len(mixing))])
    # Signs are free. Keeping them keeps the differences small that compression works on.
    turn[(turn @ basis.T * old.flatten(1)).sum(1) < 0] *= -1
    first, second = (turn @ basis.T).to(a), (product @ turn.T).to(b)
    return second.reshape(len(b), len(old), *b.shape[2:]), first.reshape(old.shape)


def _pairs(names: Iterable[str]) -> dict[str, str]:
    """Each adapter's second factor, by its first."""
    seconds = {name: _FIRST_FACTOR.sub(r"\1B", name) for name in names}
    return {a: b for a, b in seconds.items() if a != b and b in seconds}


def _parted(tensors: Mapping[str, Tensor]) -> tuple[Tensors, Tensors]:
    factors = {name: tensors[name] for pair in _pairs(tensors).items() for name in pair}
    return {name: own for name, own in tensors.items() if name not in factors}, factors


def _at_rank_one(layout: Layout) -> Tensors:
    own, pairs = layout.initial, _pairs(layout.parameters)
    return {a: own[a][:1] for a in pairs} | {b: own[b][:, :1] for b in pairs.values()}
