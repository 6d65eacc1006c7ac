"""A model for a client that never took part, beside the best that its few rows give alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from unalike.config.experiment import Experiment, MethodSettings
from unalike.core.baselines import ALONE
from unalike.core.client import Client
from unalike.core.errors import InputError, listed, quoted
from unalike.core.metrics import Array
from unalike.core.results import Figures, Scores, Section
from unalike.data.encoding.encoding import Encoding
from unalike.data.rows import Rows
from unalike.engine.plan import make_plan
from unalike.models.factory import label
from unalike.study.evaluation.paired import Sample
from unalike.study.evaluation.scores import score_predictions, weighted
from unalike.study.onboarding.adaptation import Adaptation, NewcomerRows, Start
from unalike.study.onboarding.warm_start import WarmStarts
from unalike.study.progress import Progress
from unalike.training import inference


@dataclass(frozen=True)
class Adapted:
    """`predicted` is for the test rows, as is `unadapted`, from before its `training`."""

    adaptation: Adaptation
    client: Client
    training: Section
    predicted: Array
    unadapted: Array


@dataclass(frozen=True)
class Newcomer:
    """`methods` has its model under each method, by label."""

    rows: NewcomerRows
    tests: Sample
    methods: dict[str, Adapted]
    alone: Adapted

    @property
    def chosen(self) -> Adapted:
        return min(self.methods.values(), key=lambda own: own.adaptation.best.error)


@dataclass(frozen=True)
class Onboarding:
    """The `starts` that a run left, models to train `alone`, and why other methods do not serve."""

    encoding: Encoding
    starts: list[Start]
    alone: list[Start]
    refusals: list[InputError]

    @classmethod
    def load(
        cls,
        warm_starts: WarmStarts,
        experiments: Sequence[Experiment],
        objects: Mapping[str, Any],
        keeps_model: bool = False,
    ) -> Self:
        """`experiments` stand in for the stored ones, and a newcomer has their first model.

        Unless it `keeps_model`, training alone may also use a linear one, as suits few rows.
        """
        if not any(warm_starts.models):
            raise InputError(
                f"Nothing that a newcomer can start from is left by "
                f"{listed(own.method.label for own in experiments)}. Train a method that shares "
                'weights, such as "fedavg" or "pfedes".'
            )
        task, starts, alone, refusals = warm_starts.encoding.task, [], [], []
        for experiment, models in zip(experiments, warm_starts.models):
            try:
                if models:
                    own = _with_model(experiment, experiment.model.names[0])
                    starts.append(warm_starts.read_start(models, make_plan(own, task, objects)))
            except InputError as error:
                refusals.append(_refusal(experiment, error))
        if not starts:
            raise refusals[0]
        # Alone gets each method's model, and the one that the comparison tuned for it.
        lone = [start.plan.experiment for start in starts]
        lone += [own for own in experiments if own.method.name == ALONE]
        if task.form is None and not keeps_model:
            lone.append(_with_model(experiments[0], "linear"))
        distinct = {(own.model.names[0], repr(own.model.hidden)): own for own in reversed(lone)}
        for (model, _), own in distinct.items():
            own = _with_model(own, model).but(method=MethodSettings(name=ALONE.value))
            try:
                plan = make_plan(own, task, objects)
                alone.append(Start(plan, plan.functional_model(model)))
            except InputError as error:
                # A model may take only what its method's extractor gives.
                unfit = InputError(f"There is no model to train alone, for comparison: {error}")
        if not alone:
            raise unfit
        return cls(warm_starts.encoding, starts, alone, refusals)

    def receive(self, rows: Rows, number: int, progress: Progress) -> Newcomer:
        """The client `number` learns from its training and validation rows."""
        name, encoding = rows.names[number], self.encoding
        spans = [rows.span(number, split) for split in ("train", "validation")]
        x, y = (torch.cat([column[span] for span in spans]) for column in (rows.x, rows.y))
        if encoding.classes:
            x, y = x[y >= 0], y[y >= 0]  # No model has an output for the rest.
        few = NewcomerRows(name, x, y, rows.contexts.of(name, 0) if rows.contexts else {}, encoding)
        tests, methods, refusals = rows.x[rows.span(number, "test")], {}, [*self.refusals]
        for start in self.starts:
            try:
                methods[start.plan.experiment.method.label] = _adapt(Adaptation(start, few), tests)
            except InputError as error:
                refusals.append(_refusal(start.plan.experiment, error))
        if not methods:
            raise refusals[0]
        for refusal in refusals:
            progress.notice(str(refusal))
        best = min((Adaptation(start, few) for start in self.alone), key=lambda own: own.best.error)
        sample = Sample.of(rows, inference.decode_targets(rows.y, encoding), number)
        return Newcomer(few, sample, methods, _adapt(best, tests))

    def score(self, newcomers: Sequence[Newcomer]) -> Scores:
        """Those of the chosen models, and a summary for each method."""
        metric, tests = self.starts[0].plan.metric, {own.rows.name: own.tests for own in newcomers}
        alone: dict[str, list[Array]] = {ALONE: [own.alone.predicted for own in newcomers]}

        def score_all(models: Sequence[Adapted]) -> Scores:
            scores = score_predictions(metric, [own.predicted for own in models], alone, tests)
            before = [metric.score(own.unadapted, t.y) for own, t in zip(models, tests.values())]
            overall = weighted(before, [len(test.y) for test in tests.values()])
            return scores.but(summary=scores.summary.but(unadapted=overall))

        scores, clients = score_all([own.chosen for own in newcomers]), {}
        for own in newcomers:
            y, chosen = inference.decode_targets(own.rows.y, self.encoding), own.chosen
            cross_validated = Figures(
                score=metric.score(chosen.adaptation.best.predicted, y),
                alone=metric.score(own.alone.adaptation.best.predicted, y),
            )
            clients[own.rows.name] = scores.clients[own.rows.name].but(
                rows={"train": len(y), "validation": 0, "test": len(own.tests.y)},
                unadapted=metric.score(chosen.unadapted, own.tests.y),
                **chosen.training,
                cross_validated=cross_validated.plain(),
                alone_training=own.alone.training,
                methods={n: metric.score(a.predicted, own.tests.y) for n, a in own.methods.items()},
            )
        methods = {
            name: score_all([own.methods[name] for own in newcomers]).summary
            for name in newcomers[0].methods
            if all(name in own.methods for own in newcomers)
        }
        return Scores(clients=clients, summary=scores.summary, methods=methods)


def _refusal(experiment: Experiment, reason: InputError) -> InputError:
    method = quoted(experiment.method.label)
    return InputError(f"The method {method} cannot take a newcomer: {reason}")


def _with_model(experiment: Experiment, model: str) -> Experiment:
    hidden = None if model == "linear" else experiment.model.hidden
    return experiment.but(model={"name": model, "hidden": hidden})


def _adapt(adaptation: Adaptation, tests: torch.Tensor) -> Adapted:
    (client, training), plan = adaptation.finish(), adaptation.start.plan
    model = adaptation.start.functional_model

    def predict(own: Client) -> Array:
        scores = inference.score_rows_exactly(model, own.weights, tests, plan.device(0))
        return inference.decode_scores(scores, adaptation.rows.encoding)

    named = {"method": plan.experiment.method.label, "model": label(model.layout.model)}
    unadapted = predict(adaptation.arrival()[0])
    return Adapted(adaptation, client, named | training, predict(client), unadapted)
