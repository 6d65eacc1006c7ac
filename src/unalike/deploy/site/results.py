"""A site's end of a run: its models and predictions, its choice, and its own results."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from unalike.core.baselines import ALONE
from unalike.core.errors import InputError
from unalike.core.messages import Message, decode
from unalike.core.registry import learner_of
from unalike.core.results import ClientScores, Figures, TrainingSummary
from unalike.data.agreement.questions import unpack
from unalike.deploy.protocol.tasks import Choose, Close, Closed, Score, Shared, Trained
from unalike.deploy.site.consent import Consent
from unalike.engine.client.record_privacy import budget_file
from unalike.engine.executors.trial_pool import TrialJob
from unalike.engine.requests import ClientReply
from unalike.engine.server.stopping import StoppingRule
from unalike.engine.simulation.backend import SimulationBackend
from unalike.engine.storage import models
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.files import flush, json_line, read_json, replace_file, write_json
from unalike.engine.storage.state_store import file_content, read_file
from unalike.models.factory import label
from unalike.study.context import SimulationContext
from unalike.study.delivery import deliver_models, places_of_alone
from unalike.study.evaluation.blending import BlendClient
from unalike.study.evaluation.paired import BLOCKS, Sample
from unalike.study.evaluation.results import build_results, score_method
from unalike.study.evaluation.scores import gain_in
from unalike.study.evaluation.verdict import judge
from unalike.study.flow import write_results
from unalike.study.guarantee import spend_of
from unalike.study.progress import Progress
from unalike.study.trainings import Leaderboard, TrainedMethod, Trainings
from unalike.study.tuning.spaces import search_spaces
from unalike.study.tuning.tuner import choose_settings


class SiteResults:
    def __init__(
        self,
        directory: RunDirectory,
        consent: Consent,
        context: SimulationContext,
        progress: Progress,
    ) -> None:
        self._directory, self._consent, self._context = directory, consent, context
        self._progress = progress
        self.budgets = directory.path / "privacy" / consent.offer.run

    def folder(self, role: str) -> Path:
        return self._directory.work / "joined" / role

    def keep(self, role: str, outcome: ClientReply) -> None:
        """A second delivery, which stores no model, is from the round that all sites keep."""
        folder, predicted = self.folder(role), decode(outcome.content)["predicted"]
        if outcome.stored:
            write_json(folder / "stored.json", outcome.stored)
        else:
            predicted = self._predicted(role) | {"validation": predicted["validation"]}
        replace_file(folder / "predicted.safetensors", file_content({"predicted": predicted}))

    def choose(self, task: Choose) -> Message:
        context, y = self._context, self._context.labels[self._context.rows.span(0, "validation")]
        predicted = [self._predicted(role)["validation"].numpy() for role in task.offered.values()]
        untrained = [] if context.census.train[0] else places_of_alone(task.offered)
        chooser = BlendClient(predicted, y, untrained, silent=not context.disclosed.validation[0])
        return chooser.answer(task.op, task.terms, context.experiment.compare.blend)

    def close(self, task: Close, logs: Message) -> Closed:
        directory, context = self._directory, self._context
        trained = {
            role: self._finished(role, own, unpack(logs[role]))
            for role, own in task.trained.items()
        }

        def named(roles: Mapping[str, str]) -> dict[str, TrainedMethod]:
            return {name: trained[role] for name, role in roles.items()}

        leader, baselines = trained[task.leader], named(task.baselines)
        if self._trains_alone_by_itself(baselines.get(ALONE)):
            baselines |= self._alone(leader)
        leaderboard = Leaderboard(
            leader,
            baselines,
            named(task.offered),
            named(task.contenders),
            task.trials,
            task.best_federated,
        )
        if leader.job.log != directory.rounds:
            replace_file(directory.rounds, leader.job.log.read_bytes())
        delivered, blends = deliver_models(context, directory, leaderboard, self._store, task.terms)
        results = build_results(context, directory, leaderboard, delivered, blends, task.sites)
        results = results.but(
            site=self._consent.name,
            sites=task.sites,
            encoding=dict.fromkeys(results.encoding or ()),
        )
        write_results(context, directory, judge(context, results, self._progress, tuned=False))
        if not self._consent.shares_scores:
            return Closed(shared=None)
        return Closed(shared=self._shared(results.clients[self._consent.name], leaderboard, blends))

    def _trains_alone_by_itself(self, led: TrainedMethod | None) -> bool:
        """The coordinator leads training alone too, so a site that is away misses rounds of it."""
        if not self._consent.validates:
            return ALONE in self._context.experiment.baselines
        done = led.traffic[self._consent.name][0] if led else 0
        return bool(led and self._context.census.train[0] and done < led.summary.rounds)

    def _predicted(self, role: str) -> dict[str, Any]:
        if not (path := self.folder(role) / "predicted.safetensors").exists():
            raise InputError(f"{path} is missing. Restore it, or join another run.")
        return read_file(path)["predicted"]

    def _finished(self, role: str, own: Trained, lines: list[dict[str, Any]]) -> TrainedMethod:
        name, predicted = self._consent.name, self._predicted(role)
        experiment = self._consent.training(own.settings, own.model, self._context.task)
        log, model = self._directory.path / own.log, label(experiment.model.of(0, name))
        log.parent.mkdir(exist_ok=True)
        replace_file(log, b"".join(map(json_line, with_kept(self.folder(role), lines))))
        privacy, budget = own.privacy, experiment.uplink.privacy
        if privacy and budget and budget.level == "record":
            spend = spend_of(budget_file(self.budgets, 0), budget)
            privacy = privacy | {"epsilon": spend["epsilon"], "clients": {name: spend}}
            privacy |= {"delta": budget.delta, "budget": budget.epsilon}
        return TrainedMethod(
            TrialJob(experiment, self.folder(role), log, StoppingRule(0)),
            TrainingSummary.model_validate(own.course | {"model": [model]}),
            models=[model],
            predicted=[predicted["test"].numpy()],
            validated=[predicted["validation"].numpy()],
            stored=[{}],
            traffic={name: own.traffic},
            merit=(),
            privacy=privacy,
            alarms=[predicted["alarms"].tolist()] if "alarms" in predicted else (),
        )

    def _store(self, trained: TrainedMethod, folder: Path) -> TrainedMethod:
        entry = read_json(trained.job.folder / "stored.json")
        for file in (entry[key] for key in ("common", "own") if key in entry):
            shutil.copyfile(trained.job.folder / "models" / file, folder / file)
            flush([folder / file])
        models.read(folder, entry)  # Raises unless the copy has the model's digest.
        return replace(trained, stored=[entry])

    def _alone(self, leader: TrainedMethod) -> dict[str, TrainedMethod]:
        """With no word to anyone, so it chooses its own settings."""
        context, runtime, found = self._context, self._context.runtime, {}
        trainings = Trainings(self._directory, SimulationBackend(runtime, runtime), self._progress)
        parts = [*map(context.baseline, context.parts(ALONE)), context.control(leader.experiment)]
        for own in filter(None, parts):
            name = own.method.label
            if (
                not learner_of(name)
                and not learner_of(leader.name)
                and (self._consent.model or own.model.name)
            ):
                own = own.but(model={"name": leader.experiment.model.of(0, self._consent.name)})
            spaces = search_spaces(own, context.task, context.check)
            found[name] = trainings.train_baseline(choose_settings(spaces, trainings), leader)
        return found

    def _shared(
        self, entry: ClientScores, leaderboard: Leaderboard, baselines: Mapping[str, TrainedMethod]
    ) -> Shared:
        rows = self._context.rows
        test, span = Sample.of(rows, self._context.labels, 0), rows.span(0, "test")
        choice = (entry.choice or None) if self._context.disclosed.validation[0] else None
        if rows.count_people(span) < rows.min_count:
            return Shared(final=Score(), test=0, digest=entry.digest, choice=choice)
        least = min(rows.count_people(span, test.blocks == block) for block in range(BLOCKS))

        def score(figures: Figures) -> Score:
            if (gain := gain_in(figures)) is None:
                return Score(score=figures.score, alone=entry.alone)
            return Score(
                score=figures.score,
                alone=entry.alone,
                gain=gain.value,
                variance=gain.variance,
                degrees=gain.degrees,
                doubt=gain.adjustment,
                blocks=list(gain.blocks) if gain.blocks and least >= rows.min_count else None,
            )

        def by_itself(trained: TrainedMethod) -> Score:
            return score(
                score_method(self._context, trained, baselines).clients[self._consent.name]
            )

        return Shared(
            final=score(entry),
            evidence=score(entry.evidence) if choice and entry.evidence else None,
            test=len(test.y),
            digest=entry.digest,
            choice=choice,
            methods={name: by_itself(own) for name, own in leaderboard.contenders.items()},
        )


def with_kept(folder: Path, lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The lines of a site's log, with its own scores of each period."""
    paths = [folder / f"periods.{line['round']}.json" for line in lines]
    return [
        line | {"periods": read_json(path)} if path.exists() else line
        for line, path in zip(lines, paths)
    ]
