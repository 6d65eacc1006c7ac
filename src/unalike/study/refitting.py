"""A judged method, trained once more on all rows. Its scores stay those of the judging."""

from dataclasses import replace

from unalike.engine.executors.trial_pool import TrialJob
from unalike.engine.server.rounds import StoppingRule
from unalike.study.trainings import TrainedMethod, TrainingRunner

# What a summary says of the judged training, whatever becomes of the refit.
_OF_THE_JUDGING = {
    *("rounds", "kept_round", "own_rounds", "validation", "clock"),
    *("improving", "unstable", "collapsed", "out_of_time"),
}


def refit(judged: TrainedMethod, trainings: TrainingRunner) -> TrainedMethod:
    """`judged` with its `refit`, if its settings ask for one and any rows were held out."""
    experiment, summary, census = judged.experiment, judged.summary, trainings.backend.census
    sound = summary.kept_round and not (summary.diverged or summary.collapsed)
    if not (experiment.refits and sound and (census.validation.any() or census.test.any())):
        return judged
    before = judged.job.training(trainings.backend)
    start = before.coordinator.plan.method.start_refit(before.state(summary.kept_round))
    rule = StoppingRule.of(experiment, False) if start else StoppingRule(summary.kept_round)
    folder = trainings.folder(f"refit-{judged.job.folder.name}")
    job = TrialJob(experiment, folder, folder / "rounds.jsonl", rule, all_rows=True, start=start)
    again = trainings.finish(replace(job, weights=judged.job.weights), None)
    if again.summary.diverged:
        trainings.progress.notice(
            f"On all rows, the numbers of {judged.name} became NaN or infinite. So its models stay "
            "those that were judged, from the training rows alone."
        )
        return judged
    course = {
        "rounds": again.summary.rounds,
        "bytes_up": sum(up for _, up, _ in again.traffic.values()),
        "bytes_down": sum(down for _, _, down in again.traffic.values()),
    }
    kept = {key: own for key, own in summary.plain().items() if key in _OF_THE_JUDGING}
    return replace(judged, summary=again.summary.but(**kept, refit=course), refit=again)
