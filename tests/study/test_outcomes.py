"""Counts, survival and case weights, from a table to predictions."""

import json

import numpy as np
import polars as pl
import pytest
from outcome_tables import KEYS, draw_table

import unalike
from unalike.core.errors import InputError
from unalike.core.outcomes import pack_outcomes
from unalike.core.task import Task
from unalike.deploy.light.joining import check_settings
from unalike.study.evaluation.blending import BlendClient, choose

PROBES = pl.DataFrame({"a": [0.0, 1.0, 0.0], "b": [0.0, 0.0, 1.0], "cover": [300.0, 600.0, None]})


def run(go, kind, frame=None, **settings):
    frame = draw_table(kind) if frame is None else frame
    return go(frame, data={"client": "site", **KEYS[kind]}, **settings)


@pytest.mark.parametrize("kind", ["count", "survival"])
def test_a_network_finds_the_true_effects_and_predict_gives_them(go, kind):
    done = run(go, kind, draw_table(kind, 900), model="linear", rounds=10, report={"html": True})
    assert done.results["metric"] == {"count": "deviance", "survival": "concordance"}[kind]
    found = unalike.predict(done.path, PROBES, "q")
    logs = np.log(found["rate" if kind == "count" else "prediction"].to_numpy())
    assert logs[1:] - logs[0] == pytest.approx([0.9, -0.5], abs=0.2)
    if kind == "count":
        assert found["prediction"][0] == pytest.approx(np.exp(0.2), rel=0.2)
        assert found["prediction"][1:].to_list() == [found["rate"][1] * 600, None]


@pytest.mark.parametrize("method", ["fedavg", "trees", "alone-trees", "alone-linear"])
def test_rows_of_next_to_no_weight_neither_teach_nor_count_in_the_score(go, method):
    frame, slight = draw_table("regression"), pl.int_range(pl.len()) % 2 == 0
    frame = frame.with_columns(
        cost=pl.when(slight).then(1020 - pl.col("cost")).otherwise("cost"),
        w=pl.when(slight).then(1e-3).otherwise("w"),
    )
    model = (
        {"model": "linear", "train": {"lr": 0.1}} if method == "fedavg" else {"train": {"lr": None}}
    )
    done = run(go, "regression", frame, method=method, rounds=6, **model)
    # The noise has a spread of 20, and a model that took all rows alike would miss by 55.
    assert done.summary["weighted"] < 38


def test_trees_grow_the_same_whether_clients_answer_apart_or_in_one_pass(go):
    digests = [
        run(go, "survival", method="trees", rounds=1, engine={"stack": stack}).digests
        for stack in (True, False)
    ]
    assert digests[0] == digests[1]


def test_a_groups_true_positive_rate_counts_the_weights(go):
    easy = pl.when(pl.col("a") > 1.2).then(999).otherwise(1)
    frame = draw_table("classification").with_columns(w=easy)
    done = run(go, "classification", frame, model="linear", report={"groups": {"all": list("pqr")}})
    assert done.results["groups"][0]["groups"]["all"]["tpr"] > 0.97


def test_a_blend_of_hazards_takes_the_true_one_whatever_its_level():
    rng, clients = np.random.default_rng(0), {}
    for name in "pq":
        true, noise = rng.normal(size=(2, 300))
        y = pack_outcomes(rng.exponential(np.exp(-true)), event=rng.random(300) < 0.6)
        task = Task((1,), None, outcome="survival")
        clients[name] = BlendClient([noise, true + 40, true * np.nan], y, task=task)
    assert (choose(clients, [], True)[:, 1] > 0.85).all()


@pytest.mark.parametrize("data", [{"task": "count"}, {"event": "died"}, {"weight": "w"}])
def test_a_light_site_refuses_them(data):
    settings = {"method": {"name": "fedavg"}, "data": {"schema": {"range": [0, 9]}, **data}}
    with pytest.raises(InputError, match=f"a run that has data.{next(iter(data))}"):
        check_settings(settings, ["fedavg"])


def test_what_cannot_honour_an_outcome_is_refused(go):
    with pytest.raises(InputError, match="does not take case weights"):
        run(go, "classification", method="fedproto")
    schema = {"range": [0, 250], "columns": {"a": [-3, 3]}}
    data = {"client": "site", "schema": schema, **KEYS["survival"]}
    privacy = {"level": "record", "epsilon": 5.0, "delta": 1e-5}
    with pytest.raises(InputError, match="loss of every earlier event"):
        go(draw_table("survival"), data=data, uplink={"privacy": privacy})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["count", "survival"])
def test_an_export_gives_what_predict_does(go, kind, tmp_path):
    done = run(go, kind)
    folder = unalike.export(done.path, "p", tmp_path / "exported")
    import onnxruntime

    columns = json.loads((folder / "encoding.json").read_text())["features"]["columns"]
    x = np.float32([(PROBES[own["name"]] - own["mean"]) / own["scale"] for own in columns]).T
    name = "rate" if kind == "count" else "prediction"
    (found,) = onnxruntime.InferenceSession(folder / "model.onnx").run([name], {"x": x})
    assert found == pytest.approx(unalike.predict(done.path, PROBES, "p")[name], rel=1e-4)
