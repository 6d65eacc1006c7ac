import numpy as np
import pytest
import torch

from unalike.config.reading import experiment_from, spelled_out
from unalike.data.encoding.encoding import Category, Encoding, Number, TableInputs, Target
from unalike.engine.plan import make_plan
from unalike.study.updating.starts import fit_weights
from unalike.training import inference


def encoding(draw, jobs, more=()):
    def number(name, indicator):
        return Number(name=name, mean=draw.normal(), scale=draw.uniform(1, 3), indicator=indicator)

    job = Category(name="job", values=jobs, indicator=False)
    columns = [*(number(name, False) for name in more), number("age", True), job]
    target = Target(name="y", mean=draw.normal(), scale=draw.uniform(1, 3))
    return Encoding(features=TableInputs(missing=[], columns=columns), target=target)


def predict(model, weights, own, ages, jobs):
    x = np.zeros((len(ages), *own.features.shape), np.float32)
    for column, at in own.features.placed:
        cells = ages if column.name == "age" else np.ones(len(ages))
        if column.name == "job":
            cells = np.array([column.values.index(j) if j in column.values else -1 for j in jobs])
        column.write(cells, x[:, at])
    scores = inference.score_rows(model, weights, torch.from_numpy(x), torch.device("cpu"))
    return inference.decode_scores(scores, own)


@pytest.mark.parametrize("name", ["linear", "mlp", "mlp-bn"])
@pytest.mark.parametrize("seed", range(3))
def test_moved_weights_predict_as_they_did_under_the_earlier_encoding(name, seed):
    draw = np.random.default_rng(seed)
    was, now = encoding(draw, ["cook", "nurse"]), encoding(draw, ["nurse", "pilot", "cook"], ["x"])
    experiment = experiment_from(spelled_out({"model": name, "method": "fedavg"}))
    old, new = (make_plan(experiment, own.task, {}).functional_model(name) for own in (was, now))
    weights = old.layout.initial | {
        key: torch.from_numpy(draw.normal(0, 0.3, old.layout.initial[key].shape)).float()
        for key in sorted(old.layout.parameters)
    }
    moved = new.layout.initial | fit_weights(weights, was, now, new.layout)
    rows = np.array([*draw.normal(size=8), np.nan]), ["cook", "nurse", "pilot"] * 3
    expected = predict(old, weights, was, *rows)
    assert predict(new, moved, now, *rows) == pytest.approx(expected, abs=1e-3)
    assert expected.std() > 0.02
