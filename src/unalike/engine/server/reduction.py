"""From one question's trips to an inbox: plainly, by a robust rule, or by a secure sum.

A client's new state counts only where its reply is accepted here.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice

from unalike.aggregation.compression.bits import DecodeError
from unalike.aggregation.masking.fixed_point import NARROW
from unalike.aggregation.robust import DecodedReply, judge
from unalike.aggregation.secure import TooFew, require
from unalike.aggregation.update_channels import updates_times
from unalike.config.uplink import Robust
from unalike.core.channels import Channel, Inbox
from unalike.core.federation import Member
from unalike.core.messages import Message, decode, finite
from unalike.engine.batches import NOT_FINITE, WEIGHT
from unalike.engine.requests import ClientResult, Request, Transport
from unalike.engine.server import diagnostics
from unalike.engine.server.round_record import RoundRecord
from unalike.engine.storage.state_store import StateStore

_LEFT = "it dropped out of the secure sum"


@dataclass
class Reduction:
    """There is no `store` for a question that changes no state."""

    question: Request
    store: StateStore | None
    tally: RoundRecord
    weight_of: Callable[[Member], float]
    drift: diagnostics.Drift | None = None

    def __post_init__(self) -> None:
        self._weight = self._fresh = 0.0

    def plain(self, trips: Iterable[ClientResult]) -> Inbox:
        return self._added(self._entries(trips), Inbox())

    def as_if_secure(self, trips: Iterable[ClientResult], fewest: int) -> Inbox:
        """The sums that masked replies would give, to the bit, and none of too few clients."""
        entries = self._entries(trips)
        first = list(islice(entries, fewest))
        try:
            require(len(first), fewest)
        except TooFew as error:
            self.tally.void = str(error) if first else None
            for trip, _ in first:
                self._reject(trip)
            return Inbox()
        return self._added(chain(first, entries), Inbox(step=NARROW.step))

    def robust(self, trips: Iterable[ClientResult], settings: Robust, awaited: int) -> Inbox:
        arrived = list(self._entries(trips))
        ruling = judge(settings, [entry for _, entry in arrived], awaited)
        self.tally.screened |= ruling.screened
        self.tally.outvoted |= dict.fromkeys(ruling.outvoted)
        self.tally.void = ruling.short or self.tally.void
        for trip, entry in arrived:
            self.tally.peak(entry.name, norm=ruling.norms.get(entry.name))
            if ruling.short or entry.name in ruling.screened:
                self._reject(trip)
            else:
                self._accept(trip, ruling.inbox.weights.get(entry.name, 0.0))
        return self._dated(ruling.inbox)

    def secure(self, trips: Iterable[ClientResult], transport: Transport) -> Inbox:
        """The clients still hold their replies, and only masked ones reach the server."""
        ready, inbox = {trip.member.name: trip for trip in self._usable(trips)}, Inbox()
        uplinks = {name: self.question.uplinks[trip.member.layout] for name, trip in ready.items()}
        weights = {name: self.weight_of(trip.member) for name, trip in ready.items()}
        try:
            sums = transport.secure_sum(self.question, list(ready.values()), self.tally.carried)
        except TooFew as error:
            self.tally.void = str(error).rstrip(".")
        else:
            known = sum(weights[name] for name in sums.clients)
            inbox = Inbox({n: weights[n] * sums.weight / known for n in sums.clients}, sums.weight)
            for uplink in {id(own): own for own in uplinks.values()}.values():
                for channel, tensors in uplink.restore(_among(sums.reduced, uplink.summed)).items():
                    inbox.settle(channel, inbox.sum(channel) | tensors)
        for name, trip in ready.items():
            if name in inbox.weights:
                self._accept(trip, weights[name])
                continue
            self._reject(trip)
            if trip.lost or inbox.weights:
                self.tally.lost[name] = trip.lost or _LEFT
        return self._dated(inbox)

    def _added(self, entries: Iterable[tuple[ClientResult, DecodedReply]], inbox: Inbox) -> Inbox:
        for trip, entry in entries:
            inbox.put(entry.name, entry.weight, entry.reply, entry.channels)
            self._accept(trip, entry.weight)
        return self._dated(inbox)

    def _usable(self, trips: Iterable[ClientResult]) -> Iterator[ClientResult]:
        for trip in trips:
            self.tally.book(trip, self.question.efforts.get(trip.member.number))
            if not trip.usable:
                self._reject(trip)
            elif trip.outcome.withheld:
                self._accept(trip, 0.0)
            else:
                yield trip

    def _entries(
        self, trips: Iterable[ClientResult]
    ) -> Iterator[tuple[ClientResult, DecodedReply]]:
        for trip in self._usable(trips):
            member, uplink = trip.member, self.question.uplinks[trip.member.layout]
            reply = decode(trip.read())
            claimed = reply.pop(WEIGHT, None)
            weight = self.weight_of(member) if claimed is None else float(claimed["score"])
            try:
                reply = uplink.at(trip.tick).restore(reply)
                fault = NOT_FINITE if uplink.settings.compress and not finite(reply) else None
            except DecodeError as error:
                fault = f"its reply could not be unpacked: {error}"
            if fault:
                self.tally.screened[member.name] = fault
                self._reject(trip)
                continue
            reply = updates_times(uplink.bounded(reply), uplink.declared, trip.discount)
            if self.drift is not None:
                self.drift.note(member, weight, reply)
            yield trip, DecodedReply(member.name, member.rows, weight, reply, uplink.declared)

    def _accept(self, trip: ClientResult, weight: float) -> None:
        self.tally.accept(trip)
        self._weight, self._fresh = self._weight + weight, self._fresh + weight * trip.discount
        if self.store and trip.outcome.wrote_state:
            self.store.commit(trip.member.number)

    def _reject(self, trip: ClientResult) -> None:
        if self.store:
            self.store.discard(trip.member.number)

    def _dated(self, inbox: Inbox) -> Inbox:
        inbox.freshness = self._fresh / self._weight if self._weight else 1.0
        return inbox


def _among(reduced: Message, channels: Mapping[str, Channel]) -> Message:
    """What of a sum one architecture declares."""
    return {
        channel: {
            n: t for n, t in own.items() if (like := channels[channel].like) is None or n in like
        }
        for channel, own in reduced.items()
        if channel in channels
    }
