"""Rows that arrive in periods: what a client does with them, and how the log follows its scores."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from unalike.core.client import Client
from unalike.core.messages import Message, Tensors, decode
from unalike.core.metrics import Array, Metric
from unalike.data.config.periods import PeriodKeys
from unalike.engine.batches import ClientOutcome
from unalike.engine.client.replay_memory import ReplayMemory
from unalike.engine.storage.files import read_json, write_json


def arrive(
    client: Client, keys: PeriodKeys, period: int, round: int | None, stands_for: int
) -> None:
    """Give a client that has the rows of `period` its memory too, that of `stands_for` clients.

    There is no `round` where it only predicts. It then tests nothing and takes nothing in.
    """
    memory = ReplayMemory(keys.memory * stands_for, keys.false_alarms)
    if round is not None and (found := memory.meet(client, period, round)):
        client.notice(f"The {found} changed in the period that starts at {keys.starts[period]}.")
    memory.replay(client, period)


def scores(metric: Metric, predicted: Array, y: Array, periods: Array) -> Message:
    """A client's reply: the period, rows and score of each period in which a score is defined."""
    found = [
        (period, int(own.sum()), score)
        for period in sorted(set(periods.tolist()))
        if (score := metric.score(predicted[own := periods == period], y[own])) is not None
    ]
    return {"periods": {"scores": torch.tensor(found, dtype=torch.float64).reshape(-1, 3)}}


def record(replies: Mapping[str, Tensors], keys: PeriodKeys, round: int) -> dict[str, Any]:
    """Each period's score so far, by test rows. At a period's end, also each client's on it."""
    present = keys.at(round)
    lines = {name: reply["scores"].tolist() for name, reply in replies.items()}
    every = [line for own in lines.values() for line in own]
    found: dict[str, Any] = {
        "scores": [_mean([own for own in every if own[0] == p]) for p in range(present + 1)]
    }
    if round % keys.rounds == 0:
        found["clients"] = {
            name: own[-1][2] for name, own in lines.items() if own and own[-1][0] == present
        }
    return found


def keep(folder: Path, name: str, outcome: ClientOutcome, keys: PeriodKeys, round: int) -> None:
    """A real site's test scores stay with it, so it writes its own record of the round."""
    if not outcome.fault:
        found = record({name: decode(outcome.reply)["periods"]}, keys, round)
        write_json(folder / f"periods.{round}.json", found)


def with_kept(folder: Path, lines: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The lines of a site's log, with what `keep` wrote."""
    paths = [folder / f"periods.{line['round']}.json" for line in lines]
    return [
        {**line, "periods": read_json(path)} if path.exists() else {**line}
        for line, path in zip(lines, paths)
    ]


def _mean(lines: Sequence[Sequence[float]]) -> float | None:
    rows = sum(rows for _, rows, _ in lines)
    return sum(rows * score for _, rows, score in lines) / rows if rows else None
