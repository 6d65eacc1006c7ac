"""A client's bounded memory of rows: new rows are tested against it, and trained on beside it.

An alarm starts a new regime. The present regime has half of the memory and the earlier ones share
the rest, so a long steady stretch does not crowd out a short one. Each regime's rows are a uniform
sample of it: every row draws a lot, and the lowest lots stay.
"""

from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from unalike.core.client import Client
from unalike.core.messages import Message, Tensors
from unalike.core.seeds import stream
from unalike.engine.client.change_test import Change, change

_ROWS, _NOTES = "remembered rows", "remembered notes"
CHANGES: tuple[Change, ...] = get_args(Change)


@dataclass(frozen=True)
class ReplayMemory:
    """At most `size` rows, in the client's state. With no `false_alarms`, nothing is tested."""

    size: int
    false_alarms: float

    def meet(self, client: Client, period: int, round: int) -> Change | None:
        """Test and take in the client's rows, those of `period`, unless it has done so."""
        notes = client.state.get(_NOTES)
        if not self.size or (notes and int(notes["period"]) >= period):
            return None
        rng, raised = stream(*client.key[:2], "memory", period), alarms(client.state)
        held, found = client.state.get(_ROWS), None
        if held and self.false_alarms:
            usual = _among(held, held["regime"] == len(raised))
            found = change((usual["x"], usual["y"]), (client.x, client.y), self.false_alarms, rng)
        if held and found:
            raised = torch.cat([raised, torch.tensor([[round, period, CHANGES.index(found)]])])
            held = _uncontradicted(held, client) if found == "labels" else held
        count = len(client.y)
        rows = {"x": client.x, "y": client.y, "lot": torch.from_numpy(rng.random(count))}
        rows |= {"period": torch.full([count], period), "regime": torch.full([count], len(raised))}
        rows = {key: torch.cat([held[key], own]) for key, own in rows.items()} if held else rows
        client.state[_ROWS] = _among(rows, self._staying(rows, len(raised)))
        client.state[_NOTES] = {"period": torch.tensor(period), "alarms": raised}
        return found

    def replay(self, client: Client, period: int) -> None:
        """Add what the client remembers from before `period` to its training rows."""
        if held := client.state.get(_ROWS):
            past = _among(held, held["period"] < period)
            client.x, client.y = torch.cat([client.x, past["x"]]), torch.cat([client.y, past["y"]])

    def _staying(self, rows: Tensors, present: int) -> Tensor:
        """Regimes take their rows in turn, so one that has few leaves its room to the others."""
        lots, regimes = rows["lot"].numpy(), rows["regime"].numpy()
        turns, every = np.empty(len(lots)), np.unique(regimes)
        for regime in every:
            pace = max(len(every) - 1, 1) if regime == present else 1
            turns[regimes == regime] = (lots[regimes == regime].argsort().argsort() + 1) / pace
        return torch.from_numpy(np.sort(np.lexsort((-regimes, turns))[: self.size]))


def alarms(state: Message) -> Tensor:
    """A line for each: its round, its period, and its change's place in `CHANGES`."""
    return state.get(_NOTES, {}).get("alarms", torch.zeros(0, 3, dtype=torch.int64))


def _uncontradicted(held: Tensors, client: Client) -> Tensors:
    """No model can give like inputs both their old and their new labels, so the old ones go.

    Classes that the new rows lack stay: they may only be out of season.
    """
    absent = ~torch.isin(held["y"], client.y)
    return _among(held, absent if client.task.classes else torch.zeros_like(absent))


def _among(rows: Tensors, chosen: Tensor) -> Tensors:
    return {key: own[chosen] for key, own in rows.items()}
