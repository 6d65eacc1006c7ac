"""What the report shows of training as it goes: drift, the training loss, and features.

It is taken in a few rounds, from a few clients of a simulation, and no method or choice sees it.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from unalike.core.messages import Message
from unalike.core.method import Member
from unalike.core.vectors import flat

MOST_CLIENTS = 12
# Beyond this, squares overflow, and JSON has no word for that.
_BLOWN_UP = 1e100
_MOST_DRIFTING, _MOST_COORDINATES = 256, 16_384


def due(round: int) -> bool:
    """Rounds 1, 2, 4, 6, 8, 12, 16, 24 and so on."""
    return round != 3 and round // (round & -round) in (1, 3)


def summarise(replies: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Any]:
    """The clients' mean loss, and their mean features on the two principal axes of them all."""
    if not replies:
        return {}
    record: dict[str, Any] = {
        "loss": sum(float(g["loss"]) for g in replies.values()) / len(replies)
    }
    by_width: dict[int, list[str]] = defaultdict(list)
    for name, own in replies.items():
        if "features" in own:
            by_width[own["features"].shape[1]].append(name)
    if not (names := max(by_width.values(), key=len, default=[])):
        return record
    features = torch.cat([replies[name]["features"] for name in names]).double()
    features -= features.mean(0)
    values, axes = torch.linalg.eigh(features @ features.T)
    plane = (axes * values.clamp(min=0).sqrt()).flip(1)[:, :2]
    points = torch.nn.functional.pad(plane, (0, 2 - plane.shape[1])).split(
        [len(replies[name]["y"]) for name in names]
    )
    record["feature_means"] = {
        name: [
            [*map(_short, point), _short(y)]
            for point, y in zip(own.tolist(), replies[name]["y"].tolist())
        ]
        for name, own in zip(names, points)
    }
    return record


class Drift:
    """The length of each update, and its cosine with the weighted mean of the others."""

    def __init__(self, clients: int) -> None:
        self._every = -(-clients // _MOST_DRIFTING) or 1
        self._asked = 0
        self._seen: dict[object, dict[str, tuple[float, float, Tensor]]] = defaultdict(dict)

    def note(self, member: Member, weight: float, reply: Message) -> None:
        self._asked += 1
        update = reply.get("update")
        if update and self._asked % self._every == 0:
            whole = flat(update)
            # An odd stride, so that it does not pick the same few columns of a weight matrix.
            sample = whole[:: len(whole) // _MOST_COORDINATES | 1].to(torch.float64, copy=True)
            form = tuple((name, tensor.shape) for name, tensor in update.items())
            if (length := float(whole.double().norm())) < _BLOWN_UP:
                self._seen[form][member.name] = length, weight, sample

    def plain(self) -> dict[str, list[float | None]]:
        found: dict[str, list[float | None]] = {}
        for alike in self._seen.values():
            total = torch.stack([weight * sample for _, weight, sample in alike.values()]).sum(0)
            for name, (length, weight, sample) in alike.items():
                cosine = float(torch.cosine_similarity(sample, total - weight * sample, 0, 1e-30))
                found[name] = [_short(length), _short(cosine) if len(alike) > 1 else None]
        return found


def _short(value: float) -> float:
    return value if isinstance(value, int) else float(f"{value:.4g}")
