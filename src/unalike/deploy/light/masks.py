"""A light site's half of masked sums. Unlike a plain reply, a masked one is whole in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unalike.aggregation.secure.site_key import SiteKey
from unalike.aggregation.secure.vector import TensorSpec, Term
from unalike.core import tensor_files
from unalike.deploy.https.bodies import EMPTY, Body
from unalike.deploy.light.training import NotFinite
from unalike.deploy.site.held_replies import LOST, HeldReplies
from unalike.disclosure.declarations import CHANNEL

Head = Mapping[str, Any]

_SUMMED = ("validation", "improved")


class LightMasks:
    def __init__(self, folder: Path, spool: Path, fewest: int) -> None:
        self.key, self._held = SiteKey(folder / "site.key"), HeldReplies(folder / "held.replies")
        self._spool, self._fewest = spool, fewest

    def first(self, task: Head, reply: Body) -> Body:
        """What leaves of a reply at once, which is also held. Raises NotFinite."""
        content, weight = reply.read(), task.get("weight", 1.0)
        terms = _terms(content, weight, 1.0)
        if not all(term.in_range() for term in terms):
            raise NotFinite
        self._held.hold({key: own for key, own in task.items() if key != "group"}, content)
        return self._vector(terms, weight, task["group"]) if task.get("group") else EMPTY

    def further(self, task: Head) -> tuple[dict[str, Any], Body]:
        if (held := self._held.find(task["of"])) is None:
            return {"fault": LOST}, EMPTY
        weight = held[0].get("weight", 1.0)
        terms = _terms(held[1], weight, task.get("discount", 1.0))
        return {}, self._vector(terms, weight, task["group"])

    def _vector(self, terms: list[Term], weight: float, group: Head) -> Body:
        vector = self.key.masked(terms, weight, group, self._fewest)
        return Body.of(tensor_files.pieces({f"{CHANNEL}/vector": vector}), self._spool)


def _terms(content: bytes, weight: float, discount: float) -> list[Term]:
    terms = []
    for key, array in tensor_files.read(content):
        channel, _, name = key.partition("/")
        summed = channel in _SUMMED
        entry = TensorSpec(
            channel, name, array.dtype.name, array.shape, "sum" if summed else "mean", False
        )
        values = array * discount if channel == "update" else array
        terms.append(Term(entry, values, 1.0 if summed else weight))
    return terms
