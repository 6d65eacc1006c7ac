"""Where clients share nothing, each may keep a round of its own.

One round for all is chosen mostly by the large clients' rows, and may leave a small one half
trained. But a small client's few rows choose badly. So a client departs from the common round only
where its own is clearly better.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from unalike.engine.store import Store

_NOTICEABLE = 0.01

Reading = tuple[float, float, float]
"""One client's validation rows, its loss on them, and its score signed so that higher is better."""


@dataclass
class OwnRounds:
    """By client number, as text for JSON's sake. `best` is a reading and then a state's version."""

    best: dict[str, list[float]] = field(default_factory=dict)
    common: dict[str, Reading] = field(default_factory=dict)

    def note(self, readings: Mapping[int, Reading], kept: bool, store: Store) -> bool:
        """Take in a round, which may be the new common one. Returns whether any client improved."""
        improved = False
        for number, reading in readings.items():
            old = self.best.get(str(number))
            if old is None or reading[1] < old[1] * (1 - _NOTICEABLE):
                self.best[str(number)], improved = [*reading, store.version(number)], True
        if kept:
            self.common = {str(number): reading for number, reading in readings.items()}
        return improved

    @property
    def versions(self) -> set[tuple[int, int]]:
        """The states that must not be deleted."""
        return {(int(key), int(best[3])) for key, best in self.best.items()}

    @property
    def departures(self) -> dict[int, int]:
        """The version to keep, for each client that does not keep the common round's."""
        found = {}
        for key, (rows, loss, score, version) in self.best.items():
            _, common_loss, common_score = self.common.get(key, (0, math.inf, -math.inf))
            # Half a rough standard error of the loss.
            if common_loss > loss * (1 + 0.5 / math.sqrt(rows)) and score >= common_score:
                found[int(key)] = int(version)
        return found
