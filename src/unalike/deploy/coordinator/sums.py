"""Questions outside a training, put to real sites."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from unalike.aggregation.secure import specs
from unalike.aggregation.secure.server import OneTripSum, TooFew
from unalike.core.channels import Channels, Inbox
from unalike.core.errors import InputError
from unalike.core.messages import Message, decode
from unalike.deploy.coordinator.dispatcher import TaskDispatcher, Vet
from unalike.deploy.protocol import validation


class Absent(Exception):
    """Not all answered, so begin again with those who `remain`."""

    def __init__(self, remain: Sequence[str]) -> None:
        self.remain = list(remain)


class Asked(NamedTuple):
    """One site's message, what its reply may hold, and a check of a reply that is not masked."""

    message: Message
    channels: Channels
    check: Callable[[Message], None] = lambda reply: None


class SumMasks(NamedTuple):
    """`keys` gives the public keys of the named sites."""

    keys: Callable[[Sequence[str]], Mapping[str, str]]
    fewest: int


def can_add(channels: Channels) -> bool:
    return bool(channels) and all(channel.reduce != "each" for channel in channels.values())


def ask_all(
    post: TaskDispatcher, head: dict[str, Any], asked: Mapping[str, Asked], masks: SumMasks | None
) -> tuple[Inbox, int]:
    """Every site's reply, added in the order of `asked`; and their bytes. Raises Absent."""
    channels, summing = {site: own.channels for site, own in asked.items()}, None
    if masks and all(map(can_add, channels.values())):
        if len(asked) < masks.fewest:
            raise InputError(
                f"A masked sum needs {masks.fewest} sites, and {len(asked)} are left. Bring one "
                "back and go on with `unalike resume`, or start a run with uplink.secure = false."
            )
        room = specs.gather_declared(channels.values())
        summing = OneTripSum(masks.keys(list(asked)), channels, room, masks.fewest)

    def vet(own: Asked) -> Vet:
        def vetted(_: Mapping[str, Any], reply: Message) -> None:
            validation.check_whole(reply, summing.reply if summing else own.channels)
            if reply and not summing:
                own.check(reply)

        return vetted

    tasks, messages = {}, {id(own.message): own.message for own in asked.values()}
    bodies = {key: post.body(message) for key, message in messages.items()}
    for site, own in asked.items():
        group = {"group": summing.group(site)} if summing else {}
        most = validation.most_bytes(summing.reply if summing else own.channels)
        tasks[site] = post.send(site, head | group, bodies[id(own.message)], most, vet(own))
    answers = post.wait(tasks)
    if len(answers) < len(asked):
        raise Absent([site for site in asked if site in answers])
    inbox, sent = Inbox(), sum(answer.body.size for answer in answers.values())
    replies = (decode(answers[site].body.read()) for site in asked)
    if summing is None:
        for site, reply in zip(asked, replies):
            inbox.put(site, 1.0, reply, channels[site])
        return inbox, sent
    try:
        for channel, tensors in summing.add(replies).reduced.items():
            inbox.settle(channel, tensors)
    except TooFew:
        raise InputError(
            "The sites' masks did not cancel. Check that all run the same version of unalike, and "
            "go on with `unalike resume`."
        ) from None
    return inbox, sent
