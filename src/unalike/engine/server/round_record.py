"""What the log says of one round: who was asked, and what came of it."""

from dataclasses import dataclass, field
from typing import Any

from unalike.engine.transport import ClientResult


@dataclass
class RoundRecord:
    """`bytes` are [up, down] for each client asked, and `figures` whatever else was measured.

    `void` says why the replies that came could not be used.
    """

    bytes: dict[str, list[int]] = field(default_factory=dict)
    answered: dict[str, None] = field(default_factory=dict)
    late: dict[str, None] = field(default_factory=dict)
    lost: dict[str, str] = field(default_factory=dict)
    screened: dict[str, str] = field(default_factory=dict)
    outvoted: dict[str, None] = field(default_factory=dict)
    offline: dict[str, None] = field(default_factory=dict)
    withheld: dict[str, None] = field(default_factory=dict)
    notices: dict[str, list[str]] = field(default_factory=dict)
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    void: str | None = None
    _ended: dict[str, float] = field(default_factory=dict)

    def total(self) -> list[int]:
        return [sum(pair[way] for pair in self.bytes.values()) for way in (0, 1)]

    def count_bytes(self, name: str, up: int, down: int) -> None:
        traffic = self.bytes.setdefault(name, [0, 0])
        traffic[0] += up
        traffic[1] += down

    def note(self, result: ClientResult, effort: float | None) -> None:
        name, reply = result.member.name, result.reply
        self.count_bytes(name, result.bytes_up, result.bytes_down)
        for notice in reply.notices:
            self.notices.setdefault(notice, []).append(name)
        if result.late:
            self.late[name] = None
        elif result.lost:
            self.lost[name] = result.lost
        elif reply.fault is not None:
            self.screened[name] = reply.fault
        elif result.ended is not None:
            self._ended[name] = result.ended
        self.add(name, seconds=result.seconds, retries=result.retries or None)
        self.peak(name, staleness=result.staleness, error=reply.error, effort=effort)
        self.peak(name, epsilon=reply.spent)

    def accept(self, result: ClientResult) -> None:
        self.answered[result.member.name] = None
        if result.reply.withheld:
            self.withheld[result.member.name] = None
        if result.staleness is not None:
            self.add(result.member.name, replies=1)

    def close(self, now: float | None) -> None:
        """A question is over, and those who answered have waited until `now`."""
        for name, ended in self._ended.items() if now is not None else ():
            self.add(name, waited=max((now or 0) - ended, 0))
        self._ended = {}

    def add(self, name: str, **figures: float | None) -> None:
        for key, value in figures.items():
            if value is not None:
                own = self.figures.setdefault(name, {})
                own[key] = own.get(key, 0) + value

    def peak(self, name: str, **figures: float | None) -> None:
        for key, value in figures.items():
            if value is not None:
                own = self.figures.setdefault(name, {})
                own[key] = max(own.get(key, value), value)

    def plain(self) -> dict[str, Any]:
        up, down = self.total()
        ledger = {
            name: {
                k: v if isinstance(v, int) else float(f"{min(v, 1e300):.5g}")
                for k, v in own.items()
            }
            for name, own in self.figures.items()
        }
        seldom = {"lost": self.lost, "outvoted": list(self.outvoted), "offline": list(self.offline)}
        seldom |= {"withheld": list(self.withheld), "ledger": ledger, "notices": self.notices}
        return {
            "bytes_up": up,
            "bytes_down": down,
            "asked": list(self.bytes),
            "answered": list(self.answered),
            "late": list(self.late),
            "screened": self.screened,
            "bytes": self.bytes,
        } | {key: value for key, value in seldom.items() if value}
