"""A regression across clients. One round is a whole fit, of several trips.

`gaps` decides what becomes of incomplete rows, and `count` which rows and terms the fit has. Each
`step` is one of Newton's. A step that is likely to be the last is a `finish`, which also brings
what standard errors and the sites' disagreement need.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from unalike.core.channels import Channel
from unalike.core.errors import InputError, listed
from unalike.core.method import COLUMNS, Method, Need
from unalike.core.phase import Phase
from unalike.core.task import Task
from unalike.core.types import Channels, Client, Federation, Layout, Member, Message, Tensors
from unalike.disclosure.minimums import FEWEST_SITES, fewest_to_send
from unalike.learners.regression import inference
from unalike.learners.regression.local import LocalRows, pack, pad, unpack
from unalike.learners.regression.newton import Array, Derivatives, minimise
from unalike.learners.regression.specification import FitPlan, Sizes, Specification, to_tensors
from unalike.learners.regression.summary import Fit, summarise

MOST_PARAMETERS = 1000
# Where incomplete rows are more than this share, they are kept unless `missing` says otherwise.
_MOST_DROPPED = 0.5


class _Interrupted(Exception):
    """The sums of a trip are not over the same clients as those before."""


@dataclass(frozen=True)
class Regression(Specification, Method):
    """The server's state is the `model`, the `plan`, and what `Fit` reads."""

    needs = tuple[Need, ...]([COLUMNS])
    ops = ("gaps", "count", "step", "finish")
    weighs = False
    reads_outcomes = True

    def count_room(self, task: Task) -> int:
        """The most parameters that a fit may have."""
        design = self.lay_out(task)
        terms = len(design.terms) - len(design.categories)
        return terms * self.count_outputs(task) + len(self.guess_spreads(task))

    def check(self, layouts: Sequence[Layout]) -> None:
        if (room := self.count_room(layouts[0].task)) > MOST_PARAMETERS:
            raise InputError(
                f"it would have {room:,} parameters, and takes {MOST_PARAMETERS:,} at most. List "
                "columns in data.ignore, above all categories with many values."
            )

    def uploads(self, op: str, layout: Layout) -> Channels:
        task = layout.task
        room, outcomes = self.count_room(task), self.count_outcomes(task)
        cells, half = (2, self.lay_out(task).cells + outcomes + 1), room * (room + 1) // 2
        if op == "gaps":
            return {"counts": _declare(gaps=(4,))}
        if op == "count":
            return {"counts": _declare(people=cells, rows=cells, sizes=(4,), scale=(), all=(3,))}
        forms = {"gradient": (room,), "hessian": (half,), "outcomes": (outcomes,)}
        channels = {"derivatives": _declare(loss=(), sizes=(5,), **forms)}
        if op == "step":
            return channels | {"disagreement": _declare(estimable=(room,))}
        channels |= {"scores": _declare(meat=(half,)), "disagreement": _declare(sums=(4, room))}
        extras = self.declare_extras(task)
        return channels | ({"extras": Channel(extras, "sum")} if extras else {})

    def round(self, federation: Federation, state: Message) -> Message:
        if self.has_converged(state):
            return state
        trips = _Trips(self, federation, list(federation.cohort))
        while trips.members:
            try:
                return trips.fit(state)
            except _Interrupted:
                trips.begun = False
        return state

    def has_converged(self, state: Message) -> bool:
        return "counts" in state

    def start_refit(self, state: Message) -> Message:
        fit = Fit.of(state) if self.has_converged(state) else None
        if fit is None or fit.solution is None:
            return {}
        sound = fit.solution.converged and not fit.solution.drift.any()
        return {"plan": state["plan"]} | ({"start": state["solution"]} if sound else {})

    def client(self, op: str, client: Client, message: Message) -> Message:
        if op == "gaps":
            complete, least = ~client.marks()[0], client.min_count
            people = [len(np.unique(client.people()[own])) for own in (slice(None), complete)]
            counts = [len(complete), complete.sum(), *(own >= least for own in people)]
            return {"counts": to_tensors({"gaps": counts})}
        own, room = self.observe(client, FitPlan.of(message["plan"])), self.count_room(client.task)
        if op == "count":
            self._tell_operator(own)
            return {"counts": own.count()}
        if not own.sizes.rows:
            return {}
        asked = {name: tensor.numpy() for name, tensor in message["at"].items()}
        theta = asked["theta"]
        reply = {"derivatives": own.sum_derivatives(theta, room)}
        if "compared" in asked and (found := own.own_estimates):
            known = (found.problems == "") & (asked["compared"] > 0)
            if op == "step":
                reply["disagreement"] = to_tensors({"estimable": pad(known, room)})
            else:
                errors = np.where(known, found.errors, np.nan)
                sums = inference.sum_differences(found.values, errors)
                reply["disagreement"] = to_tensors({"sums": pad(sums, room)})
        if op == "finish" and "sandwich" in asked:
            reply["scores"] = to_tensors({"meat": pack(own.sum_squared_scores(theta), room)})
        if op == "finish" and (extras := self.sum_extras(own.rows, client.task, own.plan, theta)):
            reply["extras"] = extras
        return reply

    def observe(self, client: Client, plan: FitPlan, sent: bool = True) -> LocalRows:
        """The client's rows under this plan: those whose sums are `sent`, or all that it takes."""
        key = (sent, plan.drop, plan.baseline, plan.barred.tobytes(), plan.active.tobytes())
        if client.cache.get("key") != key:
            client.cache.update(key=key, rows=LocalRows.of(self, client, plan, sent))
        rows: LocalRows = client.cache["rows"]
        return rows

    def make_model(self, task: Task, plan: FitPlan, theta: Array, extras: Tensors) -> Tensors:
        """The `weight` and `bias` of each output, on encoded rows."""
        size = int(plan.active.sum()) * self.count_outputs(task)
        weight, bias = self.lay_out(task).to_inputs(theta[:size], plan.active, plan.rows)
        # Rounded, so that the order in which sums were added leaves no trace.
        return to_tensors({"weight": weight.astype(np.float32), "bias": bias.astype(np.float32)})

    def publish(self, state: Message, member: Member) -> Message:
        return {key: state[key] for key in ("model", "plan")} if "model" in state else {}

    def arrive(self, client: Client, welcome: Message) -> Sequence[Phase]:
        self.predictor(client, welcome)
        return []

    def summary(self, state: Message, task: Task) -> dict[str, Any]:
        return summarise(self, task, Fit.of(state)) if self.has_converged(state) else {}

    def summarise_own(self, client: Client, published: Message) -> dict[str, Any]:
        if self.penalty or "plan" not in published:
            return {}
        plan = FitPlan.of(published["plan"])
        if (found := self.observe(client, plan, sent=False).own_estimates) is None:
            return {}
        table = inference.tabulate(inference.name_parameters(self, client.task, plan), found)
        return {"coefficients": [own.plain() for own in table]}

    def notices(self, state: Message, members: Sequence[Member]) -> Iterator[str]:
        if not self.has_converged(state):
            yield "too few clients answered for a fit, so the models predict a constant."
            return
        fit = Fit.of(state)
        if fit.solution is None:
            yield "too few people or sites train for a fit, so its scores are those of a constant."
        if away := [m.name for m in members if m.rows and m.number not in fit.members]:
            yield f"the regression has no row of {listed(away, 30)}, which sent no sums."
        fewest = fewest_to_send(fit.min_count)
        small = [m.name for m in members if m.number in fit.members and m.rows < fewest]
        if small and fit.masked and fit.solution:
            yield (
                f"{listed(small, 30)}: under {fewest} training rows, too few for a sum or an "
                "estimate of their own to be shown. They are in the regression through masked "
                "totals alone."
            )

    def _tell_operator(self, own: LocalRows) -> None:
        client, plan = own.client, own.plan
        taken = len(client.y) - plan.drop * int(client.marks()[0].sum())
        limits = self.find_limits(client.task, plan.drop, client.min_count)
        if not taken:
            client.notice(
                "every row has a missing value, so none is in the regression. Set method.missing = "
                '"indicator", or list the empty column in data.ignore.'
            )
        elif not own.sizes.rows:
            client.notice(
                f"without masks, a regression of {limits.parameters} parameters needs "
                f"{limits.fewest} {self.counted} here, and {client.min_count} or none with each "
                "outcome. So it sends no sums, and only receives."
            )
        elif own.sizes.rows < taken:
            client.notice(
                "some rows are not in the regression: without masks, its sums would show a value "
                f"or a group of rows that under {client.min_count} people here have."
            )


@dataclass
class _Trips:
    """The server's half. Once it has `begun`, every trip must be answered by the same `members`."""

    model: Regression
    federation: Federation
    members: list[Member]
    begun: bool = False
    count: int = 0
    sums: Message = field(default_factory=dict)

    def fit(self, before: Message) -> Message:
        model, task = self.model, self.federation.layouts[0].task
        drop = FitPlan.of(before["plan"]).drop if before else self._choose_dropping(task)
        counts = self._ask("count", {"plan": FitPlan(drop).tensors()})["counts"]
        plan, sizes = self._make_plan(task, drop, counts), Sizes(*counts["sizes"].tolist())
        theta, state = model.start(task, plan), {"plan": plan.tensors()}
        if "start" in before and _is_alike(plan, FitPlan.of(before["plan"])):
            theta = before["start"]["theta"].numpy()
        if not plan.barred[:, -1].all():
            state |= self._minimise(task, plan, sizes, theta)
            theta = state["solution"]["theta"].numpy()
        numbers = [member.number for member in self.members]
        own = {"members": numbers, "trips": self.count, "min_count": self.federation.min_count}
        tensors = model.make_model(task, plan, theta, state.get("extras", {}))
        return state | {"model": tensors, "counts": counts | to_tensors(own)}

    def _choose_dropping(self, task: Task) -> bool:
        if self.model.missing != "auto" or not any(column.gaps for column in task.columns):
            return self.model.missing != "indicator"
        rows, complete, sites, left = self._ask("gaps", {})["counts"]["gaps"].tolist()
        return bool(complete >= (1 - _MOST_DROPPED) * rows and left >= min(sites, FEWEST_SITES))

    def _make_plan(self, task: Task, drop: bool, counts: Tensors) -> FitPlan:
        design, people = self.model.lay_out(task), counts["people"].numpy()
        barred = self.model.find_limits(task, drop, self.federation.min_count).bar(people)
        if counts["all"][2]:
            # A total to which only one or two sites add hides nothing.
            barred[:, -1] |= Sizes(*counts["sizes"].tolist()).sites < FEWEST_SITES
        else:
            barred[:] = False  # Each client has held its own rows to the limits.
            barred[:, -1] = not people[:, -1].any()
        rows = (counts["rows"].numpy() * ~barred[:, :-1] * ~barred[:, -1:]).sum(0).astype(np.int64)
        baseline = task.target.reference
        if baseline is None:
            baseline = int(rows[design.cells : -1].argmax()) if task.outputs > 2 else 0
        scale = float(f"{counts['scale'] / counts['sizes'][0].clamp(min=1):.2g}")
        return FitPlan(drop, barred, rows, design.choose_active(rows), baseline, scale)

    def _minimise(self, task: Task, plan: FitPlan, sizes: Sizes, start: Array) -> Message:
        model, size, first = self.model, len(start), self.count
        slopes = ~model.lay_out(task).are("intercept")[plan.active]
        compared = slopes.repeat(model.count_outputs(task)) & (not model.penalty)

        def evaluate(theta: Array, last: bool) -> Derivatives:
            asked = {"theta": theta}
            if compared.any() and (last or self.count == first):
                asked["compared"] = compared
            if last and model.choose_errors(sizes) != "ordinary":
                asked["sandwich"] = np.ones(())
            message = {"plan": plan.tensors(), "at": to_tensors(asked)}
            sums = self._ask("finish" if last else "step", message)
            if self.count == first + 1:
                # The terms of one or two sites in Q could be solved for their estimates.
                able = sums.get("disagreement", {}).get("estimable", torch.zeros(size)).numpy()
                compared[able[: len(compared)] < min(FEWEST_SITES, max(sizes.sites, 2))] = False
            own = {name: tensor.numpy() for name, tensor in sums["derivatives"].items()}
            hessian = unpack(own["hessian"], size)
            return Derivatives(float(own["loss"]), own["gradient"][:size], hessian)

        solution = minimise(model.make_objective(task, plan, sizes, evaluate), start)
        sizes_only = {key: self.sums["derivatives"][key] for key in ("sizes", "outcomes")}
        return self.sums | {"derivatives": sizes_only, "solution": to_tensors(solution._asdict())}

    def _ask(self, op: str, message: Message) -> Message:
        inbox = self.federation.ask(op, lambda member: message, self.members)
        asked, self.count = len(self.members), self.count + 1
        self.members = [member for member in self.members if member.name in inbox.weights]
        if not self.members or (self.begun and len(self.members) < asked):
            raise _Interrupted
        channels = self.model.uploads(op, self.federation.layouts[0])
        self.begun, self.sums = True, {n: inbox.sum(n) for n in channels if inbox.sum(n)}
        if op in ("step", "finish") and "derivatives" not in self.sums:
            raise InputError(
                "No row is left for the regression, as each has a value that too few people share. "
                "List such columns in data.ignore, or lower data.min_count."
            )
        return self.sums


def _declare(**shapes: tuple[int, ...]) -> Channel:
    zero = torch.zeros((), dtype=torch.float64)
    return Channel({name: zero.expand(shape) for name, shape in shapes.items()}, "sum")


def _is_alike(one: FitPlan, other: FitPlan) -> bool:
    return one.baseline == other.baseline and np.array_equal(one.active, other.active)
