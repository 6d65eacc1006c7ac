"""The corrections that `method.correction` names, each with its client and its server half."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from unalike.core.channels import Channel
from unalike.core.method import Correction
from unalike.core.parts import layers
from unalike.core.phase import Phase, Steer
from unalike.core.types import Channels, Client, Federation, Inbox, Message, Tensors
from unalike.core.vectors import scalar, scaled, squared_norm

_PAPERS_ALPHA, _PAPERS_CLIP, _RENEWAL = 0.01, 10.0, 0.3


@dataclass(frozen=True)
class Proximal(Correction):
    """Adds (mu / 2) * |shared - received|^2 to the loss (Li et al., 2020)."""

    mu: float = 0.01

    def steer(self, phase: Phase, client: Client, message: Message, shared: Tensors) -> Phase:
        return replace(phase, steers=(*phase.steers, Steer(anchor=shared, pull=self.mu)))


@dataclass(frozen=True)
class ControlVariates(Correction):
    """FedSPC, from the paper's description (Menon et al., arXiv 2606.13748).

    It is SCAFFOLD (Karimireddy et al., 2020) on the shared parameters only: they step along
    `gradient + c - c_i`. With `last`, only that many of their last layers do.
    """

    last: int | None = None

    cancels_drift = True
    sent = ("variate",)

    def _corrected(self, shared: Tensors) -> Tensors:
        if self.last is None:
            return shared
        return {n: shared[n] for own in list(layers(shared).values())[-self.last :] for n in own}

    def uploads(self, shared: Tensors) -> Channels:
        return {"variate": Channel(self._corrected(shared), kind="ledger")}

    def init(self, shared: Tensors) -> Message:
        return {"variate": {n: torch.zeros_like(t) for n, t in self._corrected(shared).items()}}

    def steer(self, phase: Phase, client: Client, message: Message, shared: Tensors) -> Phase:
        own = client.state.get("variate", {})
        shift = {n: c - own[n] if n in own else c for n, c in message["variate"].items()}
        steers = (*phase.steers, Steer(shift=shift))
        return replace(phase, steers=steers, raw=phase.raw.union(shift))

    def reply(self, client: Client, update: Tensors) -> Message:
        # The mean raw gradient, and not the displacement, which momentum and Adam would distort.
        old, new = client.state.get("variate", {}), _mean_gradient(client)
        client.state["variate"] = old | new
        return {"variate": {name: c - old[name] if name in old else c for name, c in new.items()}}

    def update(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        return {"variate": _update_total(state["variate"], "variate", inbox, federation)}


@dataclass(frozen=True)
class Dynamic(Correction):
    """FedDyn's regulariser (Acar et al., 2021), with `mu` as its alpha.

    The paper's gradient at a client, and h at the server, are -alpha times a running total of
    updates. So the update is itself a ledger.

    A client's turn renews the share `mu * reach` of its total, where the reach is how far training
    moves for a gradient of 1: under plain SGD, the rate times the steps. Where that share is near
    0, the totals are a momentum without friction, and the weights grow until the model dies. So
    without a `mu`, the first replies measure the reach, and the server sets one for all.
    Gradients are clipped as in the authors' code, since the totals echo one wild turn for long.
    """

    mu: float | None = None

    cancels_drift = True
    moves_model = True
    sent = ("alpha",)

    def uploads(self, shared: Tensors) -> Channels:
        lengths = {"lengths": Channel({"update": scalar(0), "gradient": scalar(0)})}
        return {"update": Channel(shared, kind="ledger")} | (lengths if self.mu is None else {})

    def init(self, shared: Tensors) -> Message:
        return {"total": {name: torch.zeros_like(value) for name, value in shared.items()}}

    def steer(self, phase: Phase, client: Client, message: Message, shared: Tensors) -> Phase:
        mu = float(message["alpha"]["value"]) if "alpha" in message else self.mu
        if mu is None:
            mu, phase = _PAPERS_ALPHA, replace(phase, raw=phase.raw.union(shared))
        shift = scaled(client.state.get("update", {}), mu)
        return replace(phase, steers=(*phase.steers, Steer(shift, shared, mu)), clip=_PAPERS_CLIP)

    def reply(self, client: Client, update: Tensors) -> Message:
        old = client.state.get("update", {})
        client.state["update"] = {n: old[n] + d if n in old else d for n, d in update.items()}
        if self.mu is not None:
            return {}
        gradient = _mean_gradient(client)
        measured = {"update": {name: update[name] for name in gradient}, "gradient": gradient}
        return {"lengths": {key: scalar(squared_norm(own) ** 0.5) for key, own in measured.items()}}

    def update(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        total, model = _update_total(state["total"], "update", inbox, federation), state["model"]
        changed = {"total": total, "model": model | {n: model[n] + total[n] for n in total}}
        lengths = inbox.mean("lengths")
        if "alpha" not in state and lengths and lengths["update"] > 0:
            alpha = _RENEWAL * float(lengths["gradient"] / lengths["update"])
            changed["alpha"] = {"value": scalar(max(alpha, _PAPERS_ALPHA))}
        return changed


def _mean_gradient(client: Client) -> Tensors:
    """Of each parameter in a phase's `raw`, over the steps that trained it."""
    sums: Tensors = {}
    steps: dict[str, int] = {}
    for fit in client.fits:
        for name, total in fit.raw.items():
            sums[name] = sums[name] + total if name in sums else total
            steps[name] = steps.get(name, 0) + fit.steps
    return {name: total / steps[name] for name, total in sums.items()}


def _update_total(total: Tensors, channel: str, inbox: Inbox, federation: Federation) -> Tensors:
    """`total` stays the mean of every client's own, under the weights that average the model."""
    share = inbox.weight / federation.weight
    return total | {n: total[n].add(d, alpha=share) for n, d in inbox.mean(channel).items()}


CORRECTIONS: dict[str, Callable[..., Correction]] = {
    "spc": ControlVariates,
    "prox": Proximal,
    "dyn": Dynamic,
}
