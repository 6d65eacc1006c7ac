"""A site's half of masked sums."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from unalike.aggregation.pipeline import Uplink
from unalike.aggregation.secure import specs
from unalike.aggregation.secure.masker import Declined, Masker
from unalike.aggregation.secure.site_key import SiteKey
from unalike.aggregation.secure.vector import terms_of
from unalike.core.channels import Channels
from unalike.core.messages import Bytes, Message, encode
from unalike.deploy.protocol.tasks import Mask, Work, parsed
from unalike.deploy.site.held_replies import LOST, HeldReplies
from unalike.disclosure.declarations import CHANNEL, VECTOR
from unalike.engine.client.replies import make_masker, to_summand
from unalike.engine.requests import NOT_FINITE

Reply = tuple[dict[str, Any], Bytes]


class SiteMasks:
    """Its key and held replies are in `folder`, which goes when the run is over."""

    def __init__(self, folder: Path, name: str, fewest: int) -> None:
        self.key, self._held = SiteKey(folder / "site.key"), HeldReplies(folder / "held.replies")
        self._name, self._fewest = name, fewest
        self._staged: tuple[str, Masker] | None = None

    def vector(
        self, reply: Message, weight: float, channels: Channels, group: Mapping[str, Any]
    ) -> Bytes:
        """Raises OverflowError for a number that no sum can hold."""
        vector = self.key.masked(terms_of(reply, weight, channels), weight, group, self._fewest)
        return encode({CHANNEL: {"vector": torch.from_numpy(vector)}})

    def first(self, task: Work, content: Bytes, uplink: Uplink) -> Reply:
        """What leaves of a reply at once. It is held too, for the sum that a fault calls for."""
        reply, weight = to_summand(content, task.weight, 1.0, uplink)
        try:
            if task.group:
                found: Reply = {}, self.vector(reply, weight, uplink.summed, task.group)
            elif all(term.in_range() for term in terms_of(reply, weight, uplink.summed)):
                found = {"entries": specs.announce(reply, uplink.summed).decode()}, b""
            else:
                raise OverflowError
        except OverflowError:
            return {"fault": NOT_FINITE}, b""
        self._held.hold(task.model_dump(exclude={"group"}), content)
        return found

    def further(self, task: Mask, message: Message, uplink_of: Callable[[Work], Uplink]) -> Reply:
        try:
            if task.op == VECTOR or self._staged is None or self._staged[0] != task.sum:
                if (held := self._held.find(task.of)) is None:
                    raise Declined(LOST)
                work, content = parsed(Work, held[0]), held[1]
                uplink = uplink_of(work)
                if task.op == VECTOR:
                    reply, weight = to_summand(content, work.weight, task.discount, uplink)
                    return {}, self.vector(reply, weight, uplink.summed, task.group or {})
                # A sum that survives dropouts can be opened, so a reply goes into one only.
                self._held.drop(work.op)
                own = make_masker(
                    self._name, content, work.weight, task.discount, uplink, self._fewest
                )
                self._staged = task.sum, own
            return {}, encode(self._staged[1].answer(task.op, message))
        except Declined as error:
            return {"fault": str(error)[:500]}, b""
