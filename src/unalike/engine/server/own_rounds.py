"""Each client's own best round, where the server can read its validation sums."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from unalike.core.best_round import Reading, departs, improves
from unalike.engine.storage.state_store import StateStore


@dataclass
class OwnRounds:
    """By client number, as text for JSON's sake. `best` is a reading and then a state's version."""

    best: dict[str, list[float]] = field(default_factory=dict)
    common: dict[str, Reading] = field(default_factory=dict)

    def note(self, readings: Mapping[int, Reading], kept: bool, store: StateStore) -> bool:
        """Take in a round, which may be the new common one. Returns whether any client improved."""
        improved = False
        for number, reading in readings.items():
            if improves(reading, self.best.get(str(number))):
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
        return {
            int(key): int(best[3])
            for key, best in self.best.items()
            if departs(best, self.common.get(key))
        }
