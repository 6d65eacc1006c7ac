"""The coordinator's `results.json`, from the scores that sites have let leave."""

from collections.abc import Mapping
from dataclasses import replace

from unalike.core.baselines import Baseline, baseline_of
from unalike.core.metrics import Metric
from unalike.core.results import ClientScores, Evidence, Results, Scores, Section
from unalike.deploy.protocol.scores import SharedScore, SharedScores
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.journal import Journal
from unalike.engine.transport import Census
from unalike.models.factory import label
from unalike.study.evaluation.results import assemble, with_traffic
from unalike.study.evaluation.scores import client_scores, summarise
from unalike.study.trainings import Leaderboard, TrainedMethod


def gather_results(
    directory: RunDirectory,
    metric: Metric,
    census: Census,
    leaderboard: Leaderboard,
    closed: Mapping[str, SharedScores | None],
) -> Results:
    """`closed` has each site that was reached at the end, with None if it kept its scores."""
    nothing, among = SharedScores(final=SharedScore(), test=0), len(census.names)
    shared = {name: closed.get(name) or nothing for name in census.names}

    def scores_of(score: SharedScore) -> ClientScores:
        return client_scores(score.score, score.alone, None, score.to_gain(metric), among)

    def sum_up(trained: TrainedMethod, clients: Mapping[str, ClientScores]) -> Scores:
        scores = summarise(metric, clients, [own.test for own in shared.values()], among)
        models = [label(trained.experiment.model.of(*own)) for own in enumerate(census.names)]
        return with_traffic(scores, census, replace(trained, models=models))

    def by_itself(trained: TrainedMethod) -> Scores:
        said = {n: own.methods.get(trained.name) if own.test else None for n, own in shared.items()}
        return sum_up(
            trained, {name: scores_of(own or SharedScore()) for name, own in said.items()}
        )

    clients = {}
    for name, own in shared.items():
        client = scores_of(own.final if own.test else SharedScore()).but(digest=own.digest)
        if own.evidence:
            figures = scores_of(own.evidence).plain()
            client = client.but(evidence=Evidence(**figures, method=leaderboard.best_federated))
        if own.choice and own.choice.keys() <= leaderboard.offered.keys():
            client = client.but(choice=own.choice)
        clients[name] = client
    scores = sum_up(leaderboard.leader, clients)
    clients = {
        name: own.but(rows=own.rows | {"test": shared[name].test}) if closed.get(name) else own
        for name, own in scores.clients.items()
    }
    return assemble(
        metric,
        directory,
        leaderboard,
        leaderboard.leader,
        scores.but(clients=clients),
        by_itself,
        groups=[],
        baselines={n: own.summary for n, own in leaderboard.baselines.items() if n in [*Baseline]},
        sites=among,
        withheld=[name for name, own in closed.items() if own is None],
        left={name: _departure(name, leaderboard) for name in census.names if name not in closed},
    )


def _departure(name: str, leaderboard: Leaderboard) -> Section:
    """Of a site that was gone at the end: its last round, and whether a model has its updates."""
    last, in_model = None, False
    for own in (*leaderboard.offered.values(), leaderboard.leader):
        rounds = [line["round"] for line in Journal.open(own.job.log) if name in line["answered"]]
        if rounds and not baseline_of(own.name):
            last = {"method": own.name, "round": rounds[-1]}
            in_model |= rounds[0] <= own.summary.kept_round
    return {"last_update": last, "in_model": in_model}
