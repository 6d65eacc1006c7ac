"""The server's half of an inspection. It sees inboxes and nothing else."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import entr, gammaln

from unalike.core.channels import Inbox
from unalike.core.messages import Message
from unalike.data.encoding.encoding import Target
from unalike.data.table.parsing import Floats
from unalike.inspection.projection import RowProjection
from unalike.inspection.questions import GRID, to_arrays, to_tensors
from unalike.inspection.shifts import (
    Arrays,
    find_moved_columns,
    find_shifts,
    fit_reference,
    summarize_shift,
)
from unalike.inspection.suspects import find_suspects

_BINS = 10
_MOST_CLASSES = 256
"""Shifts and leaks are looked for in the rows of this many classes, the commonest."""
_MOST_PAIRED = 50


def ask_clients(
    ask: Callable[[str, Message], Inbox], view: RowProjection, clients: Sequence[str]
) -> dict[str, Any]:
    """All that three questions show. `clients` gives the order of the answer."""
    totals = to_arrays(ask("totals", {}).sum("totals"))
    question = _first_question(view, totals)
    inbox = ask("moments", {"question": to_tensors(question)})
    labels = {name: to_arrays(reply) for name, reply in inbox.each("labels").items()}
    names = [name for name in clients if name in labels]
    counts = np.stack([labels[name]["counts"] for name in names])
    shares, pooled = counts / counts.sum(1, keepdims=True), counts.sum(0) / counts.sum()

    target = view.encoding.target
    question |= fit_reference(view, to_arrays(inbox.sum("moments")))
    question["targets"] = totals["targets"] / totals["targets"].sum()
    question["shares"] = pooled[question["kept"]] if target.classes else pooled.clip(1e-12)
    last = ask("gaps", {"question": to_tensors(question)})
    gaps = [to_arrays(last.each("gaps")[name]) for name in names]
    kinds = find_shifts(view, np.stack([reply["tests"] for reply in gaps]))
    shifts = {kind: summarize_shift(*outcome, names) for kind, outcome in kinds.items()}
    moved = find_moved_columns(view, last.sum("moved")["squares"].numpy(), float(totals["rows"]))
    shifts["feature"]["columns"] = moved if shifts["feature"]["found"] else []

    figures = {
        "entropy": entropy(shares),
        "jensen_shannon": jensen_shannon(shares, pooled),
        "wasserstein": target.scale * np.array([reply["wasserstein"] for reply in gaps]),
    }
    if not target.classes:
        means, spreads = target.scale * np.stack([labels[name]["moments"] for name in names]).T
        figures |= {"mean": means + target.mean, "spread": spreads}
    records: dict[str, dict[str, Any]] = {name: {"rows": 0} for name in clients}
    for index, name in enumerate(names):
        records[name] = {
            "rows": int(counts[index].sum()),
            "shares": shares[index].tolist(),
            **{key: float(values[index]) for key, values in figures.items()},
            "shifts": {
                kind: float(measure.size[index]) if found[index] else None
                for kind, (found, measure) in kinds.items()
            },
        }
    skewed = target.classes and shifts["label"]["found"]
    return {
        "inputs": {"kind": view.kind, "shape": list(view.encoding.features.shape)},
        "target": _target(target, question, pooled),
        "rows": int(counts.sum()),
        "clients": records,
        "distances": {
            key: {"mean": float(figures[key].mean()), "max": float(figures[key].max())}
            for key in ("jensen_shannon", "wasserstein")
        },
        "pairs": _pairs(names, shares),
        "alpha": nearest_alpha(counts) if skewed else None,
        "shifts": shifts,
        "suspects": find_suspects(view.slots, to_arrays(inbox.sum("columns")))
        if view.slots
        else [],
    }


def _first_question(view: RowProjection, totals: Arrays) -> Arrays:
    centre, counts = totals["first"] / totals["rows"], totals["targets"]
    spread = np.sqrt((totals["second"] / totals["rows"] - centre**2).clip(0))
    question = {"centre": centre, "scale": np.where(spread > 1e-6 * np.abs(centre), spread, np.inf)}
    if view.encoding.classes:
        commonest = np.argsort(-counts, kind="stable")[:_MOST_CLASSES]
        return question | {"kept": commonest[counts[commonest] > 0]}
    return question | {"edges": _cuts(counts, _BINS), "knots": _cuts(counts, 4)}


def _cuts(counts: Floats, parts: int) -> Floats:
    """Between points of `GRID`, so that the parts are about equal and none is empty."""
    held, reached = np.flatnonzero(counts), counts[counts > 0].cumsum() / counts.sum()
    last = np.unique(reached.searchsorted(np.arange(1, parts) / parts).clip(max=len(held) - 2))
    last = last[last >= 0]
    return (GRID[held[last]] + GRID[held[last + 1]]) / 2


def _target(target: Target, question: Arrays, shares: Floats) -> dict[str, Any]:
    found = {
        "name": target.name,
        "classes": target.classes,
        "shares": shares.tolist(),
        "entropy": float(entropy(shares)),
    }
    if target.classes:
        return found
    edges = question["edges"] * target.scale + target.mean
    return found | {"edges": edges.tolist(), "mean": target.mean, "spread": target.scale}


def _pairs(names: list[str], shares: Floats) -> dict[str, Any] | None:
    if len(names) > _MOST_PAIRED:
        return None
    distances = [jensen_shannon(own, shares).tolist() for own in shares]
    return {"clients": names, "jensen_shannon": distances}


def entropy(shares: Floats) -> Floats:
    """In bits, along the last axis."""
    return entr(shares).sum(-1) / np.log(2)


def jensen_shannon(one: Floats, other: Floats) -> Floats:
    """The distance, from 0 for equal shares to 1 for shares of different classes."""
    divergence = entropy((one + other) / 2) - (entropy(one) + entropy(other)) / 2
    return np.sqrt(divergence.clip(0))


def nearest_alpha(counts: Floats) -> float:
    """The likeliest alpha, were clients' shares drawn from Dirichlet(alpha x classes x pooled).

    The Dirichlet-multinomial allows for sampling, so small clients do not pass for skewed ones.
    """
    counts = counts[:, counts.sum(0) > 0]
    base, sizes = counts.sum(0) / counts.sum() * counts.shape[1], counts.sum(1)
    held = np.nonzero(counts)

    def negative_log_likelihood(log_alpha: float) -> float:
        weights = np.exp(log_alpha) * base
        each, total = weights[held[1]], weights.sum()
        classes = gammaln(counts[held] + each) - gammaln(each)
        return float((gammaln(sizes + total) - gammaln(total)).sum() - classes.sum())

    return float(
        np.exp(
            minimize_scalar(negative_log_likelihood, bounds=np.log([1e-3, 1e4]), method="bounded").x
        )
    )
