"""The recipe behind most methods: train locally, and average what is shared."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from unalike.core.channels import Channel, Channels
from unalike.core.client import Client
from unalike.core.corrections import Correction
from unalike.core.errors import InputError, quoted
from unalike.core.federation import Federation, Member
from unalike.core.messages import Message, Tensors
from unalike.core.method import Method
from unalike.core.parts import BODY, BUFFERS, EVERYTHING, HEAD, NOTHING, PARAMETERS, Layout, Part
from unalike.core.phase import Phase
from unalike.core.server_step import ServerStep


@dataclass(frozen=True, kw_only=True)
class Averaging(Method):
    """Each tensor is personal, frozen or else shared.

    A round runs `phases` at each client of the cohort. `adapt` runs on a copy before it predicts.
    Clients send the shared parameters' difference, or their accumulated gradient times -lr, which
    is the same thing under plain SGD. Shared buffers are averaged as they are.
    """

    personal: Part = NOTHING
    frozen: Part = NOTHING
    phases: Sequence[Phase] = (Phase(),)
    adapt: Sequence[Phase] = ()
    corrections: tuple[Correction, ...] = ()
    server: ServerStep = field(default_factory=ServerStep)
    send: Literal["difference", "gradient"] = "difference"
    models_may_differ: bool = False
    independent: bool = False

    def phases_for(self, client: Client) -> Sequence[Phase]:
        """Override where the phases need the client's own tensors."""
        return self.phases

    @cached_property
    def shared(self) -> Part:
        return EVERYTHING - self.personal - self.frozen

    @cached_property
    def _parameters(self) -> Part:
        return self.shared & PARAMETERS

    @cached_property
    def _buffers(self) -> Part:
        return self.shared & BUFFERS

    @property
    def _solitary(self) -> bool:
        return self.personal == EVERYTHING

    def corrected(self, correction: Correction) -> Method:
        if self._solitary:
            return super().corrected(correction)
        if correction in self.corrections:
            return self
        return replace(self, corrections=(*self.corrections, correction))

    def check(self, layouts: Sequence[Layout]) -> None:
        if self._solitary:
            return
        for layout in layouts:
            self._check_split(layout)
            difference = _difference(layouts[0], layout, self.shared)
            if not self.models_may_differ and layout.outline != layouts[0].outline:
                names = f"{quoted(layouts[0].model)} and {quoted(layout.model)}"
                difference = difference or f"{names} have other layers"
            if difference:
                raise InputError(
                    "it averages what the clients' models do not have in common: "
                    f"{difference}. Give every client the same model, or use a method that allows "
                    f'unlike ones, such as method.name = "pfedes".'
                )

    def _check_split(self, layout: Layout) -> None:
        model = quoted(layout.model)
        splits = (self.personal, self.frozen) != (NOTHING, NOTHING)
        if splits and not layout.head and {HEAD, BODY} & {self.personal, self.frozen}:
            raise InputError(
                f"it splits a model into body and head, and {model} has no output layer of its "
                "own. End the model with an nn.Linear, or use a method that does not split it."
            )
        kept = layout.names(self.personal | self.frozen)
        if not layout.names(self._parameters) or (splits and not kept):
            raise InputError(
                f"it shares one part of a model and keeps another, and {model} has only one to "
                'train. Use a model with a hidden layer, such as model.name = "mlp".'
            )

    def uploads(self, op: str, layout: Layout) -> Channels:
        if self._solitary:
            return {}
        parameters = layout.take(self._parameters)
        channels = {
            "update": Channel(parameters, kind="update"),
            "buffers": Channel(layout.take(self._buffers)),
        }
        for correction in self.corrections:
            channels |= correction.uploads(parameters)
        return channels

    def init(self, federation: Federation) -> Message:
        layout = federation.layouts[0]
        state = {"model": layout.take(self.shared)}
        for correction in self.corrections:
            state |= correction.init(layout.take(self._parameters))
        return state

    def round(self, federation: Federation, state: Message) -> Message:
        message = {channel: tensors for channel, tensors in state.items() if channel != "velocity"}
        inbox = federation.ask("train", lambda member: message)
        if self._solitary or not inbox.clients:
            return state
        state = state | self.server.apply(state, inbox.mean("update"))
        state["model"] = state["model"] | inbox.mean("buffers")
        for correction in self.corrections:
            state |= correction.update(state, inbox, federation)
        return state

    def client(self, op: str, client: Client, message: Message) -> Message:
        client.load(message.get("model", {}))
        received = client.take(self._parameters)
        for phase in self.phases_for(client):
            if self.send == "gradient":
                phase = replace(phase, steered=frozenset(received))
            for correction in self.corrections:
                phase = correction.steer(phase, client, message, received)
            client.fit(phase)
        client.keep(self.personal)
        if self._solitary:
            return {}
        reply = {
            "update": self._update(client, received),
            "buffers": client.take(self._buffers),
        }
        for correction in self.corrections:
            reply |= correction.reply(client)
        return reply

    def _update(self, client: Client, received: Tensors) -> Tensors:
        if self.send == "difference":
            return {name: client.weights[name] - old for name, old in received.items()}
        update: Tensors = {}
        for fit in client.fits:
            for name, total in fit.steered.items():
                update[name] = update.get(name, 0) - fit.lr * total
        return update

    def publish(self, state: Message, member: Member) -> Message:
        return {"model": state.get("model", {})}

    def predictor(self, client: Client, message: Message) -> None:
        client.load(message.get("model", {}))
        for phase in self.adapt:
            client.fit(phase)


def _difference(one: Layout, other: Layout, part: Part) -> str | None:
    """In words, the first way in which two architectures disagree on `part`."""
    ours, theirs = one.take(part), other.take(part)
    for name in ours | theirs:
        left, right = (tuple(t[name].shape) if name in t else "absent" for t in (ours, theirs))
        if left != right:
            return (
                f"{quoted(name)} is {left} in {quoted(one.model)} "
                f"and {right} in {quoted(other.model)}"
            )
    return None
