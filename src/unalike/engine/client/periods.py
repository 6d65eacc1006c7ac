"""Rows that arrive in periods: what a client does with them, and how the log follows its scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from unalike.core.client import Client
from unalike.core.messages import Message, Tensors
from unalike.core.metrics import Array, Metric
from unalike.data.config.settings import PeriodKeys
from unalike.engine.client.replay_memory import ReplayMemory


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


def score(metric: Metric, predicted: Array, y: Array, periods: Array) -> Message:
    """A client's reply: the period, rows and score of each period in which a score is defined."""
    found = [
        (period, int(own.sum()), score)
        for period in sorted(set(periods.tolist()))
        if (score := metric.score(predicted[own := periods == period], y[own])) is not None
    ]
    return {"periods": {"scores": torch.tensor(found, dtype=torch.float64).reshape(-1, 3)}}


def summarise(replies: Mapping[str, Tensors], keys: PeriodKeys, round: int) -> dict[str, Any]:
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


def _mean(lines: Sequence[Sequence[float]]) -> float | None:
    rows = sum(rows for _, rows, _ in lines)
    return sum(rows * score for _, rows, score in lines) / rows if rows else None
