"""A model for a client that never took part, beside the best that its few rows give alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from unalike.config.experiment import Experiment, MethodSettings
from unalike.core.client import Client
from unalike.core.errors import InputError, listed, quoted
from unalike.core.metrics import Array, metric_for
from unalike.data.encoding.encoding import Encoding
from unalike.data.rows import Rows
from unalike.engine.plan import Plan
from unalike.models.factory import label
from unalike.study.evaluation.paired import Sample
from unalike.study.evaluation.results import compared
from unalike.study.evaluation.summaries import weighted
from unalike.study.onboarding.adaptation import Adaptation, NewcomerRows, Start
from unalike.study.onboarding.warm_start import WarmStarts
from unalike.study.progress import Progress
from unalike.training import inference


@dataclass(frozen=True)
class Adapted:
    """`predicted` is for the test rows, as is `unadapted`, from before the `course` of training."""

    adaptation: Adaptation
    client: Client
    course: dict[str, Any]
    predicted: Array
    unadapted: Array


@dataclass(frozen=True)
class Newcomer:
    """`methods` has its model under each method, by label."""

    few: NewcomerRows
    tests: Sample
    methods: dict[str, Adapted]
    alone: Adapted

    @property
    def chosen(self) -> Adapted:
        return min(self.methods.values(), key=lambda own: own.adaptation.best.error)


class Onboarding:
    """`experiments` stand in for those of `welcomes`, and a newcomer has their first model.

    Unless it `keeps_model`, training alone may also use a linear one, as suits few rows.
    """

    def __init__(
        self,
        welcomes: WarmStarts,
        experiments: Sequence[Experiment],
        objects: Mapping[str, Any],
        progress: Progress,
        keeps_model: bool = False,
    ) -> None:
        self._encoding, self._progress = welcomes.encoding, progress
        self._starts, self._refusals = list[Start](), list[InputError]()
        task = welcomes.encoding.task
        self._metric = metric_for(experiments[0].metric, task)
        for place in welcomes.offered:
            own = _with_model(experiments[place], experiments[place].model.names[0])
            try:
                self._starts.append(welcomes.start(place, Plan(own, task, objects)))
            except InputError as error:
                self._refuse(own, error)
        if not welcomes.offered:
            raise InputError(
                f"Nothing that a newcomer can start from is left by "
                f"{listed(own.method.label for own in experiments)}. Train a method that shares "
                'weights, such as "fedavg" or "pfedes".'
            )
        # Alone gets each method's model, and the one that the comparison tuned for it.
        lone = [start.plan.experiment for start in self._starts]
        lone += [own for own in experiments if own.method.name == "alone"]
        if task.form is None and not keeps_model:
            lone.append(_with_model(experiments[0], "linear"))
        distinct = {(own.model.names[0], repr(own.model.hidden)): own for own in reversed(lone)}
        self._lone: list[Start] = []
        for (model, _), own in distinct.items():
            own = _with_model(own, model).but(method=MethodSettings(name="alone"))
            try:
                plan = Plan(own, task, objects)
                self._lone.append(Start(plan, plan.functional_model(model)))
            except InputError as error:
                # A model may take only what its method's extractor gives.
                unfit = InputError(f"There is no model to train alone, for comparison: {error}")
        if not (self._starts and self._lone):
            raise unfit if self._starts else self._refusals[0]

    def receive(self, rows: Rows, number: int) -> Newcomer:
        """The client `number` learns from its training and validation rows."""
        name, encoding = rows.names[number], self._encoding
        spans = [rows.span(number, split) for split in ("train", "validation")]
        x, y = (torch.cat([column[span] for span in spans]) for column in (rows.x, rows.y))
        if encoding.classes:
            x, y = x[y >= 0], y[y >= 0]  # No model has an output for the rest.
        few = NewcomerRows(name, x, y, rows.contexts.of(name, 0) if rows.contexts else {}, encoding)
        tests = rows.span(number, "test")
        methods = {
            own.start.plan.experiment.method.label: _finished(own, rows.x[tests], encoding)
            for own in self._adaptations(few)
        }
        if not methods:
            raise self._refusals[0]
        for refusal in self._refusals:
            self._progress.notice(str(refusal))
        best = min((Adaptation(start, few) for start in self._lone), key=lambda own: own.best.error)
        alone = _finished(best, rows.x[tests], encoding)
        sample = Sample.of(rows, inference.targets(rows.y, encoding), number)
        return Newcomer(few, sample, methods, alone)

    def figures(self, newcomers: Sequence[Newcomer]) -> dict[str, Any]:
        """`clients` and `summary` for the chosen models, and a summary for each of `methods`."""
        metric, tests = self._metric, [own.tests.y for own in newcomers]
        samples = [own.tests for own in newcomers]
        alone = {"alone": [own.alone.predicted for own in newcomers]}

        def judged(models: Sequence[Adapted]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
            scores, summary = compared(metric, [own.predicted for own in models], alone, samples)
            before = [metric.score(own.unadapted, y) for own, y in zip(models, tests)]
            scores = [own | {"unadapted": score} for own, score in zip(scores, before)]
            return scores, summary | {"unadapted": weighted(before, list(map(len, tests)))}

        scores, summary = judged([own.chosen for own in newcomers])
        clients = {}
        for own, score in zip(newcomers, scores):
            y, chosen = inference.targets(own.few.y, self._encoding), own.chosen
            clients[own.few.name] = {
                "rows": {"train": len(y), "validation": 0, "test": len(own.tests.y)},
                **score,
                **chosen.course,
                "cross_validated": {
                    "score": metric.score(chosen.adaptation.best.predicted, y),
                    "alone": metric.score(own.alone.adaptation.best.predicted, y),
                },
                "alone_training": own.alone.course,
                "methods": {
                    n: metric.score(a.predicted, own.tests.y) for n, a in own.methods.items()
                },
            }
        methods = {
            name: judged([own.methods[name] for own in newcomers])[1]
            for name in newcomers[0].methods
            if all(name in own.methods for own in newcomers)
        }
        return {"clients": clients, "summary": summary, "methods": methods}

    def _adaptations(self, few: NewcomerRows) -> Iterator[Adaptation]:
        for start in self._starts:
            try:
                yield Adaptation(start, few)
            except InputError as error:
                self._refuse(start.plan.experiment, error)

    def _refuse(self, experiment: Experiment, reason: InputError) -> None:
        method = quoted(experiment.method.label)
        self._refusals.append(InputError(f"The method {method} cannot take a newcomer: {reason}"))


def _with_model(experiment: Experiment, model: str) -> Experiment:
    hidden = None if model == "linear" else experiment.model.hidden
    return experiment.but(model={"name": model, "hidden": hidden})


def _finished(adaptation: Adaptation, tests: torch.Tensor, encoding: Encoding) -> Adapted:
    (client, training), plan = adaptation.finish(), adaptation.start.plan
    functional_model = adaptation.start.functional_model

    def predicted(own: Client) -> Array:
        scores = inference.exact_outputs(functional_model, own.weights, tests, plan.device(0))
        return inference.predictions(scores, encoding)

    course = {"method": plan.experiment.method.label, "model": label(functional_model.layout.model)}
    unadapted = predicted(adaptation.arrival()[0])
    return Adapted(adaptation, client, course | training, predicted(client), unadapted)
