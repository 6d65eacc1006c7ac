"""The clients that a comparison holds out, and how they fare as newcomers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from unalike.config.experiment import Experiment
from unalike.core.errors import InputError, quoted, suggestion
from unalike.core.results import Scores
from unalike.core.seeds import derive, stream
from unalike.data.prepare import prepare
from unalike.data.prepared import PreparedData
from unalike.data.rows import SPLITS, Rows
from unalike.data.table.table import Ints
from unalike.engine.storage.directory import RunDirectory
from unalike.study.context import SimulationContext, named_clients
from unalike.study.onboarding.adaptation import FEWEST_ROWS
from unalike.study.onboarding.newcomers import Onboarding
from unalike.study.onboarding.warm_start import WarmStarts
from unalike.study.progress import Progress

_USUAL_ROWS = 20


def hold_out_newcomers(experiment: Experiment, given: object) -> tuple[PreparedData, Rows]:
    """The members' data, encoded as if they were all; and each newcomer's few rows and its tests.

    The fingerprint is of all clients' rows.
    """
    if experiment.data.changes:
        raise InputError(
            "compare.newcomers scores a client that comes after training, and this data changes "
            "between rounds. Remove one of the two."
        )
    dtype, pick = getattr(torch, experiment.train.dtype), partial(_held_out, experiment)
    data = prepare(experiment.data, experiment.seed, given, dtype, outsiders=pick)
    rows, out = data.rows, pick(data.rows.names)
    members, newcomers, most = {}, {}, experiment.compare.newcomer_rows or _USUAL_ROWS
    for number, name in enumerate(rows.names):
        spans = [rows.span(number, split) for split in SPLITS]
        train, validation, test = (np.arange(span.start, span.stop) for span in spans)
        if name not in out:
            members[name] = train, validation, test
            continue
        if len(train) < FEWEST_ROWS:
            raise InputError(
                f"{quoted(name)} is held out, and has under {FEWEST_ROWS} training rows to learn "
                "from. Name other clients in compare.newcomers."
            )
        drawn = stream(experiment.seed, "few rows", name.casefold()).permutation(train)
        newcomers[name] = np.sort(drawn[:most]), validation[:0], test
    inside, order = _only(rows, members)
    strata = {key: (words, codes[order]) for key, (words, codes) in data.strata.items()}
    return replace(data, rows=inside, strata=strata), _only(rows, newcomers)[0]


def score_newcomers(
    context: SimulationContext, rows: Rows, directory: RunDirectory, progress: Progress
) -> Scores | None:
    """Each is onboarded from what `directory` has stored."""
    warm_starts, engine = WarmStarts.read(directory.welcome), context.experiment.engine
    experiments, newcomers = [own.but(engine=engine) for own in warm_starts.experiments], []
    try:
        onboarding = Onboarding.load(warm_starts, experiments, context.objects)
        with progress.stage("Onboarding"):
            for number in range(len(rows.names)):
                progress.advance(number, len(rows.names), "", "newcomer")
                newcomers.append(onboarding.receive(rows, number, progress))
    except InputError as error:
        progress.notice(f"The held-out clients have no scores. {error}")
        return None
    return onboarding.score(newcomers)


def _held_out(experiment: Experiment, names: Sequence[str]) -> frozenset[str]:
    """Those that are named; or a draw, in which a client's lot depends on its name alone."""
    asked = experiment.compare.newcomers
    needed = {"model.clients": list(experiment.model.clients)} | named_clients(experiment)
    keys = {name: key for key, own in needed.items() for name in own}
    if isinstance(asked, int):
        free = [name for name in names if name not in keys]
        free.sort(key=lambda name: derive(experiment.seed, "newcomers", name.casefold()))
        if asked > (most := min(len(free), len(names) - 1)):
            raise InputError(
                f"compare.newcomers is {asked}, and only {most} of the {len(names)} clients can be "
                "held out. Lower it."
            )
        return frozenset(free[:asked])
    for name in asked or ():
        if name not in names:
            hint = suggestion(name, names)
            raise InputError(f"compare.newcomers: no client is {quoted(name)}. {hint}")
        if name in keys:
            raise InputError(
                f"{quoted(name)} is in compare.newcomers and {keys[name]}. Choose one."
            )
    if set(asked or ()) == set(names):
        raise InputError("compare.newcomers leaves no client to train. Remove one from it.")
    return frozenset(asked or ())


def _only(rows: Rows, places: Mapping[str, Sequence[Ints]]) -> tuple[Rows, Ints]:
    """The rows at these places, which are by client and split; and the places in their order."""
    parts = [own[split] for split in range(len(SPLITS)) for own in places.values()]
    order, edges, count = np.concatenate(parts), np.cumsum([0, *map(len, parts)]), len(places)
    bounds = np.stack([edges[s * count : (s + 1) * count + 1] for s in range(len(SPLITS))])
    return replace(rows.at(order, bounds), names=[*places]), order
