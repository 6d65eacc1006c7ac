"""A site's half of masked sums. Unlike a plain reply, a masked one is whole in memory."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from unalike.aggregation.secure.site_key import SiteKey
from unalike.aggregation.secure.vector import announce_specs, terms_of
from unalike.core.channels import Channels
from unalike.core.errors import InputError
from unalike.core.files import writing
from unalike.core.messages import AnyMessage, Bytes, pieces
from unalike.deploy.https.payloads import Body
from unalike.deploy.protocol.tasks import Mask, SurveyTask, Work, name_reply, parse_head
from unalike.deploy.site.client import Reply, SiteTraining
from unalike.disclosure.declarations import SECURE_CHANNEL, VECTOR_OP
from unalike.engine.requests import NOT_FINITE, is_the_methods, to_summand


class SiteMasks:
    """Its key and held replies are in `folder`. A sum must be over `fewest` sites or more."""

    def __init__(self, folder: Path, fewest: int) -> None:
        self.key, self._held = SiteKey(folder / "site.key"), HeldReplies(folder / "held.replies")
        self._fewest = fewest
        self._staged: tuple[str, Callable[[str, Body], Reply]] | None = None

    def mask_sum(self, reply: AnyMessage, channels: Channels, task: SurveyTask) -> Iterable[Bytes]:
        """A reply outside a training. The gate stops one that lacks the mask it should have."""
        if task.group is None:
            return pieces(reply) if channels else ()
        try:
            return self._mask(reply, 1.0, channels, task.group)
        except OverflowError:
            raise InputError(
                "This site has numbers too large to compute with. Scale them down, or list them "
                "in data.missing."
            ) from None

    def mask_or_hold(self, task: Work, content: Bytes, training: SiteTraining) -> Reply:
        """It leaves at once if the task says with whom to mask. It is held for a later sum too."""
        reply, channels = training.decode_reply(task, content)
        summand = to_summand(reply, task.weight, 1.0, channels)
        try:
            if task.group:
                found: Reply = {}, self._mask(*summand, channels, task.group)
            elif all(term.in_range() for term in terms_of(*summand, channels)):
                found = {"entries": announce_specs(summand[0], channels).decode()}, ()
            else:
                raise OverflowError
        except OverflowError:
            return {"fault": NOT_FINITE}, ()
        self._held.hold(task.model_dump(exclude={"group"}), content)
        return found

    def mask_held(
        self, task: Mask, message: Body, training_of: Callable[[Work], SiteTraining]
    ) -> Reply:
        """A held reply's vector, or a stage of a sum that survives dropouts."""
        if task.op == VECTOR_OP or self._staged is None or self._staged[0] != task.sum:
            if (held := self._held.find(task.of)) is None:
                return {"fault": "it no longer holds its reply"}, ()
            work = parse_head(Work, held[0])
            training = training_of(work)
            reply, channels = training.decode_reply(work, held[1])
            summand = to_summand(reply, work.weight, task.discount, channels)
            if task.op == VECTOR_OP:
                return {}, self._mask(*summand, channels, task.group or {})
            # A sum that survives dropouts can be opened, so a reply goes into one only.
            self._held.drop(work.op)
            self._staged = task.sum, training.start_staged_sum(*summand, channels)
        return self._staged[1](task.op, message)

    def _mask(
        self, reply: AnyMessage, weight: float, channels: Channels, group: Mapping[str, Any]
    ) -> list[Bytes]:
        """Raises OverflowError for a number that no sum can hold."""
        vector = self.key.masked(terms_of(reply, weight, channels), weight, group, self._fewest)
        return pieces({SECURE_CHANNEL: {"vector": vector}})


class HeldReplies:
    """The latest to the method and the latest to the engine, in files, so that they outlast a kill.

    They are not flushed. One that a power cut has damaged counts as lost.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def hold(self, task: Mapping[str, Any], reply: Bytes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        head = {"task": task, "sha256": hashlib.sha256(reply).hexdigest()}
        path = self._file(task["op"])
        with writing(path), path.open("wb") as file:
            file.writelines([json.dumps(head).encode() + b"\n", reply])

    def find(self, name: str) -> tuple[dict[str, Any], bytes] | None:
        """The reply that `name_reply` calls so, after its task."""
        with suppress(FileNotFoundError, KeyError, ValueError):
            line, _, reply = self._file(name.partition(" ")[2]).read_bytes().partition(b"\n")
            head = json.loads(line)
            task, sound = head["task"], head["sha256"] == hashlib.sha256(reply).hexdigest()
            if sound and name_reply(task["training"], task["op"], task["tick"]) == name:
                return task, reply
        return None

    def drop(self, op: str) -> None:
        self._file(op).unlink(missing_ok=True)

    def _file(self, op: str) -> Path:
        return self._folder / ("method" if is_the_methods(op) else "engine")
