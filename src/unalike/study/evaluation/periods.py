"""What `results.json` says of rows that arrive in periods: scores, alarms and forgetting."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from unalike.engine.client.replay_memory import CHANGES
from unalike.engine.storage.journal import Journal
from unalike.study.evaluation.results import TrainedMethod
from unalike.study.evaluation.summaries import weighted
from unalike.study.simulation_context import SimulationContext
from unalike.training.inference import targets

Scores = Sequence[float | None]


def periods(
    context: SimulationContext, main: TrainedMethod, trained: Mapping[str, TrainedMethod]
) -> dict[str, Any] | None:
    """`trained` has every training by its name. Only that of `main` is given for each client."""
    if (keys := context.experiment.data.periods) is None:
        return None
    methods = {name: _followed(context, own) for name, own in {main.name: main, **trained}.items()}
    clients = {name: own.pop("clients") for name, own in methods.items()}[main.name]
    found = {"starts": keys.starts, "rounds": keys.rounds, "method": main.name}
    return found | {"methods": methods, "clients": clients}


def _followed(context: SimulationContext, trained: TrainedMethod) -> dict[str, Any]:
    rows, metric, keys = context.rows, context.metric, context.experiment.data.periods
    assert keys is not None
    every, labels = range(len(keys.starts)), targets(rows.y, context.data.encoding)
    log = {own["round"]: own["periods"] for own in Journal(trained.job.log) if "periods" in own}
    ends = [log.get((period + 1) * keys.rounds, {}).get("clients", {}) for period in every]
    clients, sizes = {}, []
    for number, name in enumerate(rows.names):
        first = rows.span(number, "test").start
        spans = [rows.span(number, "test", period, period) for period in every]
        own = [trained.predicted[number][s.start - first : s.stop - first] for s in spans]
        final = [metric.score(predicted, labels[span]) for predicted, span in zip(own, spans)]
        clients[name] = _forgetting([end.get(name) for end in ends], final, metric.sign)
        clients[name]["alarms"] = [
            {"round": round, "period": keys.starts[period], "change": CHANGES[change]}
            for round, period, change in (trained.alarms[number] if trained.alarms else ())
        ]
        sizes.append(list(map(len, own)))
    then, final = (
        [
            weighted([own[key][period] for own in clients.values()], [n[period] for n in sizes])
            for period in every
        ]
        for key in ("then", "final")
    )
    curve = [{"round": round, "scores": own["scores"]} for round, own in log.items()]
    return _forgetting(then, final, metric.sign) | {"curve": curve, "clients": clients}


def _forgetting(then: Scores, final: Scores, sign: int) -> dict[str, Any]:
    """The mean loss on an earlier period's test rows, from that period's end to the run's."""
    pairs = zip(then[:-1], final)
    losses = [sign * (old - new) for old, new in pairs if old is not None and new is not None]
    return {"then": then, "final": final, "forgetting": fmean(losses) if losses else None}
