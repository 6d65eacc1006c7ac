"""Robust aggregation of one question's replies: screen, then clip, then reduce by the rule.

The arithmetic of the robust rules. Each takes a matrix with a row for each client.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from scipy.stats import theilslopes
from torch import Tensor

from unalike.aggregation.update_channels import substance
from unalike.config.uplink import Robust
from unalike.core.channels import Channels, Inbox, leading
from unalike.core.messages import Message, Tensors

_WEISZFELD_STEPS = 100
_FEWEST_FOR_A_SLOPE, _MOST_FOR_A_SLOPE = 5, 1000


def trimmed_mean(rows: Tensor, trim: int) -> Tensor:
    """Of each column, without its `trim` highest and lowest, or else its median. NaN is absent."""
    present = (~rows.isnan()).sum(0)
    cut = ((present - 1) // 2).clamp(0, trim)
    places = torch.arange(len(rows)).unsqueeze(1)
    kept = (places >= cut) & (places < present - cut)
    # NaN sorts last.
    total = rows.sort(0).values.where(kept, 0).sum(0, dtype=torch.float64)
    return total / (present - 2 * cut).clamp(min=1)


def median(rows: Tensor) -> Tensor:
    return trimmed_mean(rows, len(rows))


def outermost(rows: Tensor, trim: int) -> Tensor:
    """For each row, the share of columns in which it lies beyond all but `trim` on one side."""
    rows = rows[:, :: rows.shape[1] // 4096 | 1]
    ordered = rows.sort(0).values
    low, high = ordered[trim], ordered[-1 - trim]
    varied = ordered[0] < ordered[-1]
    return (((rows < low) | (rows > high)) & varied).sum(1) / varied.sum().clamp(min=1)


def squared_distances(rows: Tensor) -> Tensor:
    centred = rows.double() - rows.median(0).values
    gram = centred @ centred.T
    return (gram.diagonal() + gram.diagonal().unsqueeze(1) - 2 * gram).clamp(min=0)


def krum_scores(rows: Tensor, corrupt: int) -> Tensor:
    """Each row's squared distances to its n - f - 2 nearest others (Blanchard et al., 2017)."""
    return squared_distances(rows).sort(1).values[:, : len(rows) - corrupt - 1].sum(1)


def geometric_shares(rows: Tensor, weights: Tensor) -> Tensor:
    """The shares that mix the rows into their weighted geometric median, by Weiszfeld's steps."""
    squares, shares = squared_distances(rows), weights / weights.sum()
    floor = 1e-6 * squares.median().sqrt() + 1e-150
    for _ in range(_WEISZFELD_STEPS):
        # The distances to a mean of the rows follow from the distances among them.
        reach = squares @ shares
        pulls = weights / (reach - shares @ reach / 2).clamp(min=0).sqrt().maximum(floor)
        shares = pulls / pulls.sum()
    return shares


def usual_norms(norms: Tensor, sizes: Tensor) -> Tensor:
    """The norm to expect of each client, since one with more rows takes more steps.

    It is a Theil-Sen line on logarithms, which a minority cannot move far, and never below the
    median: the few rows of a small client make for long, noisy steps.
    """
    x, y = sizes.double().clamp(min=1).log(), norms.double().clamp(min=1e-300).log()
    some, slope = slice(None, None, -(-len(x) // _MOST_FOR_A_SLOPE)), 0.0
    if len(x) >= _FEWEST_FOR_A_SLOPE and x[some].min() < x[some].max():
        slope = min(max(float(theilslopes(y[some], x[some])[0]), 0.0), 1.0)
    line = slope * x + (y - slope * x).quantile(0.5)
    return line.maximum(y.quantile(0.5)).exp()


TOO_LONG = "its update was far longer than the others', for a client of its size"
CONTRARY = "its update pointed against the others'"


class DecodedReply(NamedTuple):
    """One decoded reply. `rows` are its client's training rows."""

    name: str
    rows: int
    weight: float
    reply: Message
    channels: Channels


@dataclass
class RobustDecision:
    """A `screened` reply is rejected. One that is `outvoted` stands, and had next to no say.

    `short` says why nothing could be reduced.
    """

    inbox: Inbox = field(default_factory=Inbox)
    norms: dict[str, float] = field(default_factory=dict)
    screened: dict[str, str] = field(default_factory=dict)
    outvoted: list[str] = field(default_factory=list)
    short: str | None = None


def corrupt_in(settings: Robust, count: int) -> int:
    return math.ceil(settings.fraction * count - 1e-9)


def fewest(settings: Robust, corrupt: int) -> int:
    """The replies that the rule needs in order to outvote that many."""
    if settings.rule == "mean":
        return 1
    return 2 * corrupt + (3 if "krum" in settings.rule else 1)


def needed(settings: Robust, count: int) -> int:
    """The replies that all its parts need, when `count` are awaited. Of two, neither is odd."""
    compares = settings.screen is not None or settings.clip == "adaptive"
    return max(fewest(settings, corrupt_in(settings, count)), 3 * compares)


def judge(settings: Robust, entries: list[DecodedReply], awaited: int) -> RobustDecision:
    """Those who did not answer may all be honest, so the corrupt are a share of the `awaited`."""
    ruling = RobustDecision()
    table = _Table(entries)
    if not table.columns:
        for entry in entries:
            ruling.inbox.put(entry.name, entry.weight, entry.reply, entry.channels)
        return ruling
    norms = torch.linalg.vector_norm(table.offsets, dim=1, dtype=torch.float64)
    ruling.norms = {entry.name: norm for entry, norm in zip(entries, norms.tolist())}
    ruling.screened = _screen(settings, entries, table, norms)
    kept = [i for i, entry in enumerate(entries) if entry.name not in ruling.screened]
    corrupt = max(corrupt_in(settings, max(awaited, len(entries))) - len(ruling.screened), 0)
    if len(kept) < (least := fewest(settings, corrupt)):
        ruling.short = f"{settings.rule} needs {least} replies, and had {len(kept)}"
        return ruling
    rows, entries = table.offsets[kept], [entries[i] for i in kept]
    if settings.clip is not None:
        limit = norms[kept].quantile(0.5) if settings.clip == "adaptive" else settings.clip
        factors = (limit / norms[kept]).nan_to_num(1).clamp(max=1)
        rows = rows * factors.unsqueeze(1).to(rows)
        for i in (factors < 1).nonzero().flatten().tolist():
            entries[i] = table.moved(entries[i], rows[i])
    weights = torch.tensor([entry.weight for entry in entries], dtype=torch.float64)
    weights, outvoted = _votes(settings.rule, rows, weights, corrupt)
    ruling.outvoted = [entry.name for entry, out in zip(entries, outvoted.tolist()) if out]
    for entry, weight in zip(entries, weights.tolist()):
        if weight:
            ruling.inbox.put(entry.name, weight, entry.reply, entry.channels)
    if settings.rule in ("median", "trimmed-mean"):
        _by_coordinate(ruling.inbox, entries, len(kept) if settings.rule == "median" else corrupt)
    return ruling


def _screen(
    settings: Robust, entries: Sequence[DecodedReply], table: "_Table", norms: Tensor
) -> dict[str, str]:
    found: dict[str, str] = {}
    # Of two, neither is the odd one.
    if settings.screen is None or len(entries) < 3:
        return found
    if settings.screen.cosine is not None:
        rows = table.offsets + table.origin
        units = torch.nn.functional.normalize(rows, dim=1, eps=1e-30)
        # Each has one vote in the direction, however long its update, and none in its own.
        cosines = torch.cosine_similarity(units, units.sum(0) - units, dim=1)
        for i in cosines.argsort(stable=True)[: (len(entries) - 1) // 2].tolist():
            if cosines[i] < settings.screen.cosine:
                found[entries[i].name] = CONTRARY
    if settings.screen.norm is not None:
        usual = usual_norms(norms, torch.tensor([entry.rows for entry in entries]))
        for i in (norms > settings.screen.norm * usual).nonzero().flatten().tolist():
            found[entries[i].name] = TOO_LONG
    return found


def _votes(rule: str, rows: Tensor, weights: Tensor, corrupt: int) -> tuple[Tensor, Tensor]:
    """Each reply's weight under the rule, and whether it was outvoted."""
    count = len(rows)
    if "krum" in rule:
        places = krum_scores(rows, corrupt).argsort(stable=True).argsort()
        chosen = places < (1 if rule == "krum" else count - corrupt)
        return weights * chosen, places >= count - corrupt
    if rule == "geometric-median":
        shifted = geometric_shares(rows, weights) * weights.sum()
        return shifted, shifted / weights < (shifted / weights).median() / 4
    if rule != "mean" and corrupt:
        chance = 2 * corrupt / count
        return weights, outermost(rows, corrupt) > (1 + chance) / 2
    return weights, torch.zeros(count, dtype=torch.bool)


def _by_coordinate(inbox: Inbox, entries: Sequence[DecodedReply], trim: int) -> None:
    """Every mean, side values and buffers too. Weights play no part: they are only claims."""
    sent: dict[str, dict[str, list[Tensor]]] = {}
    for entry in entries:
        for channel, tensors in entry.reply.items():
            if entry.channels[channel].reduce == "mean":
                for name, tensor in tensors.items():
                    sent.setdefault(channel, {}).setdefault(name, []).append(tensor)
    for channel, by_name in sent.items():
        reduced: Tensors = {}
        for name, every in by_name.items():
            shape, dtype = _largest(every), every[0].dtype
            middle = trimmed_mean(_stacked(every, shape), trim).view(shape)
            reduced[name] = (middle if dtype.is_floating_point else middle.round()).to(dtype)
        inbox.settle(channel, reduced)


class _Table:
    """The replies' substance, a row for each. `offsets` are from `origin`.

    That is zero for a difference, and the median for a value. What a client left out lies there.
    """

    def __init__(self, entries: Sequence[DecodedReply]) -> None:
        self.columns: dict[tuple[str, str], tuple[list[int], slice]] = {}
        blocks, origins, start = [], [], 0
        kinds = {
            (channel, name): entry.channels[channel].kind
            for entry in entries
            for channel in substance(entry.channels)
            for name, tensor in entry.reply.get(channel, {}).items()
            if tensor.is_floating_point()
        }
        for (channel, name), kind in sorted(kinds.items()):
            tensors = [entry.reply.get(channel, {}).get(name) for entry in entries]
            shape = _largest([tensor for tensor in tensors if tensor is not None])
            block = _stacked(tensors, shape)
            origin = median(block).to(block) if kind == "value" else block.new_zeros(1)
            blocks.append((block - origin).nan_to_num(0))
            origins.append(origin.expand(block.shape[1]))
            self.columns[channel, name] = shape, slice(start, start := start + block.shape[1])
        if blocks:
            self.offsets, self.origin = torch.cat(blocks, 1), torch.cat(origins)

    def moved(self, entry: DecodedReply, offset: Tensor) -> DecodedReply:
        reply, row = (
            {channel: dict(own) for channel, own in entry.reply.items()},
            offset + self.origin,
        )
        for (channel, name), (shape, span) in self.columns.items():
            if (old := reply.get(channel, {}).get(name)) is not None:
                reply[channel][name] = leading(row[span].view(shape), old.shape).to(old.dtype)
        return entry._replace(reply=reply)


def _largest(tensors: Sequence[Tensor]) -> list[int]:
    return [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors))]


def _stacked(tensors: Sequence[Tensor | None], shape: list[int]) -> Tensor:
    """A flat row for each tensor, with NaN where it is absent or only a slice."""
    singles = all(tensor is None or tensor.dtype == torch.float32 for tensor in tensors)
    dtype = torch.float32 if singles else torch.float64
    block = torch.full((len(tensors), *shape), math.nan, dtype=dtype)
    for row, tensor in zip(block, tensors):
        if tensor is not None:
            leading(row, tensor.shape).copy_(tensor)
    return block.view(len(tensors), math.prod(shape))
