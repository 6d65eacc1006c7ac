"""Should these clients federate? The answer in plain words, from a run's results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from unalike.core.baselines import baseline_of
from unalike.core.errors import listed
from unalike.core.metrics import Metric

GAINS, LOSES, CANNOT_TELL = "gains", "loses", "cannot tell"

# For a score that is a share, a difference; for an error, a share of its size.
_NEGLIGIBLE, _SLIGHT, _FAR = 0.005, 0.01, 0.02
_FEWEST_FOR_PRIVACY = 5


def judged(interval: Sequence[float] | None) -> str:
    low, high = interval or (0, 0)
    return GAINS if low > 0 else LOSES if high < 0 else CANNOT_TELL


def verdict(results: Mapping[str, Any], metric: Metric) -> dict[str, Any]:
    """`federate` is None where there is nothing to judge by."""
    summary, clients = results["summary"], results["clients"]
    named = {
        word: [name for name, own in clients.items() if own["verdict"] == word]
        for word in (GAINS, LOSES, CANNOT_TELL)
    }
    unit = 1.0 if metric.higher_is_better else abs(summary["alone"] or summary["weighted"] or 1.0)
    federate, headline = _headline(results, metric, unit, named)
    text = [headline]
    if federate is not None:
        text += [_sizes(summary, metric), *([] if "site" in results else _by_client(named))]
        if withheld := results.get("withheld"):
            text.append(f"This leaves out those who kept their scores: {listed(withheld)}.")
    if any(own["training"]["out_of_time"] for own in results.get("methods", {}).values()):
        text.append("The budget cut some training short, so more time could change this.")
    if (held_out := results.get("newcomers")) and held_out["summary"]["gain_interval"]:
        sizes = _sizes(held_out["summary"], metric)
        text.append(f"For held-out clients with a few rows each, t{sizes[1:]}")
    text += _asides(summary, results.get("sites", len(clients)), metric, unit)
    overall = CANNOT_TELL if federate is None else judged(summary["gain_interval"])
    counts = {word: len(names) for word, names in named.items()}
    return {"federate": federate, "overall": overall, "clients": counts, "text": text}


def _headline(
    results: Mapping[str, Any], metric: Metric, unit: float, named: Mapping[str, list[str]]
) -> tuple[bool | None, str]:
    summary, alone = results["summary"], results["baselines"].get("alone")
    tried = {name: own["training"] for name, own in results.get("methods", {}).items()}
    tried = tried or {results["method"]: results["training"]}
    federated = [course for name, course in tried.items() if not baseline_of(name)]
    if not federated:
        return None, "No verdict: no federated method was tried."
    if all(map(_blew_up, federated)) or (alone and _blew_up(alone)):
        return None, "No verdict: training blew up, so the scores cannot be compared."
    if len(results.get("withheld", ())) == len(results["clients"]):
        return None, "No verdict here: the sites kept their scores, and each has its own verdict."
    if alone is None and summary["alone"] is None:
        return None, 'No verdict: nobody trained alone. Add "alone" to baselines.'
    if summary["gain_interval"] is None:
        return None, f"No verdict: there are too few test rows to compare by {metric.title}."
    if results.get("sites", len(results["clients"])) == 1:
        return None, "No verdict: there is only one client."
    (low, high), whom = (
        summary["gain_interval"],
        "at this site" if "site" in results else "on the whole",
    )
    if low > 0 and summary["gain"] > _NEGLIGIBLE * unit:
        return True, f"Federate: {whom}, joining beats training alone."
    if high < 0:
        return False, f"Do not federate: {whom}, training alone is better."
    if named[GAINS]:
        return True, "Federate for the sake of some clients: on the whole there is no clear gain."
    if high < _SLIGHT * unit or low > 0:
        return False, "Do not federate: training alone is as good."
    return False, "Do not federate on this evidence: it cannot tell joining from training alone."


def _blew_up(course: Mapping[str, Any]) -> bool:
    return bool(course["unstable"] or course["diverged"])


def _sizes(summary: Mapping[str, Any], metric: Metric) -> str:
    low, high = summary["gain_interval"]
    return (
        f"The {metric.title} is {summary['weighted']:.4g}, against {summary['alone']:.4g} alone: a "
        f"gain of {summary['gain']:+.2g} (95% interval {low:+.2g} to {high:+.2g})."
    )


def _by_client(named: Mapping[str, list[str]]) -> Iterator[str]:
    if named[GAINS]:
        yield f"Clearly gaining: {listed(named[GAINS])}."
    if named[LOSES]:
        yield f"Clearly losing, and better off alone: {listed(named[LOSES])}."
    if unsure := len(named[CANNOT_TELL]):
        everyone = sum(map(len, named.values()))
        yield f"For {unsure:,} of {everyone:,} clients, their own test rows cannot tell."


def _asides(summary: Mapping[str, Any], clients: int, metric: Metric, unit: float) -> Iterator[str]:
    if (gap := summary["pooled_gain_interval"]) and gap[0] > 0 and sum(gap) / 2 > _FAR * unit:
        yield (
            f"Pooling the rows would be far better: its {metric.title} is {summary['pooled']:.4g}. "
            "If the rows may be shared, share them."
        )
    if 1 < clients < _FEWEST_FOR_PRIVACY:
        yield (
            f"With only {clients} parties, averaging hides little: each can subtract its own part "
            "from the shared model, and learn much about the rest."
        )
