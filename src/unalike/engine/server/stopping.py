"""Which round to keep, and when to stop. Both look at validation rows alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from unalike.config.experiment import Experiment
from unalike.core.metrics import Metric, RoundScore, improves, is_clearly_better
from unalike.core.registry import learner_of
from unalike.core.task import Task
from unalike.engine.plan import BLIND_ROUNDS
from unalike.engine.server.coordinator import Validation
from unalike.engine.storage.state_store import StateStore

_MOST_ROUNDS = 200
_PATIENCE = 10
_NOTICEABLE = 1e-3
# A collapse multiplies the loss by the first, and leaves under the second share of the score.
_RISE, _LEFT = 2, 0.75


def merit(validation: Validation, metric: Metric) -> tuple[float, float, float]:
    """Higher is better. The loss settles ties, and stands in where no score is defined."""
    score = -math.inf if validation.score is None else metric.sign * validation.score
    fit = -math.inf if validation.loss is None else -validation.loss
    first, second = (fit, score) if metric.rank_based else (score, fit)
    return -validation.failed, first, second


def raised(record: Validation, new: Validation, metric: Metric) -> Validation:
    """`record`, with the score or the loss replaced where `new` is noticeably better."""

    def better(old: float | None, value: float | None, sign: int) -> float | None:
        if old is None or value is None:
            return value if old is None else old
        return value if sign * (value - old) > _NOTICEABLE * abs(old) else old

    score, loss = better(record.score, new.score, metric.sign), better(record.loss, new.loss, -1)
    return Validation(None if metric.rank_based else score, loss, min(record.failed, new.failed))


def has_collapsed(new: Validation, peak: Validation, metric: Metric, task: Task) -> bool:
    """Whether much of what was learnt is lost. Overfitting raises the loss, but keeps the score."""
    if new.loss is None or peak.loss is None:
        return peak.loss is not None and new.failed > 0
    if metric.higher_is_better and new.score is not None and peak.score is not None:
        return new.loss > _RISE * peak.loss and new.score < _LEFT * peak.score
    # An error near zero doubles by chance, so it must also come near a constant prediction's.
    constant = math.log(task.classes) if task.classes else 0.5
    return new.loss > max(_RISE * peak.loss, _LEFT * constant)


@dataclass
class OwnRounds:
    """Each client's own best round, where the server can read its validation sums.

    Keys are client numbers, as text for JSON's sake. `best` ends with the version of the state.
    """

    best: dict[str, list[float]] = field(default_factory=dict)
    common: dict[str, RoundScore] = field(default_factory=dict)

    def note(self, scores: Mapping[int, RoundScore], kept: bool, store: StateStore) -> bool:
        """Take in a round, which may be the new common one. Returns whether any client improved."""
        improved = False
        for number, score in scores.items():
            if improves(score, self.best.get(str(number))):
                self.best[str(number)], improved = [*score, store.version(number)], True
        if kept:
            self.common = {str(number): score for number, score in scores.items()}
        return improved

    @property
    def versions(self) -> set[tuple[int, int]]:
        """The states that must not be deleted."""
        return {(int(key), int(best[3])) for key, best in self.best.items()}

    @property
    def departures(self) -> dict[int, int]:
        """The version to keep, for each client that does not keep the common round's."""
        return {
            int(key): int(best[3])
            for key, best in self.best.items()
            if is_clearly_better(best, self.common.get(key))
        }


@dataclass(frozen=True)
class StoppingRule:
    """At most `rounds`. With `patience`, fewer once validation has stalled.

    With `awaits_each`, clients that keep rounds of their own must each have stalled too. No round
    starts after `seconds`. In a `diagnosed` training, the log gets what the report draws. In a
    `followed` one, it gets the score on each period's test rows.
    """

    rounds: int
    patience: int | None = None
    awaits_each: bool = False
    seconds: float | None = None
    diagnosed: bool = False
    followed: bool = False

    @classmethod
    def of(cls, experiment: Experiment, validated: bool) -> "StoppingRule":
        if (learner := learner_of(experiment.method.name)) and learner.rounds:
            return cls(learner.rounds)
        if experiment.data.periods is not None:
            return cls(experiment.data.periods.all_rounds)
        if experiment.rounds is not None:
            return cls(experiment.rounds)
        if not validated or not experiment.schedule.evaluate_every or _is_fixed(experiment):
            return cls(BLIND_ROUNDS)
        return replace(cls.patient(experiment), awaits_each=True)

    @classmethod
    def patient(cls, experiment: Experiment) -> "StoppingRule":
        learner = learner_of(experiment.method.name)
        if _is_fixed(experiment) or (learner and learner.rounds):
            return cls.of(experiment, False)
        # A client that is sampled less often needs more rounds for the same training.
        stretch = min(1 / experiment.schedule.fraction, 5)
        usual = (learner and learner.patience) or _PATIENCE
        patience = max(round(usual * stretch), 3 * experiment.schedule.evaluate_every)
        return cls(round(_MOST_ROUNDS * stretch), patience)

    def end(self, improved: int) -> int:
        """The last round, as things stand when validation last improved in round `improved`."""
        if self.patience is None:
            return self.rounds
        return min(self.rounds, improved + max(self.patience, improved // 3))


def _is_fixed(experiment: Experiment) -> bool:
    """Where data changes, trainings that ended in other rounds would be scored on other data."""
    return experiment.uplink.privacy is not None or experiment.data.changes
