"""For a survival task: each client's baseline hazard, under the models that it predicts with."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unalike.config.migrations import stored_experiment
from unalike.core.files import read_json, write_json
from unalike.core.metrics import Array
from unalike.core.outcomes import outcomes_of
from unalike.data.encoding.encoding import Encoding
from unalike.data.encoding.tensors import add_own_values
from unalike.data.rows import SPLITS, Rows
from unalike.engine.plan import make_plan
from unalike.engine.storage import models
from unalike.learners.regression.survival_curves import estimate_baseline
from unalike.models.functional import FunctionalModel
from unalike.training import inference


def store_baseline_hazards(
    folder: Path, rows: Rows, encoding: Encoding, objects: Mapping[str, Any], refitted: bool = False
) -> None:
    """Add them to the index in `folder`. They rest on training rows, or if `refitted` on all."""
    if encoding.task.kind != "survival":
        return
    read_index = cache(lambda part: read_json(folder / part / "index.json"))
    built: dict[tuple[str, str, str], FunctionalModel] = {}

    def score(part: str, client: str, places: Array) -> Array:
        entry = read_index(part)["clients"][client]
        values = entry.get("own_values", {})
        if (key := (part, entry["model"], str(values))) not in built:
            experiment = stored_experiment(read_index(part)["experiment"])
            plan = make_plan(experiment, encoding.widened(values).task, objects)
            built[key] = plan.functional_model(entry["model"])
        weights = built[key].layout.initial | models.read(folder / part, entry)
        x = add_own_values(rows.x[places], encoding, values, rows.unshared, places)
        scores = inference.score_rows_exactly(built[key], weights, x, torch.device("cpu"))
        return inference.decode_scores(scores, encoding)

    index, splits = read_index(""), SPLITS if refitted else SPLITS[:1]
    # A model that an update kept has brought its own.
    kept = index.get("kept", {})
    found = {name: own for name, own in index.get("baseline_hazards", {}).items() if name in kept}
    for number, client in enumerate(rows.names):
        if client in kept:
            continue
        places = np.r_[tuple(rows.span(number, split) for split in splits)]
        shares = index["blends"][client] if "blends" in index else {"": 1.0}
        parts = [(share, score(part, client, places)) for part, share in shares.items()]
        scores, outcomes = inference.blend_predictions(parts), outcomes_of(rows.y[places].numpy())
        people = places if rows.groups is None else rows.groups[places]
        baseline = estimate_baseline(scores, outcomes, people, rows.min_people)
        if baseline and np.isfinite(baseline.hazard).all():
            found[client] = baseline._asdict()
    write_json(folder / "index.json", index | {"baseline_hazards": found})
