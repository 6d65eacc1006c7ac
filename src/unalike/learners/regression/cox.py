"""Cox regression with a stratum for each client, so that no risk set spans two of them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.special import chdtrc

from unalike.core.method import COLUMNS, TIMES, Maker, Model
from unalike.core.outcomes import Outcomes
from unalike.core.task import Task
from unalike.core.types import Client, Message, Tensors
from unalike.disclosure.minimums import MIN_PEOPLE
from unalike.learners.regression.design import Observations
from unalike.learners.regression.federated import Regression
from unalike.learners.regression.glm import LinearPredictor
from unalike.learners.regression.local import malformed, pack, pad, unpack
from unalike.learners.regression.newton import Array, Derivatives, Likelihood, find_free, invert
from unalike.learners.regression.partial_likelihood import RiskSets
from unalike.learners.regression.specification import FitPlan, to_tensors
from unalike.learners.regression.summary import Fit
from unalike.learners.regression.survival_curves import (
    STEPS,
    LifeTable,
    choose_grid,
    measure_follow_up,
)


class PartialLikelihood(Likelihood):
    def __init__(self, rows: Observations, efron: bool) -> None:
        # Centring changes nothing but the rounding: a column that is constant here adds just 0.
        self.x, self.sets = rows.x - rows.x.mean(0), RiskSets(rows.outcomes, efron)

    def derive(self, theta: Array) -> Derivatives:
        gradient, information = self.sets.derivatives(self.x, scores := self.x @ theta)
        return Derivatives(-self.sets.log_likelihood(scores), -gradient, information)

    def score_rows(self, theta: Array) -> Array:
        return -self.sets.residuals(self.x, self.x @ theta)


class TimeTrend(PartialLikelihood):
    """With a second coefficient for each term, which multiplies the rank of the event's time.

    It is only ever taken where those are 0, for the score test of Grambsch and Therneau (1994).
    """

    def sum_trends(self, theta: Array, room: int) -> dict[str, Array]:
        scores, ranks = self.x @ theta, self.sets.ranks
        trend, cross = self.sets.derivatives(self.x, scores, ranks)
        square = self.sets.derivatives(self.x, scores, ranks**2)[1]
        return {"trend": pad(trend, room), "cross": pack(cross, room), "square": pack(square, room)}

    def score_rows(self, theta: Array) -> Array:
        trends = -self.sets.residuals(self.x, self.x @ theta, self.sets.ranks)
        return np.hstack([super().score_rows(theta), trends])


@dataclass(frozen=True)
class Cox(Regression):
    """The last trip also brings sums for the check of proportional hazards, and a life table."""

    ties: Literal["efron", "breslow"]

    needs = (COLUMNS, TIMES)
    has_intercept = False
    counted = "people with an event"

    def build(self, make: Maker) -> Model:
        return LinearPredictor(make.task)

    def name_family(self, task: Task) -> tuple[str, str]:
        return "cox", "log"

    def likelihood(self, rows: Observations, task: Task, plan: FitPlan) -> Likelihood:
        return PartialLikelihood(rows, self.ties == "efron")

    def mark_outcomes(self, outcomes: Outcomes[Array], task: Task) -> Array:
        return self.mark_counted(outcomes)[:, None]

    def name_outcomes(self, task: Task) -> list[str]:
        return ["events"]

    def mark_counted(self, outcomes: Outcomes[Array]) -> Array:
        """The gradient has a term for each event, and none for a censored row."""
        return np.asarray(outcomes.event > 0)

    def measure_scale(self, rows: Observations) -> float:
        return measure_follow_up(rows.outcomes.target)

    def correct_clusters(self, groups: float, rows: float, parameters: float) -> float:
        return 1.0

    def declare_extras(self, task: Task) -> Tensors:
        room = self.count_room(task)
        half, both = room * (room + 1) // 2, room * (2 * room + 1)
        shapes = {
            "trend": room,
            "cross": half,
            "square": half,
            "meat": both,
            "life": (4, STEPS + 1),
        }
        return to_tensors({name: np.zeros(shape) for name, shape in shapes.items()})

    def client(self, op: str, client: Client, message: Message) -> Message:
        reply = super().client(op, client, message)
        if op != "finish" or not reply:
            return reply
        plan, asked = FitPlan.of(message["plan"]), message["at"]
        rows, room = self.observe(client, plan).rows, self.count_room(client.task)
        table, people = _tabulate(rows, plan)
        table = table if client.masked else table.smooth(client.min_count)
        sums = {"life": table.to_sums(rows.outcomes.weight.sum() / people)}
        if not self.penalty:
            trend, theta = TimeTrend(rows, self.ties == "efron"), asked["theta"].numpy()
            sums |= trend.sum_trends(theta, room)
            if "sandwich" in asked:
                clusters = None if self.errors == "robust" else rows.people
                sums["meat"] = pack(trend.sum_squared_scores(theta, clusters), 2 * room)
        return reply | {"extras": to_tensors(sums)}

    def predictor(self, client: Client, message: Message) -> None:
        client.load(message.get("model", {}))
        if not LinearPredictor(client.task).accepts(client.weights):
            raise malformed()

    def summary(self, state: Message, task: Task) -> dict[str, Any]:
        if not (summary := super().summary(state, task)) or "solution" not in state:
            return summary
        facts, fit = summary["regression"], Fit.of(state)
        facts["statement"].append(
            f"There are {facts['outcomes']['events']:,} events. Each site has a baseline hazard of "
            f"its own, and tied times are treated in {self.ties.title()}'s way."
        )
        table = LifeTable.join(fit.read("extras", "life", (4, STEPS + 1)))
        curve = table.to_curve(choose_grid(fit.plan.scale), max(fit.min_count, MIN_PEOPLE))
        facts |= {"ties": self.ties, "survival": curve}
        if not self.penalty:
            facts["proportional_hazards"] = _check_hazards(fit, summary["coefficients"], facts)
        return summary

    def summarise_own(self, client: Client, published: Message) -> dict[str, Any]:
        """Its survival curve too."""
        own = super().summarise_own(client, published)
        if "plan" not in published:
            return own
        plan = FitPlan.of(published["plan"])
        table = _tabulate(self.observe(client, plan, sent=False).every, plan)[0]
        curve = table.to_curve(choose_grid(plan.scale), max(client.min_count, MIN_PEOPLE))
        return own | ({"survival": curve} if curve else {})


def _tabulate(rows: Observations, plan: FitPlan) -> tuple[LifeTable, int]:
    """And how many people it has."""
    people = np.arange(len(rows.x)) if rows.people is None else rows.people
    table = LifeTable.of(rows.outcomes, people, choose_grid(plan.scale))
    return table, int(table.at_risk[0])


def _check_hazards(
    fit: Fit, terms: list[dict[str, Any]], facts: dict[str, Any]
) -> dict[str, float] | None:
    """The test for all terms together. Each of `terms` gets its own, as `ph_p`."""
    assert fit.solution is not None
    size, bread = len(fit.solution.theta), invert(fit.solution.hessian, fit.solution.free)
    trend = fit.read("extras", "trend", size)[:size]
    cross, square = (unpack(fit.read("extras", n, size * size), size) for n in ("cross", "square"))
    # What is left of the trends' scores once the coefficients have been estimated.
    variance = square - cross @ bread @ cross
    if facts["errors"] != "ordinary":
        left = np.hstack([-cross @ bread, np.eye(size)])
        variance = left @ unpack(fit.read("extras", "meat", 4 * size * size), 2 * size) @ left.T
    known = np.array([own.get("problem") is None for own in terms[:size]], np.bool_)
    known &= np.diag(variance) > 1e-9 * np.diag(fit.solution.hessian)
    if not known.any():
        return None
    for place in np.flatnonzero(known):
        terms[place]["ph_p"] = float(chdtrc(1, trend[place] ** 2 / variance[place, place]))
    trend, variance = trend[known], variance[np.ix_(known, known)]
    free = find_free(variance, 0.0)
    statistic, degrees = float(trend @ invert(variance, free) @ trend), int(free.sum())
    return {"statistic": statistic, "degrees": degrees, "p": float(chdtrc(degrees, statistic))}
