"""The figures that verdicts go by. Mostly they are the delivered model's, on its test rows."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from unalike.core.figures import Figures, as_judged
from unalike.study.evaluation import paired
from unalike.study.evaluation.claims import claims
from unalike.study.evaluation.paired import Gain
from unalike.study.evaluation.summaries import weighted


def described(gain: Gain | None) -> dict[str, Any]:
    return {
        "gain": gain and gain.value,
        "gain_interval": gain and gain.interval(),
        "gain_error": gain and list(astuple(gain)[1:]),
    }


def gain_in(figures: Figures) -> Gain | None:
    return None if figures["gain"] is None else Gain(figures["gain"], *figures["gain_error"])


def judge(
    clients: Sequence[dict[str, Any]], summary: dict[str, Any], rows: Sequence[int], among: int
) -> None:
    """Give each client its verdict. Where every one has `evidence`, so has the summary."""
    every = [as_judged(own) for own in clients]
    rows = [own.get("test_rows", count) for own, count in zip(every, rows)]
    gains = list(map(gain_in, every))
    for client, claim in zip(clients, claims(gains, rows, among)):
        client |= claim
    if any(gains) and all("evidence" in own for own, gain in zip(clients, gains) if gain):
        summary["evidence"] = _overall(every, gains, rows)


def cross_fit(folds: Sequence[dict[str, Any]]) -> None:
    """Judge the first of these results by all of them, whose test rows do not overlap."""
    clients, summary = folds[0]["clients"], folds[0]["summary"]
    for name, client in clients.items():
        each = [as_judged(fold["clients"][name]) for fold in folds if name in fold["clients"]]
        rows = [own["rows"]["test"] for own in each]
        client["evidence"] = {
            key: weighted([own[key] for own in each], rows) for key in ("score", "alone", "pooled")
        }
        client["evidence"] |= described(paired.cross_fitted(list(map(gain_in, each)), rows))
        client["evidence"] |= {"test_rows": sum(rows), "method": _stand_in(each)}
    judge(list(clients.values()), summary, [0] * len(clients), len(clients))
    # One client's stand-in for its own model is no part of what the others gain.
    overall = [as_judged(fold["summary"]) for fold in folds]
    rows = [sum(own["rows"]["test"] for own in fold["clients"].values()) for fold in folds]
    summary["evidence"] = {
        key: weighted([own[key] for own in overall], rows)
        for key in ("weighted", "alone", "pooled")
    }
    summary["evidence"] |= described(paired.cross_fitted(list(map(gain_in, overall)), rows))
    summary["evidence"] |= {"folds": len(folds), "method": _stand_in(overall)}


def _overall(
    clients: Sequence[Figures], gains: Sequence[Gain | None], rows: Sequence[int]
) -> dict[str, Any]:
    found = {"weighted": weighted([own["score"] for own in clients], rows)}
    found |= described(paired.weighted(gains, rows))
    return found | {"method": _stand_in(clients)}


def _stand_in(figures: Sequence[Figures]) -> str | None:
    """The methods that stood in where no federated model was chosen."""
    return " or ".join(dict.fromkeys(own["method"] for own in figures if own.get("method"))) or None
