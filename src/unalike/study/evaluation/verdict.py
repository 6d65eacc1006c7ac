"""Should these clients federate? The answer in plain words, from a run's results."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from unalike.core.baselines import baseline_of
from unalike.core.errors import listed, quoted
from unalike.core.figures import as_judged
from unalike.core.metrics import Metric
from unalike.study.evaluation.claims import CANNOT_TELL, GAINS, LOSES

# For a score that is a share, a difference; for an error, a share of its size.
_NEGLIGIBLE, _SLIGHT, _FAR = 0.005, 0.01, 0.02
_FEWEST_FOR_PRIVACY = 5


def judged(interval: Sequence[float] | None) -> str:
    low, high = interval or (0, 0)
    return GAINS if low > 0 else LOSES if high < 0 else CANNOT_TELL


def verdict(results: Mapping[str, Any], metric: Metric) -> dict[str, Any]:
    """`federate` is None where there is nothing to judge by."""
    away = {*results.get("withheld", ()), *results.get("left", ())}
    summary = as_judged(results["summary"])
    clients = {name: own for name, own in results["clients"].items() if name not in away}
    named = {
        word: [name for name, own in clients.items() if own["verdict"] == word]
        for word in (GAINS, LOSES, CANNOT_TELL)
    }
    unit = 1.0 if metric.higher_is_better else abs(summary["alone"] or summary["weighted"] or 1.0)
    federate, headline = _headline(results, metric, unit, named)
    text = [headline]
    if federate is not None:
        text += [_sizes(summary, metric), *_by_client(clients, named, results)]
        if withheld := results.get("withheld"):
            text.append(f"This leaves out those who kept their scores: {listed(withheld)}.")
    text += [_departure(name, own) for name, own in results.get("left", {}).items()]
    if any(own["training"]["out_of_time"] for own in results.get("methods", {}).values()):
        text.append("The budget cut some training short, so more time could change this.")
    if (held_out := results.get("newcomers")) and held_out["summary"]["gain_interval"]:
        sizes = _sizes(held_out["summary"], metric)
        text.append(f"For held-out clients with a few rows each, t{sizes[1:]}")
    text += _asides(summary, results.get("sites", len(results["clients"])), metric, unit)
    overall = CANNOT_TELL if federate is None else judged(summary["gain_interval"])
    if federate is not None and "site" in results:
        overall = clients[results["site"]]["verdict"]
    counts = {word: len(names) for word, names in named.items()}
    return {"federate": federate, "overall": overall, "clients": counts, "text": text}


def _headline(
    results: Mapping[str, Any], metric: Metric, unit: float, named: Mapping[str, list[str]]
) -> tuple[bool | None, str]:
    summary, alone = as_judged(results["summary"]), results["baselines"].get("alone")
    tried = {name: own["training"] for name, own in results.get("methods", {}).items()}
    tried = tried or {results["method"]: results["training"]}
    federated = [course for name, course in tried.items() if not baseline_of(name)]
    if not federated:
        return None, "No verdict: no federated method was tried."
    if all(map(_blew_up, federated)) or (alone and _blew_up(alone)):
        return None, "No verdict: training blew up, so the scores cannot be compared."
    if not any(course.get("shares", True) for course in federated):
        return None, "No verdict: the method shares nothing, so any gain is not from joining."
    if results.get("withheld") and not any(named.values()):
        return None, "No verdict here: the sites kept their scores, and each has its own verdict."
    if alone is None and summary["alone"] is None:
        return None, 'No verdict: nobody trained alone. Add "alone" to baselines.'
    if summary["gain_interval"] is None:
        return None, f"No verdict: there are too few test rows to compare by {metric.title}."
    if results.get("sites", len(results["clients"])) == 1:
        return None, "No verdict: there is only one client."
    (low, high), whom = summary["gain_interval"], "on the whole"
    overall = judged([low, high])
    if "site" in results:
        overall, whom = results["clients"][results["site"]]["verdict"], "at this site"
    if overall == GAINS and summary["gain"] > _NEGLIGIBLE * unit:
        return True, f"Federate: {whom}, joining beats training alone."
    if overall == LOSES:
        return False, f"Do not federate: {whom}, training alone is better."
    clients = [as_judged(results["clients"][name]) for name in named[GAINS]]
    if any(own["gain"] > _NEGLIGIBLE * unit for own in clients):
        rest = "the gain is real, but tiny" if overall == GAINS else "it cannot tell"
        return True, f"Federate for the sake of some clients: on the whole {rest}."
    if overall == GAINS:
        return False, f"Do not federate: {whom}, the gain is real, but too small to matter."
    if high < _SLIGHT * unit:
        return False, "Do not federate: training alone is as good."
    return False, "Do not federate on this evidence: it cannot tell joining from training alone."


def _blew_up(course: Mapping[str, Any]) -> bool:
    return bool(course["unstable"] or course["diverged"])


def _sizes(summary: Mapping[str, Any], metric: Metric) -> str:
    low, high = summary["gain_interval"]
    basis = f"Over {summary['folds']} folds, the" if "folds" in summary else "The"
    stand_in = f" Where no client chose a federated model, that is by {summary.get('method')}."
    return (
        f"{basis} {metric.title} is {summary['weighted']:.4g}, against {summary['alone']:.4g} "
        f"alone: a gain of {summary['gain']:+.2g} (95% interval {low:+.2g} to {high:+.2g})."
    ) + stand_in * bool(summary.get("method"))


def _by_client(
    clients: Mapping[str, Any], named: Mapping[str, list[str]], results: Mapping[str, Any]
) -> Iterator[str]:
    unsure = named[CANNOT_TELL]
    needed = sorted(clients[name].get("rows_needed") or math.inf for name in unsure)
    typical = needed[len(needed) // 2] if needed else math.inf
    if "site" in results:
        if unsure and judged(as_judged(results["summary"])["gain_interval"]) != CANNOT_TELL:
            yield f"Among {results['sites']:,} sites, one may well be that far from 0 by chance."
        if typical < math.inf:
            yield f"About {typical:,} more test rows would settle it."
        return
    for word, title in ((GAINS, "Gaining"), (LOSES, "Losing, and better off alone")):
        for borrowed, basis in ((False, "by their own rows"), (True, "leaning on the others' too")):
            if names := [n for n in named[word] if clients[n].get("borrowed", False) == borrowed]:
                yield f"{title}, {basis}: {listed(names)}."
    if unsure:
        yield f"For {len(unsure):,} of {len(clients):,} clients it cannot tell."
    if typical < math.inf:
        yield f"About {typical:,} more test rows each would settle half of those."


def _departure(name: str, own: Mapping[str, Any]) -> str:
    last = own["last_update"]
    when = f"after round {last['round']} of {last['method']}" if last else "before any update"
    kept = "include its updates" if own["in_model"] else "have none of its updates"
    return f"{quoted(name)} left {when}, and has no score. The models {kept}."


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
