"""From one question's results to an inbox: plainly, by a robust rule, or by a secure sum.

A client's new state counts only where its reply is accepted here.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice

from unalike.aggregation.compression import DecodeError
from unalike.aggregation.robust import DecodedReply, aggregate
from unalike.aggregation.secure.sums import TooFew, require_clients
from unalike.aggregation.secure.vector import NARROW
from unalike.config.experiment import Robust
from unalike.core.channels import Channel, Inbox, scale_updates
from unalike.core.messages import Message, decode, finite
from unalike.core.method import Member
from unalike.engine.requests import NOT_FINITE, WEIGHT
from unalike.engine.server import diagnostics
from unalike.engine.server.round_record import RoundRecord
from unalike.engine.storage.state_store import StateStore
from unalike.engine.transport import ClientResult, Question, Transport

_LEFT = "it dropped out of the secure sum"


@dataclass
class Reduction:
    """There is no `store` for a question that changes no state."""

    question: Question
    store: StateStore | None
    record: RoundRecord
    weight_of: Callable[[Member], float]
    drift: diagnostics.Drift | None = None

    def __post_init__(self) -> None:
        self._weight = self._fresh = 0.0

    def add(self, results: Iterable[ClientResult]) -> Inbox:
        return self._add(self._decode(results), Inbox())

    def add_as_if_masked(self, results: Iterable[ClientResult], fewest: int) -> Inbox:
        """The sums that masked replies would give, to the bit, and none of too few clients."""
        entries = self._decode(results)
        first = list(islice(entries, fewest))
        try:
            require_clients(len(first), fewest)
        except TooFew as error:
            self.record.void = str(error) if first else None
            for result, _ in first:
                self._reject(result)
            return Inbox()
        return self._add(chain(first, entries), Inbox(step=NARROW.step))

    def add_robustly(
        self, results: Iterable[ClientResult], settings: Robust, awaited: int
    ) -> Inbox:
        arrived = list(self._decode(results))
        ruling = aggregate(settings, [entry for _, entry in arrived], awaited)
        self.record.screened |= ruling.screened
        self.record.outvoted |= dict.fromkeys(ruling.outvoted)
        self.record.void = ruling.shortfall or self.record.void
        for result, entry in arrived:
            self.record.peak(entry.name, norm=ruling.norms.get(entry.name))
            if ruling.shortfall or entry.name in ruling.screened:
                self._reject(result)
            else:
                self._accept(result, ruling.inbox.weights.get(entry.name, 0.0))
        return self._with_freshness(ruling.inbox)

    def add_masked(self, results: Iterable[ClientResult], transport: Transport) -> Inbox:
        """The clients still hold their replies, and only masked ones reach the server."""
        ready, inbox = {result.member.name: result for result in self._usable(results)}, Inbox()
        uplinks = {
            name: self.question.uplinks[result.member.layout] for name, result in ready.items()
        }
        weights = {name: self.weight_of(result.member) for name, result in ready.items()}
        try:
            sums = transport.secure_sum(
                self.question, list(ready.values()), self.record.count_bytes
            )
        except TooFew as error:
            self.record.void = str(error).rstrip(".")
        else:
            known = sum(weights[name] for name in sums.clients)
            inbox = Inbox({n: weights[n] * sums.weight / known for n in sums.clients}, sums.weight)
            for uplink in {id(own): own for own in uplinks.values()}.values():
                for channel, tensors in uplink.restore(
                    _declared_part(sums.reduced, uplink.summed)
                ).items():
                    inbox.settle(channel, inbox.sum(channel) | tensors)
        for name, result in ready.items():
            if name in inbox.weights:
                self._accept(result, weights[name])
                continue
            self._reject(result)
            if result.lost or inbox.weights:
                self.record.lost[name] = result.lost or _LEFT
        return self._with_freshness(inbox)

    def _add(self, entries: Iterable[tuple[ClientResult, DecodedReply]], inbox: Inbox) -> Inbox:
        for result, entry in entries:
            inbox.put(entry.name, entry.weight, entry.reply, entry.channels)
            self._accept(result, entry.weight)
        return self._with_freshness(inbox)

    def _usable(self, results: Iterable[ClientResult]) -> Iterator[ClientResult]:
        for result in results:
            self.record.note(result, self.question.efforts.get(result.member.number))
            if not result.usable:
                self._reject(result)
            elif result.reply.withheld:
                self._accept(result, 0.0)
            else:
                yield result

    def _decode(
        self, results: Iterable[ClientResult]
    ) -> Iterator[tuple[ClientResult, DecodedReply]]:
        for result in self._usable(results):
            member, uplink = result.member, self.question.uplinks[result.member.layout]
            reply = decode(result.read())
            claimed = reply.pop(WEIGHT, None)
            weight = self.weight_of(member) if claimed is None else float(claimed["score"])
            try:
                reply = uplink.at(result.tick).restore(reply)
                fault = NOT_FINITE if uplink.settings.compress and not finite(reply) else None
            except DecodeError as error:
                fault = f"its reply could not be unpacked: {error}"
            if fault:
                self.record.screened[member.name] = fault
                self._reject(result)
                continue
            reply = scale_updates(uplink.bounded(reply), uplink.declared, result.discount)
            if self.drift is not None:
                self.drift.note(member, weight, reply)
            yield result, DecodedReply(member.name, member.rows, weight, reply, uplink.declared)

    def _accept(self, result: ClientResult, weight: float) -> None:
        self.record.accept(result)
        self._weight, self._fresh = self._weight + weight, self._fresh + weight * result.discount
        if self.store and result.reply.wrote_state:
            self.store.commit(result.member.number)

    def _reject(self, result: ClientResult) -> None:
        if self.store:
            self.store.discard(result.member.number)

    def _with_freshness(self, inbox: Inbox) -> Inbox:
        inbox.freshness = self._fresh / self._weight if self._weight else 1.0
        return inbox


def _declared_part(reduced: Message, channels: Mapping[str, Channel]) -> Message:
    """What of a sum one architecture declares."""
    return {
        channel: {
            n: t for n, t in own.items() if (like := channels[channel].like) is None or n in like
        }
        for channel, own in reduced.items()
        if channel in channels
    }
