"""A client's half of a regression: the rows that it may use, their sums, and its own estimates."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from unalike.core.errors import InputError
from unalike.core.outcomes import Outcomes, outcomes_of
from unalike.core.types import Client, Tensors
from unalike.disclosure.minimums import MIN_PEOPLE
from unalike.learners.regression import gate, inference
from unalike.learners.regression.design import Observations
from unalike.learners.regression.inference import Estimates
from unalike.learners.regression.newton import Array, find_partners, minimise
from unalike.learners.regression.specification import FitPlan, Sizes, Specification, to_tensors


@dataclass(frozen=True)
class LocalRows:
    """One client's rows with `every` term of the design, and each one's `cells` for the gate."""

    model: Specification
    client: Client
    plan: FitPlan
    every: Observations
    cells: Array
    held_out: Array

    @classmethod
    def of(cls, model: Specification, client: Client, plan: FitPlan, sent: bool) -> "LocalRows":
        """Those that the plan takes; if their sums are to be `sent`, only what the gate admits."""
        design, (incomplete, held_out) = model.lay_out(client.task), client.marks()
        outcomes = Outcomes(*(own.numpy() for own in outcomes_of(client.y)))
        every = Observations(design.expand(client.x.numpy()), outcomes, client.groups())
        if plan.drop and incomplete.any():
            every, held_out = every.at(~incomplete), held_out[~incomplete]
        marks = model.mark_outcomes(every.outcomes, client.task), model.mark_counted(every.outcomes)
        cells = np.column_stack([design.mark_cells(every, held_out), *marks])
        found = cls(model, client, plan, every, cells, held_out)
        if sent and not client.masked:
            limits = model.find_limits(client.task, plan.drop, client.min_count)
            return found._at(limits.admit(found.every, found.cells, found.held_out))
        if sent and plan.barred.size:
            if plan.barred.shape != (2, cells.shape[1] + 1):
                raise malformed()
            return found._at(~gate.mark_barred(found.cells, found.held_out, plan.barred))
        return found

    @cached_property
    def rows(self) -> Observations:
        """With the active terms alone."""
        if self.plan.active.shape != self.every.x.shape[1:]:
            raise malformed()
        return self.every._replace(x=self.every.x[:, self.plan.active])

    @cached_property
    def sizes(self) -> Sizes:
        every, rows = self.every, len(self.cells)
        groups = rows if every.people is None else len(np.unique(every.people))
        return Sizes(rows, groups, min(rows, 1), float(every.outcomes.weight.sum()))

    def count(self) -> Tensors:
        parts = (~self.held_out, self.held_out)
        incomplete = self.client.marks()[0]
        return to_tensors(
            {
                "people": gate.count_people(self.every, self.cells, self.held_out),
                "rows": [self.cells[part].sum(0) for part in parts],
                "sizes": self.sizes,
                "scale": self.sizes.rows * self.model.measure_scale(self.every),
                "all": [len(incomplete), incomplete.sum(), self.client.masked],
            }
        )

    def sum_derivatives(self, theta: Array, room: int) -> Tensors:
        """Padded with zeros to the shapes for `room` parameters."""
        model, task, rows = self.model, self.client.task, self.rows
        if theta.shape != model.start(task, self.plan).shape:
            raise malformed()
        loss, gradient, hessian = model.likelihood(rows, task, self.plan).derive(theta)
        cells = self.cells[:, model.lay_out(task).cells : -1].sum(0)
        return to_tensors(
            {
                "loss": loss,
                "gradient": pad(gradient, room),
                "hessian": pack(hessian, room),
                "sizes": [*self.sizes, self.held_out.sum()],
                "outcomes": cells,
            }
        )

    def sum_squared_scores(self, theta: Array) -> Array:
        model, people = self.model, self.rows.people
        likelihood = model.likelihood(self.rows, self.client.task, self.plan)
        return likelihood.sum_squared_scores(theta, None if model.errors == "robust" else people)

    @cached_property
    def own_estimates(self) -> Estimates | None:
        """From these rows alone, with no penalty. None if they are of too few people.

        A term has none if few people here have it, or if others here move with it: a level that is
        set against a reference which this client lacks is no estimate of the same thing.
        """
        model, task, plan = replace(self.model, penalty=0.0), self.client.task, self.plan
        design, outputs = model.lay_out(task), model.count_outputs(task)
        limits = model.find_limits(task, plan.drop, max(self.client.min_count, MIN_PEOPLE))
        people = self.every.count_people(self.cells)
        thin = people < limits.min_count
        if people[-1] < limits.fewest or (thin & (people > 0))[design.cells :].any():
            return None
        likelihood, size = model.own_likelihood(self.rows, task, plan), plan.active.sum() * outputs
        objective = model.make_objective(
            task, plan, self.sizes, lambda theta, last: likelihood.derive(theta)
        )
        quadratic = task.kind == "regression"
        objective = replace(objective, penalty=np.zeros(size), spreads=0, quadratic=quadratic)
        fit = minimise(objective, model.start(task, plan)[:size])
        clusters = None if model.errors == "robust" else self.rows.people
        meat, sizes = likelihood.sum_squared_scores(fit.theta, clusters), self.sizes
        found = inference.estimate(model, task, plan, fit, meat, sizes._replace(sites=0))
        found.problems[find_partners(fit.hessian, fit.free).any(1)] = inference.COLLINEAR
        thin[np.flatnonzero(design.measured & (people[: len(design.terms)] == 0))] = False
        few = design.mark_resting(thin[: design.cells], plan.rows)[plan.active]
        found.problems[few.repeat(outputs)] = inference.TOO_FEW
        return found

    def _at(self, rows: Array) -> "LocalRows":
        if rows.all():
            return self
        picked = self.every.at(rows), self.cells[rows], self.held_out[rows]
        return LocalRows(self.model, self.client, self.plan, *picked)


def pad(numbers: Array, size: int) -> Array:
    """With zeros, along the last axis."""
    padded = np.zeros((*numbers.shape[:-1], size))
    padded[..., : numbers.shape[-1]] = numbers
    return padded


def pack(symmetric: Array, room: int) -> Array:
    """Its lower triangle, with zeros for a matrix of `room` rows."""
    return pad(symmetric[np.tri(len(symmetric), dtype=np.bool_)], room * (room + 1) // 2)


def unpack(packed: Array, size: int) -> Array:
    lower = np.zeros((size, size))
    lower[np.tri(size, dtype=np.bool_)] = packed[: size * (size + 1) // 2]
    return lower + np.tril(lower, -1).T


def malformed() -> InputError:
    return InputError(
        "The coordinator's question does not fit this regression. Check that both run the same "
        "version of unalike."
    )
