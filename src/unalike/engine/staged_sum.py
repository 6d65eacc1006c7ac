"""The secure sum that recovers from dropouts, for one question, with its bytes counted."""

from collections.abc import Iterator, Mapping, Sequence

from unalike.core.messages import Message, pieces
from unalike.engine.trips import Count, Question, Trip
from unalike.uplink.secure import Converse, Sums, secure_sum


def staged_sum(
    converse: Converse, question: Question, trips: Sequence[Trip], fewest: int, count: Count
) -> Sums:
    """Raises TooFew."""

    def counted(stage: str, messages: Mapping[str, Message]) -> Iterator[tuple[str, Message]]:
        for name, message in messages.items():
            count(name, 0, _size(message))
        for name, reply in converse(stage, messages):
            count(name, _size(reply), 0)
            yield name, reply

    declared = {own.member.name: question.uplinks[own.member.layout].summed for own in trips}
    return secure_sum(counted, declared, fewest)


def _size(message: Message) -> int:
    return sum(memoryview(piece).nbytes for piece in pieces(message))
