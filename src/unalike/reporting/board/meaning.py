"""What joining means in practice: cases for each 1,000 records, or the size of an error."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from unalike.core.errors import quoted
from unalike.reporting.run import FinishedRun

Figures = Mapping[str, Any]

# By key of `cases`: its title, and 1 if more of it is better.
_FIGURES = {
    "caught": ("Cases caught", 1),
    "missed": ("Cases missed", -1),
    "false_alarms": ("False alarms", -1),
    "accuracy": ("Put in the right category", 1),
    "concordance": ("Pairs put in the right order", 1),
    "mae": ("Average error", -1),
}
# Cases that are a smaller share of the rows than this get a decimal.
_RARE = 0.03
_FEW_ROWS = 300
_GOES_BY = {
    "auc": "how well cases are ranked above the rest",
    "pr-auc": "how well cases are ranked above the rest",
    "log-loss": "how close the predicted chances come",
    "accuracy": "the share of right answers",
    "balanced-accuracy": "the share of right answers, with each category counting the same",
    "f1": "a balance of misses and false alarms",
    "rmse": "a measure in which large errors count for more",
    "deviance": "a measure that sets each error against the size of the count",
    "concordance": "how often two records are put in the right order",
}


class Scale(NamedTuple):
    """How figures are shown: times a `factor`, to so many `decimals`, with a word for less."""

    factor: int
    decimals: int
    less: str

    def round(self, figure: float) -> float:
        return round(self.factor * figure, self.decimals)

    def show(self, rounded: float) -> str:
        return f"{rounded:,.{max(self.decimals, 0)}f}"

    def say(self, change: float) -> str:
        word = "more" if change > 0 else self.less
        return f"{self.show(abs(change))} {word}" if change else "no change"


class Line(NamedTuple):
    """`change` is joining's, `span` its likely range, and `tone` says whether it is clear."""

    title: str
    joined: str
    alone: str = ""
    change: str = ""
    span: str = ""
    tone: str = ""


class Meaning(NamedTuple):
    title: str
    lead: str
    lines: list[Line]
    notes: list[str]


def explain_meaning(run: FinishedRun) -> Meaning | None:
    """None where there are no scores. Without a verdict, nothing is set against training alone."""
    results, summary = run.results, run.results.summary.judged
    cases = dict(summary.cases or {})
    if not cases and run.metric.name == "concordance" and summary.weighted is not None:
        cases["concordance"] = summary.plain() | {"score": summary.weighted}
    judged = run.judged
    if not cases or results.training.blew_up:
        return None
    target = quoted(run.target) if run.target else "the outcome"
    if "mae" in cases:
        size = cases["mae"]["score"]
        scale = Scale(1, 2 - math.floor(math.log10(size)) if size > 0 else 0, "less")
        title, lead = "What it means", f"How far off a prediction of {target} is, in its own units."
    else:
        rare = "caught" in cases and cases["caught"]["score"] + cases["missed"]["score"] < _RARE
        scale = Scale(1000, int(rare), "fewer")
        title = "What it means for each 1,000 records"
        lead = f"The model says which category of {target} each record is in."
    lines = [_compare(own, *_FIGURES[key], scale, judged) for key, own in cases.items()]
    if "concordance" in cases:
        title, ranked = "What it means for each 1,000 pairs of records", "is rated higher"
        ranked = "has the event sooner" if run.survival else ranked
        lead = f"The model says which of two {ranked}. Guessing gets 500 right."
    if "caught" in cases:
        count = scale.show(sum(scale.round(cases[key]["score"]) for key in ("caught", "missed")))
        kind = (
            f"where {target} is {quoted(run.labels.classes[1])}" if run.labels else f"of {target}"
        )
        lead = (
            f"About {count} are cases {kind}. The model flags those that it suspects, and a "
            "wrong flag is a false alarm."
        )
    return Meaning(title, lead, lines, _qualify(run, cases, judged))


def _qualify(run: FinishedRun, cases: Mapping[str, Figures], judged: bool) -> list[str]:
    summary, rows = run.results.summary, next(iter(cases.values())).get("rows")
    few = bool(rows and rows < _FEW_ROWS)
    tested = "only " * few + (f"{rows:,} records" if rows else "records")
    rough = ", so the figures are rough" * few
    notes = [f"Measured on {tested} that the models had not learnt from (test rows){rough}."]
    if (
        run.offer
        and not run.results.site
        and rows
        and rows < sum(o.rows["test"] for o in run.results.clients.values())
    ):
        notes.append("Sites that kept their counts, or have too few cases to share, are left out.")
    if judged:
        notes.append("A likely range, in brackets, holds the true difference 19 times in 20.")
        if run.metric.name not in cases and (words := _GOES_BY.get(run.metric.name)):
            notes.append(f"The decision goes by {words}, so it can differ from these figures.")
        if summary.stand_in:
            notes.append('Where own models were preferred, "joined" is the best shared one.')
    return notes


def _compare(figures: Figures, title: str, sign: int, scale: Scale, judged: bool) -> Line:
    """`sign` is 1 if more of it is better."""
    joined = scale.round(figures["score"])
    if not judged or figures["gain"] is None:
        return Line(title, scale.show(joined))
    # The change is that of the figures as shown, so that a reader's subtraction comes out right.
    alone = scale.round(figures["alone"])
    line = Line(title, scale.show(joined), scale.show(alone), scale.say(joined - alone))
    if figures["gain_interval"] is None:
        return line._replace(span="too few records to say")
    low, high = figures["gain_interval"]
    least, most = sorted((scale.round(sign * end) for end in (low, high)), key=abs)
    span = f"{scale.say(min(least, most))} to {scale.say(max(least, most))}"
    if least * most >= 0 and most:
        span = f"{scale.show(abs(least))} to {scale.say(most)}"
    tone = "better" if low > 0 else "worse" if high < 0 else "could be chance" * (joined != alone)
    return line._replace(span=span, tone=tone)
