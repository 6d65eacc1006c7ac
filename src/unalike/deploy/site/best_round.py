"""A site's choice of its own best round, where masks hide its validation sums from the server."""

from pathlib import Path

from unalike.core.best_round import Reading, departs, improves
from unalike.core.files import read_record, write_record


class Readings:
    """One training's, in `folder`. Each is a round, a reading, and the version of the state."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "readings.json"
        self._rounds: list[tuple[int, Reading, int]] = (
            read_record(self._path, "rounds")[0] if self._path.exists() else []
        )

    def note(self, round: int, reading: Reading, version: int) -> bool:
        """Whether it is the best so far. A round that is done again replaces its first reading."""
        earlier = [own for own in self._rounds if own[0] < round]
        self._rounds = [*earlier, (round, reading, version)]
        write_record(self._path, {"rounds": self._rounds})
        return self._records()[-1][0] == round

    @property
    def versions(self) -> list[int]:
        """The states to keep: the best, and the one before in case that round is undone."""
        return [version for _, _, version in self._records()[-2:]]

    def version_to_keep(self, common_round: int, common_version: int) -> int:
        common = next((own for round, own, _ in self._rounds if round == common_round), None)
        for _, best, version in self._records()[-1:]:
            if departs(best, common):
                return version
        return common_version

    def _records(self) -> list[tuple[int, Reading, int]]:
        records: list[tuple[int, Reading, int]] = []
        for own in self._rounds:
            if improves(own[1], records[-1][1] if records else None):
                records.append(own)
        return records
