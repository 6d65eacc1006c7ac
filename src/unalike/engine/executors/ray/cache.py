"""Which node has a copy of which client's state. The run directory has the originals."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from unalike.engine.requests import Batch
from unalike.engine.storage.files import damaged
from unalike.engine.storage.state_store import state_file


@dataclass
class StateTransfer:
    """What goes with a batch. A copy is named once and never rewritten, so workers cannot clash.

    `reads` and `writes` name, for each client, the copy to read and the copy to make. `files` are
    the copies that the node lacks, and `outdated` those that it should delete.
    """

    reads: dict[int, str] = field(default_factory=dict)
    writes: dict[int, str] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    outdated: list[str] = field(default_factory=list)


class StateCache:
    """A node keeps one version of a client at most, and only for the training that is under way."""

    def __init__(self) -> None:
        self._folder = ""
        self._copies: dict[int, tuple[int, dict[str, str]]] = {}
        self._outdated: dict[str, list[str]] = defaultdict(list)
        self._names = map(str, count())

    def homes(self, batch: Batch) -> Counter[str]:
        """For how many of the batch's clients each node has the state."""
        self._turn_to(batch[0].folder)
        return Counter(n for own in batch for n in self._nodes(own.number, own.version))

    def parcel(self, batch: Batch, node: str) -> StateTransfer:
        self._turn_to(batch[0].folder)
        parcel = StateTransfer()
        for number, version in ((own.number, own.version) for own in batch):
            parcel.writes[number] = next(self._names)
            if version:
                nodes = self._nodes(number, version)
                if node not in nodes:
                    nodes[node] = next(self._names)
                    parcel.files[nodes[node]] = _read(Path(batch[0].folder), number, version)
                parcel.reads[number] = nodes[node]
        parcel.outdated = self._outdated.pop(node, [])
        return parcel

    def keep(
        self, batch: Batch, node: str, parcel: StateTransfer, states: dict[int, bytes]
    ) -> None:
        """Put new states in the run directory, and note that `node` has them too."""
        self._turn_to(batch[0].folder)
        for number, content in states.items():
            Path(batch[0].folder, state_file(number, batch[0].tick)).write_bytes(content)
            self._drop(number)
            self._copies[number] = batch[0].tick, {node: parcel.writes[number]}

    def doubt(self, node: str, parcel: StateTransfer) -> None:
        """The parcel's batch failed, so nothing that it touched can be counted on."""
        for number in parcel.reads.keys() & self._copies.keys():
            self._copies[number][1].pop(node, None)
        self._outdated[node] += [*parcel.reads.values(), *parcel.writes.values(), *parcel.outdated]

    def _nodes(self, number: int, version: int) -> dict[str, str]:
        if number not in self._copies or self._copies[number][0] != version:
            self._drop(number)
            self._copies[number] = version, {}
        return self._copies[number][1]

    def _turn_to(self, folder: str) -> None:
        if folder != self._folder:
            self._folder = folder
            for number in list(self._copies):
                self._drop(number)

    def _drop(self, number: int) -> None:
        for node, name in self._copies.pop(number, (0, {}))[1].items():
            self._outdated[node].append(name)


def _read(folder: Path, number: int, version: int) -> bytes:
    path = folder / state_file(number, version)
    try:
        return path.read_bytes()
    except FileNotFoundError as error:
        raise damaged(path) from error
