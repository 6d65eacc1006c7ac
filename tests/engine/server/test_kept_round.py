"""Whose rows choose the round that is kept, and what is said when later ones collapse."""

import pytest
import torch

import unalike
from unalike.core.metrics import METRICS
from unalike.core.task import Task
from unalike.engine.server import rounds
from unalike.engine.server.coordinator import Validation
from unalike.methods.base.averaging import Averaging


def test_an_absent_clients_validation_rows_choose_nothing(go, clouds):
    data, runs = clouds(), []
    x, y = data["c0"]["validation"]
    for labels in (y, (y + 1) % 3):
        data["c0"]["validation"] = x.repeat(9, 0), labels.repeat(9)
        runs.append(go(data, rounds=5, schedule={"absent": ["c0"]}))
    ours, theirs = ([line["validation"] for line in run.lines()] for run in runs)
    assert ours == theirs and runs[0].digests == runs[1].digests
    assert runs[0].clients["c0"]["score"] is not None


def test_validation_rows_at_absent_clients_alone_are_refused(go, clouds):
    data = clouds(held_out=0) | {"c0": clouds()["c0"]}
    with pytest.raises(unalike.InputError, match=r"schedule\.absent"):
        go(data, schedule={"absent": ["c0"]})
    run = go(data, schedule={"absent": ["c0"], "evaluate_every": 0})
    assert run.results["training"]["kept_round"] == 3


@pytest.mark.parametrize("dead", [(4, 5), (4,)])
def test_a_lasting_collapse_is_reported_and_an_earlier_round_delivered(go, clouds, dead):
    class Dying(Averaging):
        def round(self, federation, state):
            return super().round(federation, state) | {"at": {"": torch.tensor(federation.round)}}

        def publish(self, state, member):
            alive = int(state["at"][""]) not in dead
            return {"model": {name: alive * own for name, own in state["model"].items()}}

    run = go(clouds(), method=lambda: Dying(), model="linear", rounds=5, train={"epochs": 10})
    kept = run.results["training"]["kept_round"]
    said = [text for text in run.results["notices"] if "collapsed by round 4" in text]
    assert kept not in dead and run.summary["weighted"] > 0.6
    assert [f"from round {kept}" in text for text in said] == [True] * (5 in dead)


@pytest.mark.parametrize("dead", [5, 4])
def test_a_private_runs_collapsed_last_round_is_never_used(go, clouds, tmp_path, dead):
    class Dying(Averaging):
        def round(self, federation, state):
            return super().round(federation, state) | {"at": {"": torch.tensor(federation.round)}}

        def publish(self, state, member):
            sign = -5 if int(state["at"][""]) == dead else 1
            return {"model": {name: sign * own for name, own in state["model"].items()}}

    data, schema = clouds(), {"classes": ["0", "1", "2"], "shape": [6]}
    # With next to no noise, so that the outcome is the same every time.
    uplink = {"privacy": {"level": "client", "epsilon": 1e4, "clip": 3.0}}
    settings = {"model": "linear", "rounds": 5, "train": {"epochs": 10}, "uplink": uplink}
    run = go(data, method=(method := lambda: Dying()), data={"schema": schema}, **settings)
    x = data["c0"]["test"][0]
    assert run.results["training"].get("collapsed", False) == (dead == 5)
    if dead == 4:
        assert len(unalike.predict(run.path, x, "c0", method=method)) == len(x)
        return
    with pytest.raises(unalike.InputError, match=r"collapsed.*epsilon"):
        unalike.predict(run.path, x, "c0", method=method)
    with pytest.raises(unalike.InputError, match="collapsed"):
        unalike.export(run.path, "c0", tmp_path / "model.onnx", method=method)


@pytest.mark.parametrize(
    ("metric", "peak", "new", "collapsed"),
    [
        ("accuracy", (0.95, 0.2), (0.1, 2.3), True),
        ("accuracy", (0.95, 0.2), (0.93, 5.0), False),
        ("accuracy", (0.3, 2.2), (0.2, 2.3), False),
        ("rmse", (0.3, 0.045), (1.0, 0.5), True),
        ("rmse", (0.001, 5e-7), (0.01, 5e-5), False),
    ],
)
def test_neither_overconfidence_nor_noise_is_a_collapse(metric, peak, new, collapsed):
    task = Task((1,), None if metric == "rmse" else 10)
    new, peak = Validation(*new, 0), Validation(*peak, 0)
    assert rounds.has_collapsed(new, peak, METRICS[metric], task) == collapsed


def test_an_absent_clients_rows_do_not_move_the_others_choice(go, clouds):
    data, choices = clouds(), []
    x, y = data["c0"]["validation"]
    for labels in (y, (y + 1) % 3):
        data["c0"]["validation"] = x.repeat(9, 0), labels.repeat(9)
        run = go(data, schedule={"absent": ["c0"]}, baselines=["alone"], fallback=True, rounds=1)
        choices.append([run.clients[name]["choice"] for name in ("c1", "c2", "c3")])
    assert choices[0] == choices[1]
