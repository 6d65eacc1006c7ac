"""Questions outside a training, put to real sites."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from unalike.aggregation.secure.sums import OneTripSum, TooFew
from unalike.aggregation.secure.vector import gather_declared
from unalike.core.channels import Channels, Inbox
from unalike.core.errors import InputError
from unalike.core.messages import Message, decode
from unalike.data.survey import Declare, Survey
from unalike.deploy.coordinator.dispatcher import TaskDispatcher
from unalike.deploy.coordinator.replies import bound_size, check_whole
from unalike.deploy.protocol.tasks import can_add

Keys = Callable[[Sequence[str]], Mapping[str, str]]
"""Gives the public keys of the named sites."""


class SiteAbsent(Exception):
    """Not all answered, so begin again with those who `remain`."""

    def __init__(self, remain: list[str]) -> None:
        self.remain = remain


class SiteSurvey(Survey):
    """`to_task` turns a question into a task's head and body. `ask` may raise SiteAbsent.

    With `keys`, sums are masked. `check` sees a site's op, message and reply, unless that is.
    """

    def __init__(
        self,
        dispatcher: TaskDispatcher,
        sites: Iterable[str],
        declare: Declare,
        to_task: Callable[[str, Message], tuple[dict[str, Any], Message]],
        keys: Keys | None,
        check: Callable[[str, str, Message, Message], None] = lambda *_: None,
    ) -> None:
        super().__init__(sites, declare)
        self._dispatcher, self._to_task, self._keys, self._check = dispatcher, to_task, keys, check

    def _gather(
        self, op: str, messages: Mapping[str, Message], channels: Mapping[str, Channels]
    ) -> Inbox:
        dispatcher, inbox, tasks, bodies = self._dispatcher, Inbox(), {}, {}
        if not any(channels.values()):
            return inbox
        summing = self._plan_sum(channels)

        def vet(site: str, _: Mapping[str, Any], reply: Message) -> None:
            check_whole(reply, summing.reply if summing else channels[site])
            if reply and not summing:
                self._check(site, op, messages[site], reply)

        for site, message in messages.items():
            head, content = self._to_task(op, message)
            if id(message) not in bodies:
                bodies[id(message)] = dispatcher.make_body(content)
            head |= {"group": summing.group(site)} if summing else {}
            most = bound_size(summing.reply if summing else channels[site])
            tasks[site] = dispatcher.send(site, head, partial(vet, site), bodies[id(message)], most)
        answers = dispatcher.wait(tasks)
        if gone := messages.keys() - answers.keys():
            raise SiteAbsent([site for site in self.clients if site not in gone])
        self.bytes_up += sum(answer.body.size for answer in answers.values())
        replies = (decode(answers[site].body.read()) for site in messages)
        if summing is None:
            for site, reply in zip(messages, replies):
                inbox.put(site, 1.0, reply, channels[site])
            return inbox
        try:
            for channel, tensors in summing.add(replies).reduced.items():
                inbox.settle(channel, tensors)
        except TooFew:
            raise InputError(
                "The sites' masks did not cancel. Check that all run the same version of unalike, "
                "and go on with `unalike resume`."
            ) from None
        return inbox

    def _plan_sum(self, channels: Mapping[str, Channels]) -> OneTripSum | None:
        if not (self._keys and all(map(can_add, channels.values()))):
            return None
        if len(channels) < (fewest := self._dispatcher.experiment.uplink.fewest):
            raise InputError(
                f"A masked sum needs {fewest} sites, and {len(channels)} are left. Bring one back "
                "and go on with `unalike resume`, or start a run with uplink.secure = false."
            )
        room = gather_declared(channels.values())
        return OneTripSum(self._keys(list(channels)), channels, room, fewest)
