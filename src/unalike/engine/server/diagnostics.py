"""What the report shows of training as it goes: drift, the training loss, and features.

It is taken in a few rounds, from a few clients of a simulation, and no method or choice sees it.
A row's features are that row in disguise, so they are taken only as means over several people.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unalike.core.client import Client
from unalike.core.errors import InputError
from unalike.core.federation import Member
from unalike.core.messages import Message
from unalike.core.method import Method
from unalike.core.vectors import flat
from unalike.data.rows import Rows

MOST_CLIENTS = 12
# Beyond this, squares overflow, and JSON has no word for that.
_BLOWN_UP = 1e100
_LOSS_ROWS, _MOST_MEANS = 48, 20
# In standard deviations. Further out, a mean target would be mostly one row's.
_FARTHEST = 2
_MOST_DRIFTING, _MOST_COORDINATES = 256, 16_384


def due(round: int) -> bool:
    """Rounds 1, 2, 4, 6, 8, 12, 16, 24 and so on."""
    return round != 3 and round // (round & -round) in (1, 3)


def glimpse(method: Method, client: Client, rows: Rows, span: slice) -> Message:
    """The client's half, on even samples of its training rows, which `span` picks from `rows`."""
    every = slice(None, None, -(-len(client.y) // _LOSS_ROWS))
    found = {"loss": client.compute(rows=(client.x[every], client.y[every])).mean().float()}
    if len(bins := _bins(rows, span)):
        x, y = rows.x[bins.flatten()], rows.y[bins.flatten()]
        # A model with no output layer has no features.
        with suppress(InputError):
            features = client.compute(lambda net, batch: method.features(net, batch.x), rows=(x, y))
            found["features"] = features.unflatten(0, bins.shape).mean(1).float()
            y = y.view(bins.shape)
            found["y"] = (
                y.mean(1).clamp(-_FARTHEST, _FARTHEST).round(decimals=1)
                if y.is_floating_point()
                else y[:, 0].clone()
            )
    return {"glimpse": found}


def _bins(rows: Rows, span: slice) -> Tensor:
    """Places, as (bins, people): one row each of people of one class, or with near targets."""
    places = span.start + np.unique(rows.people(span), return_index=True)[1]
    y, size = rows.y.numpy(), rows.min_people
    places = places[y[places].argsort(kind="stable")]
    kinds = np.zeros(len(places)) if rows.y.is_floating_point() else y[places]
    starts = np.flatnonzero(np.diff(kinds)) + 1
    whole = [own[: len(own) // size * size] for own in np.split(places, starts)]
    bins = np.concatenate(whole).reshape(-1, size)
    return torch.from_numpy(bins[:: -(-len(bins) // _MOST_MEANS) or 1].copy())


def drawn(glimpses: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Any]:
    """The clients' mean loss, and their mean features on the two principal axes of them all."""
    if not glimpses:
        return {}
    record: dict[str, Any] = {
        "loss": sum(float(g["loss"]) for g in glimpses.values()) / len(glimpses)
    }
    by_width: dict[int, list[str]] = defaultdict(list)
    for name, own in glimpses.items():
        if "features" in own:
            by_width[own["features"].shape[1]].append(name)
    if not (names := max(by_width.values(), key=len, default=[])):
        return record
    features = torch.cat([glimpses[name]["features"] for name in names]).double()
    features -= features.mean(0)
    values, axes = torch.linalg.eigh(features @ features.T)
    plane = (axes * values.clamp(min=0).sqrt()).flip(1)[:, :2]
    points = torch.nn.functional.pad(plane, (0, 2 - plane.shape[1])).split(
        [len(glimpses[name]["y"]) for name in names]
    )
    record["feature_means"] = {
        name: [
            [*map(_short, point), _short(y)]
            for point, y in zip(own.tolist(), glimpses[name]["y"].tolist())
        ]
        for name, own in zip(names, points)
    }
    return record


class Drift:
    """The length of each update, and its cosine with the weighted mean of the others."""

    def __init__(self, clients: int) -> None:
        self._every = -(-clients // _MOST_DRIFTING)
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
