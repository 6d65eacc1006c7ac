"""A finished fit as the results have it: the coefficient table, and what it rests on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from unalike.core.errors import listed, quoted
from unalike.core.messages import Message
from unalike.core.results import Coefficient, RegressionSummary
from unalike.core.task import Task
from unalike.disclosure.minimums import FEWEST_SITES, PEOPLE_A_PARAMETER
from unalike.learners.regression import inference
from unalike.learners.regression.design import INTERCEPT, MISSING, OTHER
from unalike.learners.regression.local import unpack
from unalike.learners.regression.newton import Array, Solution, find_partners
from unalike.learners.regression.specification import FitPlan, Sizes, Specification

_FEW_CLUSTERS = 30
_ERRORS = {
    "ordinary": "Standard errors are the model's own, and take rows as independent.",
    "robust": "Standard errors are robust (HC0), and take rows as independent.",
    "clustered": "Standard errors are clustered by person.",
}


@dataclass(frozen=True)
class Fit:
    """The server's state after a fit. There is no `solution` where the gate admitted no row."""

    state: Message
    plan: FitPlan
    solution: Solution | None
    members: frozenset[int]
    min_count: int
    masked: bool

    @classmethod
    def of(cls, state: Message) -> Self:
        counts, solution = state["counts"], None
        if "solution" in state:
            own = (state["solution"][name].numpy() for name in Solution._fields)
            theta, loss, hessian, free, drift, converged = own
            solution = Solution(theta, float(loss), hessian, free > 0, drift, bool(converged))
        members = frozenset(map(int, counts["members"].tolist()))
        plan, masked = FitPlan.of(state["plan"]), bool(counts["all"][2])
        return cls(state, plan, solution, members, int(counts["min_count"]), masked)

    @property
    def sizes(self) -> Sizes:
        return Sizes(*self.read("derivatives", "sizes", 5)[:4].tolist())

    def read(self, channel: str, name: str, shape: int | tuple[int, ...]) -> Array:
        """A total, or zeros if no client sent any."""
        found = self.state.get(channel, {}).get(name)
        return np.zeros(shape) if found is None else found.numpy()


def summarise(model: Specification, task: Task, fit: Fit) -> dict[str, Any]:
    facts, plan, solution = _list_facts(model, task, fit), fit.plan, fit.solution
    named = inference.name_parameters(model, task, plan)
    if solution is None:
        terms = model.lay_out(task).terms
        named = [Coefficient(term=own.name) for own in terms if own.kind in ("number", "level")]
        table = [inference.without_estimate(own, inference.TOO_FEW) for own in named]
        facts = facts.but(warnings=[_explain_refusal(model, task, fit)])
        return {"coefficients": [own.plain() for own in table], "regression": facts.plain()}
    size, sizes = len(solution.theta), fit.sizes
    meat = unpack(fit.read("scores", "meat", size * size), size)
    sizes = sizes if model.profiles_intercepts else sizes._replace(sites=0)
    found = inference.estimate(model, task, plan, solution, meat, sizes)
    table = inference.tabulate(named, found)
    table = inference.add_disagreement(table, fit.read("disagreement", "sums", (4, size)))
    warnings = list(_warn_of_terms(model, table, solution))
    table = [own for own in table if own.term != INTERCEPT or not model.profiles_intercepts]
    if model.count_outputs(task) > 1:
        classes = model.name_outcomes(task)
        table.sort(key=lambda own: classes.index(own.outcome or ""))
    table += [
        inference.without_estimate(own, inference.TOO_FEW)
        for own in _list_unseen(model, task, plan)
    ]
    if task.kind == "regression" and size == len(named):
        facts = facts.but(dispersion=found.dispersion * task.target.scale**2)
    facts = facts.but(
        converged=solution.converged,
        statement=list(_state_basis(model, task, facts, table)),
        warnings=[*warnings, *_warn_of_rows(model, task, fit, facts)],
    )
    return {"coefficients": [own.plain() for own in table], "regression": facts.plain()}


def _list_facts(model: Specification, task: Task, fit: Fit) -> RegressionSummary:
    design, plan, sizes, names = model.lay_out(task), fit.plan, fit.sizes, model.name_outcomes(task)
    family, link = model.name_family(task)
    every, incomplete, _ = map(int, fit.state["counts"]["all"].tolist())
    outcomes = fit.read("derivatives", "outcomes", len(names)).astype(np.int64).tolist()
    references = {
        column.name: design.terms[at].name.removeprefix(f"{column.name}=")
        for column, at in design.find_references(plan.rows).items()
    }
    return RegressionSummary(
        family=family,
        link=link,
        target=task.target.name,
        outcome=names[1] if task.classes == 2 else None,
        baseline=names[plan.baseline] if task.classes else None,
        penalty=model.penalty,
        errors=model.choose_errors(sizes),
        rows=int(sizes.rows),
        people=int(sizes.groups),
        sites=int(sizes.sites),
        outcomes=dict(zip(names, outcomes)),
        missing="drop" if plan.drop else "indicator",
        incomplete_rows=incomplete,
        withheld_rows=every - incomplete * plan.drop - int(sizes.rows),
        held_out_rows=int(fit.read("derivatives", "sizes", 5)[4]),
        references=references,
        converged=False,
        trips=int(fit.state["counts"]["trips"]),
    )


def _list_unseen(model: Specification, task: Task, plan: FitPlan) -> Iterator[Coefficient]:
    for term, rows in zip(model.lay_out(task).terms, plan.rows):
        if term.kind == "level" and not rows:
            yield Coefficient(term=term.name)


def _state_basis(
    model: Specification, task: Task, facts: RegressionSummary, table: list[Coefficient]
) -> Iterator[str]:
    people = f" of {facts.people:,} people" * (facts.people < facts.rows)
    which = "the training, validation and test rows" if facts.held_out_rows else "the training rows"
    sites = f"{facts.sites:,} site{'s' * (facts.sites > 1)}"
    yield f"The coefficients rest on {facts.rows:,} rows{people} at {sites}: {which}."
    if not facts.incomplete_rows:
        yield "No row has a missing value."
    elif facts.missing == "drop":
        yield f"Rows with a missing value are left out: {facts.incomplete_rows:,}."
    else:
        yield (
            f"Rows with a missing value are kept: {facts.incomplete_rows:,}. A missing number "
            f"counts as its column's mean, and a column with many gaps has a term COLUMN={MISSING}."
        )
    if any(own.term.endswith(f"={OTHER}") for own in table):
        yield f"COLUMN={OTHER} stands for values that too few people or sites have to be named."
    yield _ERRORS[facts.errors]
    if task.weighted:
        yield "Each row counts by its case weight."
    if facts.references:
        pairs = ", ".join(f"{column}={level}" for column, level in facts.references.items())
        yield f"Reference levels: {pairs}."
    if model.penalty:
        yield (
            f"A ridge penalty of {model.penalty:g} pulls the estimates toward 0, so intervals and "
            "p values are only rough. For inference, use `run` with method.penalty = 0."
        )


def _warn_of_terms(
    model: Specification, table: list[Coefficient], solution: Solution
) -> Iterator[str]:
    def name(problem: str) -> str:
        return listed(dict.fromkeys(own.term for own in table if own.problem == problem), 20)

    if not solution.converged:
        yield (
            "The regression did not converge, so it has no estimates. Remove rare or extreme "
            "columns with data.ignore, or set method.penalty."
        )
    elif solution.drift.any():
        yield (
            f"Separation: the outcome is predicted perfectly in some rows, so there is no finite "
            f"estimate for {name(inference.SEPARATION)}. Merge rare levels, list the column in "
            "data.ignore, or set method.penalty."
        )
    partners = find_partners(solution.hessian, solution.free)[: len(table)]
    found: dict[str, dict[str, None]] = {}
    for at, others in zip(np.flatnonzero(~solution.free), partners.T):
        terms = (table[other].term for other in np.flatnonzero(others))
        if table[at].term != INTERCEPT:
            found.setdefault(table[at].term, {}).update(dict.fromkeys(terms))
    within = model.profiles_intercepts or not model.has_intercept
    for term, others in found.items():
        why = "it does not vary " + ("within any site" if within else "among the rows of the fit")
        if named := [other for other in others if other != INTERCEPT]:
            why = f"it follows from {listed(named, 8)}, and its effect is in theirs"
        yield f"Collinearity: {quoted(term)} has no estimate, as {why}."


def _warn_of_rows(
    model: Specification, task: Task, fit: Fit, facts: RegressionSummary
) -> Iterator[str]:
    total = facts.rows + facts.withheld_rows + facts.incomplete_rows * fit.plan.drop
    if facts.incomplete_rows and fit.plan.drop:
        yield (
            f"The regression leaves out the rows with a missing value: {facts.incomplete_rows:,} "
            f'of {total:,}. To keep them, set method.missing = "indicator".'
        )
    elif facts.incomplete_rows and model.missing == "auto":
        yield (
            f"{facts.incomplete_rows:,} of {total:,} rows have a missing value, too many to leave "
            "out, so the regression fills the gaps in and marks them. That can bias estimates: "
            'list such columns in data.ignore, or set method.missing = "drop".'
        )
    if facts.withheld_rows and not model.penalty:
        remedy = " With data.split = [1, 0, 0], fewer are." * bool(facts.held_out_rows)
        yield (
            f"{facts.withheld_rows:,} of {total:,} rows are left out of the regression, whose sums "
            "would otherwise show too few people (data.min_count). Merge rare levels, or list "
            f"columns with rare values in data.ignore.{remedy}"
        )
    for column in model.lay_out(task).categories:
        if column.reference is not None:
            asked, used = column.levels[column.reference], facts.references[column.name]
            if asked != used:
                yield (
                    f"No row of the regression has {quoted(asked)} in {quoted(column.name)}, so "
                    f"the reference is {quoted(used)}."
                )
    # A linear model's residual variance takes up the weights' scale.
    if task.weighted and facts.errors == "ordinary" and task.kind != "regression":
        yield (
            f"The standard errors count a row as often as its weight says, so {facts.rows:,} rows "
            f"as {fit.sizes.weight:,.0f}. That is right for frequencies. For sampling or "
            'propensity weights, set method.errors = "robust".'
        )
    if facts.errors == "clustered" and facts.people < _FEW_CLUSTERS:
        yield f"Standard errors from only {facts.people} clusters may be too small."


def _explain_refusal(model: Specification, task: Task, fit: Fit) -> str:
    limits = model.find_limits(task, fit.plan.drop, fit.min_count)
    sites = f" at {FEWEST_SITES} sites or more" if fit.masked else " at a site, without masks"
    gaps = ' If rows are lost to missing values, set method.missing = "indicator".' * fit.plan.drop
    return (
        f"No regression was fitted, so its models predict a constant. Its {limits.parameters:,} "
        f"parameters need {limits.fewest:,} {model.counted}{sites} ({PEOPLE_A_PARAMETER} for "
        f"each), and {fit.min_count} with each outcome. List columns in data.ignore, or add "
        f"rows.{gaps}"
    )
