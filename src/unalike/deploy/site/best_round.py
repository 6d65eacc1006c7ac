"""A site's choice of its own best round, where masks hide its validation sums from the server."""

from dataclasses import dataclass
from pathlib import Path

from unalike.core.best_round import RoundScore, improves, is_clearly_better
from unalike.core.files import read_record, write_record


@dataclass
class RoundHistory:
    """One training's validated `rounds`: each one's number, figures, and version of the state."""

    path: Path
    rounds: list[tuple[int, RoundScore, int]]

    @classmethod
    def read(cls, folder: Path) -> "RoundHistory":
        path = folder / "readings.json"
        return cls(path, read_record(path, "rounds")[0] if path.exists() else [])

    def add(self, round: int, reading: RoundScore, version: int) -> bool:
        """Whether it is the best so far. A round that is done again replaces its first entry."""
        self.rounds = [*(own for own in self.rounds if own[0] < round), (round, reading, version)]
        write_record(self.path, {"rounds": self.rounds})
        return self._improvements[-1][0] == round

    @property
    def versions(self) -> list[int]:
        """The states to keep: the best, and the one before in case that round is undone."""
        return [version for _, _, version in self._improvements[-2:]]

    def choose_version(self, common_round: int, common_version: int) -> int:
        common = next((own for round, own, _ in self.rounds if round == common_round), None)
        for _, best, version in self._improvements[-1:]:
            if is_clearly_better(best, common):
                return version
        return common_version

    @property
    def _improvements(self) -> list[tuple[int, RoundScore, int]]:
        found: list[tuple[int, RoundScore, int]] = []
        for own in self.rounds:
            if improves(own[1], found[-1][1] if found else None):
                found.append(own)
        return found
