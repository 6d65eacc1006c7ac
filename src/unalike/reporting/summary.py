"""The top of the page: the verdict, its figures, what to beware of, and what the scores are."""

from collections.abc import Iterator
from typing import Any

from unalike.core.errors import listed, quoted, without_cells
from unalike.reporting.alarms import alarms
from unalike.reporting.run import FinishedRun
from unalike.reporting.table import rounding, size

_TONES = {True: "yes", False: "no", None: "none"}
_MOST_NOTICES = 30


def opening(run: FinishedRun) -> dict[str, Any]:
    unjudged = ["No verdict: the release that stored this run gave none.", "Run again to have one."]
    verdict = run.results.get("verdict") or {"federate": None, "text": unjudged}
    notices = list(map(without_cells, run.results["notices"]))
    if len(notices) > _MOST_NOTICES:
        notices[_MOST_NOTICES:] = [f"{len(notices) - _MOST_NOTICES:,} more are in results.json."]
    return {
        "headline": verdict["text"][0],
        "reasons": verdict["text"][1:],
        "tone": _TONES[verdict["federate"]],
        "figures": list(_figures(run)),
        "gate": _gate(run),
        "notices": notices,
        "alarms": [alarm for log in run.logs for alarm in alarms(log, run.metric)],
        "basis": list(_basis(run)),
    }


def _figures(run: FinishedRun) -> Iterator[tuple[str, str, str]]:
    """Each has a title, a value and a remark."""
    summary, way = run.summary, "higher" if run.metric.higher_is_better else "lower"
    score = rounding([summary["weighted"] or 0], 4)
    if summary["weighted"] is not None:
        yield f"Test {run.score}", score(summary["weighted"]), f"{way} is better"
    if summary["alone"] is not None:
        pooled = "" if summary["pooled"] is None else f"pooled: {score(summary['pooled'])}"
        yield "Training alone", score(summary["alone"]), pooled
    if summary["gain"] is not None:
        span = summary["gain_interval"] or []
        gain = rounding([summary["gain"], *span], 2, "+")
        yield "Gain by joining", gain(summary["gain"]), " to ".join(map(gain, span))
        if not run.early:
            counts = run.results["verdict"]["clients"]
            rest = f"{counts['loses']:,} lose, {counts['cannot tell']:,} cannot tell"
            yield "Gaining", f"{counts['gains']:,} of {sum(counts.values()):,}", rest
    yield "Sent by clients", size(summary["bytes_up"]), f"{size(summary['bytes_down'])} received"


def _gate(run: FinishedRun) -> dict[str, Any] | None:
    if not (gate := run.results.get("gate")):
        return None
    text = [failure["text"] for failure in gate["failures"]]
    if gate["unjudged"]:
        text.append(f"Not judged, for lack of a score: {listed(gate['unjudged'])}.")
    return {"passed": gate["passed"], "text": text}


def _basis(run: FinishedRun) -> Iterator[tuple[str, str]]:
    owns, course = run.clients.values(), run.results["training"]
    models = listed(sorted({own["model"] for own in owns}))
    blended = any("choice" in own for own in owns)
    how = "its own choice of methods" if blended else quoted(run.results["method"])
    yield "Model", f"The one that each client predicts with: {models}, trained by {how}."
    rows = {
        split: sum(own["rows"][split] for own in owns) for split in ("train", "validation", "test")
    }
    yield (
        "Rows",
        (
            f"Each client's own test rows, {rows['test']:,} in all, which chose nothing. There are "
            f"{rows['train']:,} training and {rows['validation']:,} validation rows."
        ),
    )
    if run.labels and len(run.labels.classes) == 2 and not run.numeric:
        yield "Positive class", f"{quoted(run.labels.classes[1])}, for AUC, F1 and rates."
    yield (
        "Weighting",
        "Overall figures weight the clients by their test rows, unless called a mean.",
    )
    if not any(log.having("validation_loss") or log.having("score") for log in run.logs):
        kept = "No validation rows were scored, so the last round was kept."
    elif run.methods:
        kept = "Each method's round and settings were chosen on validation rows."
    else:
        kept = f"Round {course['kept_round']} of {course['rounds']} was chosen on validation rows."
        if course["own_rounds"]:
            kept += f" Clients that kept a round of their own: {course['own_rounds']:,}."
    yield "Rounds", kept
    yield (
        "Intervals",
        "95%, and paired. They allow for the draw of test people, and not for the seed.",
    )
    if folds := run.summary.get("folds"):
        yield (
            "Folds",
            (
                f"Clients' scores and verdicts are over {folds} comparisons, so that each row is "
                "a test row once. The models and the methods' figures are the first one's."
            ),
        )
    privacy = run.results["privacy"]
    spent = privacy and f"Spent: epsilon {privacy['epsilon']:.3g}, delta {privacy['delta']:.3g}."
    yield "Privacy", spent or "No formal guarantee is given."
