"""The steps that an update adds to a run, in a simulation, at a coordinator and at a site."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from unalike.config.experiment import Experiment
from unalike.core.errors import InputError, listed
from unalike.core.results import Lineage, UpdateSummary
from unalike.data.mapping.tables import UnknownClient
from unalike.data.prepare import list_clients, prepare
from unalike.data.prepared import PreparedData
from unalike.data.splitting.history import RowHistory
from unalike.engine.client.record_privacy import budget_file
from unalike.engine.storage.directory import RunDirectory
from unalike.study.context import LocalContext, RunContext
from unalike.study.trainings import Leaderboard, TrainedMethod, TrainingRunner
from unalike.study.updating.budgets import COHORT, carry_budgets
from unalike.study.updating.earlier import EarlierRun, without_clients
from unalike.study.updating.keeping import keep_better
from unalike.study.updating.starts import EarlierWeights, WarmRunner

OMITTED = "omitted"
"""How a client has withdrawn that is no longer in the data, or among those invited."""


@dataclass(frozen=True)
class Update:
    """`gone` says how each client has withdrawn whose rows the earlier models hold. With any, the
    update starts `afresh`: it uses no earlier weights, model or split. Otherwise a simulation's
    rows follow the `history`."""

    earlier: EarlierRun
    afresh: bool
    gone: Mapping[str, str] = field(default_factory=dict)
    history: RowHistory | None = None

    def settle(self, experiment: Experiment, here: Sequence[str]) -> Experiment:
        """The settings, without what they say of those that are gone."""
        return without_clients(experiment, self.gone.keys() - set(here))

    def begin(
        self, context: RunContext, trainings: TrainingRunner, warm: bool = True
    ) -> TrainingRunner:
        """Where the server is: carry on the budgets that are kept here, and return a runner that
        tries the earlier weights, if it may be `warm`."""
        if self.history:
            self.history.write(trainings.directory.earlier_history)
        if self.gone:
            trainings.progress.notice(
                f"The earlier models hold rows of {listed(self.gone)}, who withdrew or are no "
                "longer here. So this update starts from nothing, and uses none of those models."
            )
        if privacy := context.experiment.uplink.privacy:
            folder = trainings.folder("method")
            files = {COHORT: folder / "spend.json"}
            if privacy.level == "record":
                names = [] if context.real else context.census.names
                files = {name: budget_file(folder / "spend", n) for n, name in enumerate(names)}
            carry_budgets(self.earlier, privacy, files)
        if self.afresh or not warm:
            return trainings
        return WarmRunner(**vars(trainings), weights=EarlierWeights(self.earlier, context))

    def trace(self, sites: Sequence[str]) -> Lineage:
        """That of a simulation or a coordinator, with these sites in this update."""
        before, here = self.earlier.lineage, set(sites)
        withdrawn = {name: how for name, how in before.withdrawn.items() if name not in here}
        return Lineage(
            update=before.update + 1,
            sites=list(dict.fromkeys([*([] if self.afresh else before.sites), *sites])),
            withdrawn=withdrawn | {n: how for n, how in self.gone.items() if n not in here},
            earlier=[*before.earlier, before.sites],
        )

    def choose(
        self,
        context: LocalContext,
        directory: RunDirectory,
        leaderboard: Leaderboard,
        delivered: TrainedMethod,
        lineage: Lineage,
    ) -> tuple[TrainedMethod, UpdateSummary]:
        """Where the rows are: what each client ends with."""
        if self.afresh:
            return delivered, UpdateSummary(afresh=True)
        delivered, clients = keep_better(
            context, directory.models, leaderboard, delivered, self.earlier, lineage.update
        )
        return delivered, UpdateSummary(afresh=False, clients=clients)


def read_update(
    earlier: EarlierRun, experiment: Experiment, given: object
) -> tuple[Update, Experiment]:
    """For a simulation: the update, and its settings."""
    history = earlier.read_history(lambda: _prepare_again(earlier))
    names = None
    while names is None:
        try:
            names = list_clients(experiment.data, experiment.seed, given)
        except UnknownClient as unknown:
            # The table of a client that is gone is no slip of the hand.
            if len(history.list_gone([unknown.client])) == len(history.names):
                raise
            experiment = without_clients(experiment, [unknown.client])
    if gone := history.list_gone(names):
        update = Update(earlier, True, dict.fromkeys(gone, OMITTED))
        return update, update.settle(experiment, names)
    return Update(earlier, False, history=history), experiment


def _prepare_again(earlier: EarlierRun) -> PreparedData:
    experiment = earlier.experiment
    data = prepare(experiment.data, experiment.seed, None, getattr(torch, experiment.train.dtype))
    if data.fingerprint != earlier.directory.read_manifest()["fingerprints"]["data"]:
        raise InputError("The data has changed.")
    return data
