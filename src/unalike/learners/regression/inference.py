"""From a fit's sums to standard errors, intervals and p values, in the columns' own units."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, stdtr, stdtrit

from unalike.core.results import Coefficient
from unalike.core.task import Task
from unalike.learners.regression.newton import Array, Solution, invert
from unalike.learners.regression.specification import FitPlan, Sizes, Specification

SEPARATION, COLLINEAR = "separation", "collinear"
TOO_FEW, UNCONVERGED = "too few people", "no convergence"

# Beside a direction with no maximum: a share of its length, and a standard error in link units.
_DRIFTS, _UNBOUNDED, _PERFECT = 1e-3, 100.0, 1e-3
_AS_NORMAL = 1e9


class Estimates(NamedTuple):
    """For each active term's outputs in turn. `problems` are empty where there is an estimate.

    Intervals go by Student's t with so many `degrees`. `dispersion` is on the standardised scale.
    """

    values: Array
    errors: Array
    problems: Array
    degrees: float
    dispersion: float


def estimate(
    model: Specification, task: Task, plan: FitPlan, fit: Solution, meat: Array, sizes: Sizes
) -> Estimates:
    """`sizes.sites` counts the sites whose intercepts were profiled out, if any were."""
    outputs, kind = model.count_outputs(task), model.choose_errors(sizes)
    size = int(plan.active.sum()) * outputs
    parameters = fit.free[:size].sum() + sizes.sites * outputs
    left, bread = sizes.rows - parameters, invert(fit.hessian, fit.free)
    squares = task.kind == "regression" and len(fit.theta) == size
    dispersion, degrees = (2 * fit.loss / max(left, 1), left) if squares else (1.0, _AS_NORMAL)
    covariance = dispersion * bread if kind == "ordinary" else bread @ meat @ bread
    if kind == "clustered":
        degrees = sizes.groups - 1
        if min(degrees, left) > 0:
            covariance = covariance * model.correct_clusters(sizes.groups, sizes.rows, parameters)
    units = np.kron(model.lay_out(task).map_to_units(plan.active), np.eye(outputs))

    def spread(matrix: Array) -> Array:
        return np.asarray(np.sqrt(((units @ matrix[:size, :size]) * units).sum(1).clip(0)))

    values, errors = units @ fit.theta[:size], spread(covariance)
    if task.kind == "regression":
        values, errors = values * task.target.scale, errors * task.target.scale
        values[: model.has_intercept] += task.target.mean
    problems = np.full(size, "", object)
    if fit.drift.any():
        lengths, unit = np.abs(units).max(1), sizes.weight / sizes.rows
        drifts = np.abs(units @ fit.drift[:size]) > _DRIFTS * np.abs(fit.drift).max() * lengths
        unbounded = spread(bread * unit) > _UNBOUNDED * lengths
        problems[drifts | unbounded | (fit.loss < _PERFECT * unit)] = SEPARATION
    if min(degrees, left) <= 0:
        problems[:] = TOO_FEW
    problems[~fit.free[:size]] = COLLINEAR
    if not (fit.converged and np.isfinite([values, errors]).all()):
        problems[fit.free[:size]] = UNCONVERGED
    return Estimates(values, errors, problems, max(degrees, 1), dispersion)


def name_parameters(model: Specification, task: Task, plan: FitPlan) -> list[Coefficient]:
    """One with no figures for each."""
    terms = [term.name for term, used in zip(model.lay_out(task).terms, plan.active) if used]
    if model.count_outputs(task) == 1:
        return [Coefficient(term=term) for term in terms]
    classes = [own for at, own in enumerate(model.name_outcomes(task)) if at != plan.baseline]
    return [Coefficient(term=term, outcome=own) for term in terms for own in classes]


def tabulate(named: list[Coefficient], found: Estimates) -> list[Coefficient]:
    half = stdtrit(found.degrees, 0.975) * found.errors
    with np.errstate(divide="ignore", invalid="ignore"):
        chances = 2 * stdtr(found.degrees, -np.abs(np.nan_to_num(found.values / found.errors)))
    each = zip(named, found.problems, *(own.tolist() for own in (*found[:2], half, chances)))
    return [
        without_estimate(own, problem)
        if problem
        else own.but(estimate=value, se=error, interval=[value - half, value + half], p=p)
        for own, problem, value, error, half, p in each
    ]


def without_estimate(named: Coefficient, problem: str) -> Coefficient:
    return named.but(estimate=None, se=None, interval=None, p=None, problem=problem)


def sum_differences(differences: Array, errors: Array) -> Array:
    """One site's terms in Cochran's Q, as (4, parameters). An error that is NaN adds nothing."""
    known = np.isfinite(differences) & (errors > 0)
    precisions = np.where(known, errors, np.inf) ** -2.0
    differences = np.where(known, differences, 0)
    return np.stack([known, precisions, precisions * differences, precisions * differences**2])


def add_disagreement(table: list[Coefficient], sums: Array) -> list[Coefficient]:
    """With Cochran's Q and Higgins's I squared, from all sites' `sum_differences`."""
    found = []
    for own, (sites, weight, first, second) in zip(table, sums.T.tolist()):
        if sites > 1 and not own.problem:
            q = max(second - first**2 / weight, 0.0)
            share = max(1 - (sites - 1) / q, 0.0) if q else 0.0
            own = own.but(sites=round(sites), q=q, q_p=float(chdtrc(sites - 1, q)), i2=share)
        found.append(own)
    return found
