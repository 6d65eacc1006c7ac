"""What one kind of regression must say of itself, and what its clients agree on before a fit."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch

from unalike.core.messages import Tensors
from unalike.core.outcomes import Outcomes
from unalike.core.task import Task
from unalike.learners.regression.design import Design, Observations
from unalike.learners.regression.gate import Limits
from unalike.learners.regression.newton import Array, Likelihood, Objective

Errors = Literal["auto", "ordinary", "robust", "clustered"]
Missing = Literal["auto", "drop", "indicator"]


class FitPlan(NamedTuple):
    """Whether to `drop` incomplete rows, and the cells that the gate has `barred` in the total.

    `rows` are those in each cell, and decide the `active` terms. `baseline` is the class that the
    others are set against, and `scale` the clients' mean `measure_scale`. Until the rows are
    counted, the arrays are empty.
    """

    drop: bool
    barred: Array = np.zeros(0, np.bool_)
    rows: Array = np.zeros(0, np.int64)
    active: Array = np.zeros(0, np.bool_)
    baseline: int = 0
    scale: float = 0.0

    @classmethod
    def of(cls, tensors: Tensors) -> Self:
        drop, barred, rows, active, baseline, scale = (
            tensors[name].numpy() for name in cls._fields
        )
        return cls(bool(drop), barred > 0, rows, active > 0, int(baseline), float(scale))

    def tensors(self) -> Tensors:
        whole = zip(self._fields[:-1], self)
        found = {name: torch.tensor(np.asarray(own, np.int64)) for name, own in whole}
        return found | to_tensors({"scale": self.scale})


class Sizes(NamedTuple):
    """Of the rows in a fit. `groups` are people, and `weight` is their rows' summed case weight."""

    rows: float
    groups: float
    sites: float
    weight: float


@dataclass(frozen=True)
class Specification(ABC):
    """Parameters are each active term's outputs in turn, and then any standard deviations."""

    penalty: float
    errors: Errors
    missing: Missing

    has_intercept: ClassVar[bool] = True
    counted: ClassVar[str] = "people"
    """Those that `mark_counted` marks, for a message."""

    @abstractmethod
    def name_family(self, task: Task) -> tuple[str, str]:
        """The family and its link."""

    @abstractmethod
    def likelihood(self, rows: Observations, task: Task, plan: FitPlan) -> Likelihood:
        """Of one client's rows, as a part of the joint one."""

    def own_likelihood(self, rows: Observations, task: Task, plan: FitPlan) -> Likelihood:
        """Of one client's rows by themselves. It has no standard deviations."""
        return self.likelihood(rows, task, plan)

    @abstractmethod
    def mark_outcomes(self, outcomes: Outcomes[Array], task: Task) -> Array:
        """As (rows, cells): the outcomes that enough people must have, such as each class."""

    def name_outcomes(self, task: Task) -> list[str]:
        """Those cells, for people."""
        return list(task.target.levels)

    def mark_counted(self, outcomes: Outcomes[Array]) -> Array:
        """The rows whose people count toward the limit on parameters."""
        return np.ones(len(outcomes.target), np.bool_)

    def measure_scale(self, rows: Observations) -> float:
        """A figure of one client's rows, for all clients to agree on before the fit."""
        return 0.0

    def count_outputs(self, task: Task) -> int:
        return max(task.outputs - 1, 1)

    def guess_intercept(self, task: Task, plan: FitPlan) -> Array:
        """For each output, where a fit starts."""
        return np.zeros(self.count_outputs(task))

    def guess_spreads(self, task: Task) -> list[float]:
        """The standard deviations among its parameters, as a fit starts."""
        return []

    def is_least_squares(self, task: Task) -> bool:
        """If so, one step fits it, and its loss gives the errors' variance."""
        return False

    @property
    def profiles_intercepts(self) -> bool:
        """Whether each site has a free intercept of its own, and so there is no common one."""
        return False

    def correct_clusters(self, groups: float, rows: float, parameters: float) -> float:
        """The factor on a clustered covariance, for a sample of this size."""
        return groups / (groups - 1) * (rows - 1) / (rows - parameters)

    def declare_extras(self, task: Task) -> Tensors:
        """The forms of what `sum_extras` gives."""
        return {}

    def sum_extras(self, rows: Observations, task: Task, plan: FitPlan, theta: Array) -> Tensors:
        """Further sums over one client's rows, at the estimates."""
        return {}

    def lay_out(self, task: Task) -> Design:
        return _make_design(task, self.has_intercept)

    def count_outcomes(self, task: Task) -> int:
        return int(self.mark_outcomes(Outcomes(*np.ones((4, 1))), task).shape[1])

    def find_limits(self, task: Task, drop: bool, min_count: int) -> Limits:
        design, outputs = self.lay_out(task), self.count_outputs(task)
        decisive = [False] * design.cells + [outputs == 1] * self.count_outcomes(task) + [True]
        return Limits(min_count, design.count_terms(not drop) * outputs, np.array(decisive))

    def start(self, task: Task, plan: FitPlan) -> Array:
        theta = np.zeros((int(plan.active.sum()), self.count_outputs(task)))
        theta[: self.has_intercept] = self.guess_intercept(task, plan)
        return np.append(theta, self.guess_spreads(task))

    def make_objective(self, task: Task, plan: FitPlan, sizes: Sizes, evaluate: Any) -> Objective:
        outputs, spreads = self.count_outputs(task), len(self.guess_spreads(task))
        penalised = ~self.lay_out(task).are("intercept")[plan.active]
        penalty = np.append(self.penalty * penalised.repeat(outputs), np.zeros(spreads))
        unit, quadratic = sizes.weight / sizes.rows, self.is_least_squares(task)
        return Objective(evaluate, penalty, sizes.weight, unit, spreads, quadratic)

    def choose_errors(self, sizes: Sizes) -> str:
        if self.errors != "auto":
            return self.errors
        return "clustered" if sizes.groups < sizes.rows else "ordinary"


def to_tensors(arrays: Mapping[str, Any]) -> Tensors:
    """In float64, whose sums are exact under masks."""
    return {name: torch.tensor(np.asarray(own, np.float64)) for name, own in arrays.items()}


@lru_cache(maxsize=16)
def _make_design(task: Task, intercept: bool) -> Design:
    return Design(task, intercept)
