"""The admission gate: limits that a federation must meet before anyone relies on it."""

from collections.abc import Iterator, Mapping
from typing import Any

from unalike.config.experiment import GateSettings
from unalike.core.errors import listed
from unalike.core.metrics import Metric


def gate(limits: GateSettings, results: Mapping[str, Any], metric: Metric) -> dict[str, Any] | None:
    """None where no limit is set. A gate that could judge no client has not been passed."""
    if limits == GateSettings():
        return None
    scored = {name: own for name, own in results["clients"].items() if own["score"] is not None}
    failures = list(_failures(limits, scored, results["summary"], metric))
    unjudged = [name for name in results["clients"] if name not in scored]
    if not scored:
        failures = [_failure("score", unjudged, f"no client has a test {metric.title}")]
    return {"passed": not failures, "failures": failures, "unjudged": unjudged}


def _failures(
    limits: GateSettings, clients: Mapping[str, Any], summary: Mapping[str, Any], metric: Metric
) -> Iterator[dict[str, Any]]:
    worst_first = sorted(clients, key=lambda name: metric.sign * clients[name]["score"])
    if limits.worst is not None:
        side = "below" if metric.higher_is_better else "above"
        if short := [
            n for n in worst_first if metric.sign * (clients[n]["score"] - limits.worst) < 0
        ]:
            yield _failure("worst", short, f"the {metric.title} is {side} {limits.worst:g}")
    if limits.spread is not None and clients and summary["std"] > limits.spread:
        far = [n for n in worst_first if abs(clients[n]["score"] - summary["mean"]) > limits.spread]
        spread = f"the spread is {summary['std']:.3g}, and the {metric.title}"
        yield _failure("spread", far, f"{spread} is over {limits.spread:g} from the mean")
    if limits.loss is not None:
        gains = {name: own["gain"] for name, own in clients.items() if own["gain"] is not None}
        if losers := sorted((n for n in gains if -gains[n] > limits.loss), key=gains.__getitem__):
            yield _failure(
                "loss", losers, f"the loss against training alone is over {limits.loss:g}"
            )


def _failure(limit: str, clients: list[str], what: str) -> dict[str, Any]:
    return {
        "limit": limit,
        "clients": clients,
        "text": f"gate.{limit}: {what} at {listed(clients, 30)}.",
    }
