"""From encoded rows to a regression's terms, and from its parameters back to the columns' units."""

from typing import Literal, NamedTuple

import numpy as np

from unalike.core.outcomes import Outcomes
from unalike.core.task import InputColumn, Task
from unalike.disclosure.minimums import MIN_PEOPLE
from unalike.learners.regression.newton import Array

INTERCEPT, OTHER, MISSING = "intercept", "(other)", "(missing)"


class Observations(NamedTuple):
    """The rows of a fit: their terms in float64, and each one's person if some have several."""

    x: Array
    outcomes: Outcomes[Array]
    people: Array | None

    def at(self, rows: Array) -> "Observations":
        outcomes = Outcomes(*(own[rows] for own in self.outcomes))
        people = None if self.people is None else self.people[rows]
        return Observations(self.x[rows], outcomes, people)

    def count_people(self, marks: Array) -> Array:
        """For each column of `marks`, the people who have a row in it."""
        if self.people is not None and len(marks):
            order = np.argsort(self.people, kind="stable")
            starts = np.flatnonzero(np.diff(self.people[order], prepend=-1))
            marks = np.logical_or.reduceat(marks[order], starts)
        return np.asarray(marks.sum(0))

    def pick_one_each(self, rows: Array) -> Array:
        """The place of each person's first row, among those that `rows` marks."""
        places = np.flatnonzero(rows)
        if self.people is None:
            return places
        return np.asarray(places[np.unique(self.people[places], return_index=True)[1]])


class Term(NamedTuple):
    """One column of the design. It is the input at `place`, unless that is -1.

    A number is (value - mean) / scale. "other" marks a category's values that the encoding lacks.
    """

    name: str
    kind: Literal["intercept", "number", "level", "other", "gap"]
    column: InputColumn
    place: int = -1
    mean: float = 0.0
    scale: float = 1.0


class Design:
    """Every term that a fit may have. Its `active` ones leave out references and empty levels.

    A cell is a set of rows whose sums a fit shows. The first cells are the terms' own. After them
    come the rows that say no in a yes/no column, and those without a gap. A `measured` term's cell
    is the rows whose value is not the client's middle one: where few are, sums single them out.
    """

    def __init__(self, task: Task, intercept: bool = True) -> None:
        self.inputs, self.intercept = task.shape[0], intercept
        plain = (InputColumn(f"x{at}", at) for at in range(self.inputs))
        self.columns = task.columns or tuple(plain)
        first = [Term(INTERCEPT, "intercept", InputColumn("", -1))] * intercept
        self.terms = first + [term for column in self.columns for term in _list_terms(column)]
        self._kinds = np.array([term.kind for term in self.terms])
        self._binary = np.array([term.column.binary for term in self.terms]) & self.are("number")
        self.measured = self.are("number") & ~self._binary
        self._paired = np.flatnonzero(self._binary | self.are("gap"))
        self.cells = len(self.terms) + len(self._paired)
        places: dict[str, list[int]] = {}
        for at in np.flatnonzero(self.are("level", "other")).tolist():
            places.setdefault(self.terms[at].column.name, []).append(at)
        self.categories = {self.terms[own[0]].column: np.array(own) for own in places.values()}
        """The places of each category's levels, and last that of its other values."""

    def are(self, *kinds: str) -> Array:
        return np.isin(self._kinds, kinds)

    def count_terms(self, with_gaps: bool) -> int:
        """Those of a fit in which every level occurs."""
        kinds = ["intercept", "number", "level", *["gap"] * with_gaps]
        return int(self.are(*kinds).sum()) - len(self.categories)

    def expand(self, x: Array) -> Array:
        """All terms of these encoded rows."""
        terms = x[:, [term.place for term in self.terms]].astype(np.float64)
        terms[:, self.are("intercept")] = 1
        for column, places in self.categories.items():
            known = x[:, column.start : column.start + column.values + column.gaps]
            terms[:, places[-1]] = 1 - known.sum(1)
        return terms

    def mark_cells(self, rows: Observations, held_out: Array) -> Array:
        """As (rows, cells). Every row is in the cell of the intercept."""
        means, scales = np.array([(term.mean, term.scale) for term in self.terms]).T
        terms = rows.x
        # A gap in a yes/no column is at the mean, and so neither.
        high = terms * np.sign(scales) > (1 - means) / np.abs(scales) / 2
        training, others = rows.pick_one_each(~held_out), rows.pick_one_each(held_out)
        if len(others) < MIN_PEOPLE:
            others = np.append(others, training)
        for at in np.flatnonzero(self.measured).tolist():
            gaps = self.terms[at].column.gaps and terms[:, at + 1] > 0
            values = np.where(gaps, np.nan, terms[:, at])
            middle = np.where(held_out, find_middle(values[others]), find_middle(values[training]))
            high[:, at] = np.abs(values - middle) > 0
        edge = np.where(self._binary, -means / np.abs(scales) / 2, 0.5)[self._paired]
        return np.hstack([high, terms[:, self._paired] * np.sign(scales[self._paired]) < edge])

    def choose_active(self, rows: Array) -> Array:
        """From the rows in each cell. A reference is as the user says, or else the commonest."""
        active = (rows[: len(self.terms)] > 0) | self.are("number", "intercept")
        for reference in self.find_references(rows).values():
            active[reference] = False
        return np.asarray(active)

    def find_references(self, rows: Array) -> dict[InputColumn, int]:
        found = {}
        for column, places in self.categories.items():
            asked = column.reference
            given = asked is not None and rows[places[asked]] > 0
            found[column] = int(places[asked if given else rows[places[:-1]].argmax()])
        return found

    def mark_resting(self, cells: Array, rows: Array) -> Array:
        """The terms whose estimates rest on any of these cells, as one side of their contrast."""
        resting = cells[: len(self.terms)].copy()
        resting[self._paired] |= cells[len(self.terms) :]
        for column, reference in self.find_references(rows).items():
            places = self.categories[column]
            resting[places[0] : places[-1] + 1 + column.gaps] |= cells[reference]
            resting[self.are("intercept")] |= cells[reference]
        return resting

    def encode_origin(self, rows: Array) -> Array:
        """The encoded row that the intercept is of: every number 0, every level the reference."""
        x = np.zeros(self.inputs)
        for term in (term for term in self.terms if term.kind == "number"):
            x[term.place] = -term.mean / term.scale
        x[[self.terms[at].place for at in self.find_references(rows).values()]] = 1
        return x

    def map_to_units(self, active: Array) -> Array:
        """The matrix that takes the active terms' parameters to those in the columns' own units."""
        terms = [term for term, used in zip(self.terms, active) if used]
        matrix = np.diag([1 / term.scale for term in terms])
        if self.intercept:
            matrix[0] -= [term.mean / term.scale for term in terms]
        return matrix

    def to_inputs(self, theta: Array, active: Array, rows: Array) -> tuple[Array, Array]:
        """The weights, as (outputs, inputs), and the bias that give encoded rows the same scores.

        A category's value that the fit did not see gets the mean effect of the rows that it saw.
        """
        effects = np.zeros((len(self.terms), len(theta) // max(int(active.sum()), 1) or 1))
        effects[active] = theta.reshape(-1, effects.shape[1])
        bias = effects[self.are("intercept")].sum(0)
        for column, places in self.categories.items():
            places = np.append(places, [places[-1] + 1] * column.gaps).astype(np.int64)
            mean = rows[places] @ effects[places] / max(rows[places].sum(), 1)
            effects[places[rows[places] == 0]] = mean
            other = effects[places[column.values]].copy()
            effects[places] -= other
            bias = bias + other
        inputs = np.array([term.place for term in self.terms])
        weight = np.zeros((self.inputs, effects.shape[1]))
        weight[inputs[inputs >= 0]] = effects[inputs >= 0]
        return weight.T, bias


def find_middle(values: Array) -> float:
    """One of those that are not NaN, and the commonest if most are alike."""
    known = values[~np.isnan(values)]
    return float(np.partition(known, len(known) // 2)[len(known) // 2]) if len(known) else np.nan


def _list_terms(column: InputColumn) -> list[Term]:
    name, start = column.name, column.start
    if column.values:
        levels = enumerate(column.levels or map(str, range(column.values)), start)
        terms = [Term(f"{name}={level}", "level", column, place) for place, level in levels]
        terms.append(Term(f"{name}={OTHER}", "other", column))
    elif column.reference is None:
        name += " (column)" * (name == INTERCEPT)
        terms = [Term(name, "number", column, start, column.mean, column.scale)]
    else:
        # A yes/no column with a reference, whose `levels` are then its no and its yes.
        name = f"{name}={column.levels[1 - column.reference]}"
        units = (
            (1 - column.mean, -column.scale) if column.reference else (column.mean, column.scale)
        )
        terms = [Term(name, "number", column, start, *units)]
    gap = Term(f"{column.name}={MISSING}", "gap", column, start + max(column.values, 1))
    return terms + [gap] * column.gaps
