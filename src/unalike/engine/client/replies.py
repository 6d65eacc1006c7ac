"""The engine's part of a client's half: what is done to a message before it, and a reply after."""

from unalike.aggregation.robust import corrupted
from unalike.aggregation.uplink import Uplink
from unalike.config.experiment import UplinkSettings
from unalike.core.client import Client
from unalike.core.messages import Message, encode, finite
from unalike.core.seeds import stream
from unalike.engine.client.row_selection import RowSelector
from unalike.engine.requests import NOT_FINITE, ClientReply, ClientRequest
from unalike.engine.storage import state_store


class ReplyBuilder:
    """For one request, from the client's `stored` state.

    The method sees only `state`. Channels that start with "@" are the engine's, such as what
    compression dropped in earlier rounds. The server, where it acts as a client, sends nothing
    and keeps nothing, so no option of the uplink or downlink bears on it.
    """

    def __init__(self, selector: RowSelector, request: ClientRequest, stored: Message) -> None:
        self.selector, self.plan, self.request = selector, selector.plan, request
        self.state = {name: own for name, own in stored.items() if not name.startswith("@")}
        self._engine_state = {name: own for name, own in stored.items() if name.startswith("@")}
        self._stored = {name: dict(own) for name, own in stored.items()}
        self._layout = self.plan.functional_model(request.model).layout
        self._at_server = request.role == "server"

    def unpack(self, message: Message) -> Message:
        downlink = None if self._at_server else self.plan.downlink(self._layout, self.request.tick)
        return downlink.unpack(message, self._engine_state) if downlink else message

    def uplink(self) -> Uplink:
        request = self.request
        if self._at_server:
            return Uplink(UplinkSettings(), self.plan.method.uploads(request.op, self._layout))
        return self.plan.uplink(request.op, self._layout, request.tick, request.clip)

    def build(self, client: Client, message: Message, uplink: Uplink) -> ClientReply:
        """Clip and encode what the client half returned, and write its new state beside the old."""
        request, experiment = self.request, self.plan.experiment
        state, reply = client.state | self._engine_state, self._measure_work(client)
        if request.name in self.selector.corrupt and (corruption := experiment.faults.corrupt):
            draw = stream(*client.key, "corrupt")
            message = corrupted(message, uplink.channels, corruption, draw)
        if not (finite(message) and finite(state)):
            if uplink.clip is None or not uplink.settings.secure:
                reply.fault = NOT_FINITE
                return reply
            # Were it to drop out, its data could decide whether a private sum fails.
            message = {
                c: {n: t.new_zeros(t.shape) for n, t in own.items()} for c, own in message.items()
            }
            state = state_store.read(request.folder, request.number, request.version)
        is_client = request.role == "client"
        if (
            is_client
            and uplink.channels
            and self.selector.only_receives(request.number, request.round)
        ):
            message, reply.withheld = {}, True
        else:
            message, reply.error = uplink.send(message, state)
        # A mirror is kept at both ends, so both must have a version of it, even an empty one.
        mirrored = experiment.downlink.compress is not None
        if not self._at_server and (mirrored or not _is_unchanged(state, self._stored)):
            state_store.write(request.folder, request.number, request.tick, state)
            reply.wrote_state = True
        reply.content = encode(message)
        return reply

    def _measure_work(self, client: Client) -> ClientReply:
        if not self.plan.timed:
            return ClientReply()
        size = sum(tensor.nbytes for tensor in client.weights.values())
        width = size / sum(tensor.nbytes for tensor in client.layout.initial.values())
        batch: float = self.plan.experiment.train.batch_size
        if self.plan.experiment.uplink.level != "record" and (rows := len(client.y)):
            batch = rows / -(-rows // batch)
        work = sum(fit.steps for fit in client.fits) * batch * width
        # Only what `adapt` varies: a width that the method dealt is part of the usual work.
        share = width if self.plan.experiment.schedule.adapt == "width" else client.effort
        return ClientReply(work=work, share=share, size=size)


def _is_unchanged(state: Message, stored: Message) -> bool:
    """Whether it holds the very tensors that were read, and none was changed in place."""
    now, before = (
        {(c, n): t for c, own in m.items() for n, t in own.items()} for m in (state, stored)
    )
    return now.keys() == before.keys() and all(
        t is before[k] and not t._version for k, t in now.items()
    )
