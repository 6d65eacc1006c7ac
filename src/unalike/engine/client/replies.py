"""The engine's part of a client's half: what is done to a message before it, and a reply after."""

from dataclasses import dataclass

from unalike.aggregation.corruption import corrupted
from unalike.aggregation.pipeline import Uplink
from unalike.aggregation.secure import Masker
from unalike.aggregation.update_channels import updates_times
from unalike.config.uplink import UplinkSettings
from unalike.core.client import Client
from unalike.core.messages import Bytes, Message, decode, encode, finite
from unalike.core.parts import Layout
from unalike.core.seeds import stream
from unalike.engine.batches import NOT_FINITE, WEIGHT, ClientBatch, ClientOutcome, ClientRef
from unalike.engine.plan import Plan
from unalike.engine.storage import state_store


@dataclass
class ClientTurn:
    """One seat's turn. `books` are the part of its state that the method does not see."""

    plan: Plan
    order: ClientBatch
    seat: ClientRef
    corrupt: bool
    only_receives: bool = False

    def __post_init__(self) -> None:
        whole = state_store.read(self.order.folder, self.seat.number, self.seat.version)
        self.state = {name: own for name, own in whole.items() if not name.startswith("@")}
        self._books = {name: own for name, own in whole.items() if name.startswith("@")}
        self._read = {name: dict(own) for name, own in whole.items()}

    def received(self, message: Message, layout: Layout) -> Message:
        downlink = self.plan.downlink(layout, self.order.tick) if self.seat.number >= 0 else None
        return downlink.unpack(message, self._books) if downlink else message

    def uplink(self, layout: Layout) -> Uplink:
        """The server's own seats send nothing, so no option bears on them."""
        order = self.order
        if self.seat.number < 0:
            return Uplink(UplinkSettings(), self.plan.method.uploads(order.op, layout))
        return self.plan.uplink(order.op, layout, order.tick, order.terms.get("clip"))

    def outcome(self, client: Client, reply: Message, uplink: Uplink) -> ClientOutcome:
        state, outcome = client.state | self._books, self._work(client)
        if self.corrupt and (corruption := self.plan.experiment.faults.corrupt):
            reply = corrupted(reply, uplink.channels, corruption, stream(*client.key, "corrupt"))
        if not (finite(reply) and finite(state)):
            if uplink.clip is None or not uplink.settings.secure:
                outcome.fault = NOT_FINITE
                return outcome
            # Were it to drop out, its data could decide whether a private sum fails.
            reply = {
                c: {n: t.new_zeros(t.shape) for n, t in own.items()} for c, own in reply.items()
            }
            state = state_store.read(self.order.folder, self.seat.number, self.seat.version)
        if self.only_receives and uplink.channels:
            reply, outcome.withheld = {}, True
        else:
            reply, outcome.error = uplink.send(reply, state)
        # A mirror is kept at both ends, so both must have a version of it, even an empty one.
        mirrored = self.plan.experiment.downlink.compress is not None and self.seat.number >= 0
        outcome.wrote_state = mirrored or not _same(state, self._read)
        if outcome.wrote_state:
            state_store.write(self.order.folder, self.seat.number, self.order.tick, state)
        outcome.reply = encode(reply)
        return outcome

    def _work(self, client: Client) -> ClientOutcome:
        if not self.plan.timed:
            return ClientOutcome()
        size = sum(tensor.nbytes for tensor in client.weights.values())
        width = size / sum(tensor.nbytes for tensor in client.layout.initial.values())
        batch: float = self.plan.experiment.train.batch_size
        if self.plan.experiment.uplink.level != "record" and (rows := len(client.y)):
            batch = rows / -(-rows // batch)
        work = sum(fit.steps for fit in client.fits) * batch * width
        # Only what `adapt` varies: a width that the method dealt is part of the usual work.
        share = width if self.plan.experiment.schedule.adapt == "width" else client.effort
        return ClientOutcome(work=work, share=share, size=size)


def _same(state: Message, read: Message) -> bool:
    """Whether it holds the very tensors that were read, and none was changed in place."""
    now, before = (
        {(c, n): t for c, own in m.items() for n, t in own.items()} for m in (state, read)
    )
    return now.keys() == before.keys() and all(
        t is before[k] and not t._version for k, t in now.items()
    )


def declined(reason: object) -> str:
    return f"it declined the secure sum: {str(reason).rstrip('.')}"


def summand(
    content: Bytes, weight: float, discount: float, uplink: Uplink
) -> tuple[Message, float]:
    """What a client adds to a secure sum, and the weight, which its reply may give itself."""
    reply = decode(content)
    weight = float(reply.pop(WEIGHT)["score"]) if WEIGHT in reply else weight
    return updates_times(reply, uplink.summed, discount), weight


def masker(
    name: str, content: Bytes, weight: float, discount: float, uplink: Uplink, fewest: int
) -> Masker:
    """A client's half of the secure sum of a reply that it has held back."""
    return Masker(name, *summand(content, weight, discount, uplink), uplink.summed, fewest)
