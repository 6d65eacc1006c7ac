"""Changes to the gradient of shared parameters, each with both of its halves."""

from dataclasses import dataclass, replace

import torch

from unalike.core.channels import Channel, Channels, Inbox
from unalike.core.client import Client
from unalike.core.federation import Federation
from unalike.core.messages import Message, Tensors
from unalike.core.phase import Phase, Steer


class Correction:
    """`shared` is always the shared parameters, without buffers, as the server last sent them."""

    def uploads(self, shared: Tensors) -> Channels:
        return {}

    def init(self, shared: Tensors) -> Message:
        """The server's state. It goes to the clients with the model."""
        return {}

    def steer(self, phase: Phase, client: Client, message: Message, shared: Tensors) -> Phase:
        return phase

    def reply(self, client: Client) -> Message:
        return {}

    def update(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        """The server's next state."""
        return {}


@dataclass(frozen=True)
class Proximal(Correction):
    """Adds (mu / 2) * |shared - received|^2 to the loss (Li et al., 2020)."""

    mu: float

    def steer(self, phase: Phase, client: Client, message: Message, shared: Tensors) -> Phase:
        return replace(phase, steers=(*phase.steers, Steer(anchor=shared, pull=self.mu)))


@dataclass(frozen=True)
class ControlVariates(Correction):
    """FedSPC, from the paper's description (Menon et al., arXiv 2606.13748).

    It is SCAFFOLD (Karimireddy et al., 2020) on the shared parameters only: they step along
    `gradient + c - c_i`.
    """

    def uploads(self, shared: Tensors) -> Channels:
        return {"variate": Channel(shared, kind="ledger")}

    def init(self, shared: Tensors) -> Message:
        return {"variate": {name: torch.zeros_like(value) for name, value in shared.items()}}

    def steer(self, phase: Phase, client: Client, message: Message, shared: Tensors) -> Phase:
        own = client.state.get("variate", {})
        shift = {
            name: c - own[name] if name in own else c for name, c in message["variate"].items()
        }
        steers = (*phase.steers, Steer(shift=shift))
        return replace(phase, steers=steers, raw=phase.raw.union(shared))

    def reply(self, client: Client) -> Message:
        # The mean raw gradient, and not the displacement, which momentum and Adam would distort.
        sums: Tensors = {}
        steps: dict[str, int] = {}
        for fit in client.fits:
            for name, total in fit.raw.items():
                sums[name] = sums[name] + total if name in sums else total
                steps[name] = steps.get(name, 0) + fit.steps
        old = client.state.get("variate", {})
        new = {name: total / steps[name] for name, total in sums.items()}
        client.state["variate"] = old | new
        return {"variate": {name: c - old[name] if name in old else c for name, c in new.items()}}

    def update(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        # c stays the mean of every client's c_i, under the weights that average the model.
        share, change = inbox.weight / federation.weight, inbox.mean("variate")
        moved = {name: state["variate"][name].add(d, alpha=share) for name, d in change.items()}
        return {"variate": state["variate"] | moved}


CORRECTIONS: dict[str, Correction] = {"spc": ControlVariates()}
