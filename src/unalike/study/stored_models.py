"""Store what each client predicts with: one method's model, or a blend of several methods'."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from unalike.core.baselines import baseline_of
from unalike.core.registry import reads_own_values
from unalike.data.own_values import own_values
from unalike.engine.plan import Plan
from unalike.engine.storage import reference_outputs
from unalike.engine.storage.directory import FORMAT, RunDirectory
from unalike.engine.storage.files import write_json
from unalike.study.evaluation import blending
from unalike.study.evaluation.results import TrainedMethod
from unalike.study.simulation_context import SimulationContext
from unalike.training.inference import blended, targets

Store = Callable[[TrainedMethod, Path], TrainedMethod]
"""Puts a training's models into a folder."""


def index(context: SimulationContext, folder: Path, trained: TrainedMethod) -> TrainedMethod:
    """Write the index of the models that `trained` has left in `folder`."""
    plan = Plan(trained.experiment, context.task, context.objects)
    clients: dict[str, dict[str, Any]] = {
        name: {"model": plan.model_of(number, name)} | trained.stored[number]
        for number, name in enumerate(context.rows.names)
    }
    if context.rows.unshared and reads_own_values(trained.experiment.method.name):
        in_all = own_values(context.rows, None) if plan.needs_pool else None
        for number, entry in enumerate(clients.values()):
            entry["own_values"] = own_values(context.rows, number) if in_all is None else in_all
    examples = {entry["model"]: entry for entry in clients.values()}
    content = {
        "format": FORMAT,
        "experiment": trained.experiment.plain(),
        "encoding": context.data.encoding.to_json(),
        "ranges": context.ranges,
        "witnesses": {
            model: reference_outputs.take(plan.functional_model(model), folder, entry)
            for model, entry in examples.items()
        },
        "clients": clients,
    }
    write_json(folder / "index.json", content)
    return trained


def choosers(
    context: SimulationContext, offered: Mapping[str, TrainedMethod]
) -> dict[str, blending.BlendClient]:
    rows, labels = context.rows, targets(context.rows.y, context.data.encoding)
    absent = set(context.experiment.schedule.absent)
    return {
        name: blending.BlendClient(
            [own.validated[number] for own in offered.values()],
            labels[rows.span(number, "validation")],
            untrained=[] if context.census.train[number] else places_of_alone(offered),
            silent=not context.disclosed.validation[number] or name in absent,
        )
        for number, name in enumerate(rows.names)
    }


def places_of_alone(offered: Iterable[str]) -> list[int]:
    return [place for place, name in enumerate(offered) if baseline_of(name) == "alone"]


def blend(
    context: SimulationContext,
    store: Store,
    directory: RunDirectory,
    offered: Mapping[str, TrainedMethod],
    leader: TrainedMethod,
    terms: blending.BlendTerms | None,
) -> TrainedMethod:
    """Let each client choose among `offered`, and store those that any has chosen.

    The outcome has the course of the `leader`, and the traffic of all that are in use. If the
    leader is `alone`, which spends no privacy, it has that of the training that spent most.
    """
    rows, names, trained = context.rows, list(offered), list(offered.values())
    alone, may_blend = places_of_alone(offered), context.experiment.compare.blend
    shares = blending.choose(choosers(context, offered), alone, may_blend, terms)
    used = np.flatnonzero(shares.any(0)).tolist()
    for i in used:
        folder = directory.models / f"part-{i}"
        folder.mkdir(exist_ok=True)
        trained[i] = index(context, folder, store(trained[i], folder))

    parts = [{i: float(own[i]) for i in used if own[i]} for own in shares]
    blends = {
        name: {f"part-{i}": s for i, s in own.items()} for name, own in zip(rows.names, parts)
    }
    write_json(directory.index, {"format": FORMAT, "blends": blends})
    federated = [trained[i] for i in used if i not in alone] or [trained[used[0]]]
    spends = [own.privacy for own in trained if own.privacy]
    return replace(
        leader,
        privacy=leader.privacy or max(spends, key=lambda own: own["epsilon"], default=None),
        models=[trained[int(own.argmax())].models[n] for n, own in enumerate(shares)],
        predicted=[
            blended([(s, trained[i].predicted[n]) for i, s in own.items()])
            for n, own in enumerate(parts)
        ],
        stored=[
            _digest([(s, trained[i].stored[n]["digest"]) for i, s in own.items()])
            for n, own in enumerate(parts)
        ],
        traffic={name: traffic_of(federated, name) for name in rows.names},
        choices=[{names[i]: share for i, share in own.items()} for own in parts],
    )


def traffic_of(trained: Sequence[TrainedMethod], client: str) -> list[int]:
    rounds, up, down = zip(*(own.traffic.get(client, (0, 0, 0)) for own in trained))
    return [max(rounds), sum(up), sum(down)]


def _digest(parts: list[tuple[float, str]]) -> dict[str, str]:
    whole = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
    return {"digest": whole if len(parts) > 1 else parts[0][1]}
