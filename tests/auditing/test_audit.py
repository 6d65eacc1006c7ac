"""Audits of whole runs. Where a run's noise is secret, intervals are at one in ten million."""

import json

import numpy as np
import polars as pl
import pytest
from torch import nn

from unalike.api.audit import audit
from unalike.auditing.inference_attacks import find_targets, match_rows
from unalike.cli.printing import print_audit
from unalike.core.errors import InputError
from unalike.data.config.settings import DataSettings
from unalike.data.prepare import prepare
from unalike.deploy.https.audit_log import AuditLog
from unalike.engine.server.rounds import Training
from unalike.engine.storage.directory import RunDirectory
from unalike.inference.stored import RunModels

SURE = 1 - 1e-7
BY_HEART = {
    "rounds": 10,
    "model": {"name": "mlp", "hidden": [256]},
    "train": {"lr": 1.0, "batch_size": 1000, "epochs": 15},
    "schedule": {"evaluate_every": 0},
}


def nonsense(rows=200, shape=(40,), clients=3):
    """Labels are drawn apart from inputs, so whatever a model learns, it learns by heart."""
    draw = np.random.default_rng(0)

    def some(count):
        return draw.normal(size=(count, *shape)).astype(np.float32), draw.integers(4, size=count)

    counts = {"train": rows, "validation": rows // 2, "test": rows}
    return {f"c{i}": {split: some(n) for split, n in counts.items()} for i in range(clients)}


def private(level, shape=(40,), **uplink):
    schema = {"classes": list("0123"), "shape": list(shape)}
    privacy = {"level": level, "epsilon": 1.0, "clip": 1.0}
    return {"data": {"schema": schema}, "uplink": {"privacy": privacy, **uplink}}


@pytest.mark.slow
def test_an_overfitted_run_leaks(go, capsys):
    found = audit(go(nonsense(), **BY_HEART).path, nonsense())
    (name, own), inverted = *found["leakage"]["models"].items(), found["leakage"]["reconstruction"]
    attack, column = own["membership"], own["attributes"][0]
    assert name == "shared" and own["epsilon_allowed"] is None
    assert attack["auc_interval"][0] > 0.8 and attack["advantage_interval"][0] > 0.5
    assert attack["epsilon_at_least"] > 2
    assert column["excess_interval"][0] > 0 and abs(column["held_out"] - 0.5) < 0.1
    assert inverted["views"] == {"sent": {"error": pytest.approx(0, abs=1e-4), "picked": 1}}
    assert inverted["baseline_error"] == pytest.approx(1, abs=0.15)
    print_audit(json.loads(json.dumps(found, allow_nan=False)))
    shown = " ".join(capsys.readouterr().out.split())
    assert "tells training rows from others" in shown and "gives its input away" in shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "view", "allowed"), [("client", "released", 2), ("record", "sent", 1)]
)
def test_at_epsilon_one_the_same_run_leaks_nothing_beyond_the_bound(go, level, view, allowed):
    found = audit(go(nonsense(), **BY_HEART, **private(level)).path, nonsense(), confidence=SURE)
    own, inverted = found["leakage"]["models"]["shared"], found["leakage"]["reconstruction"]
    assert own["epsilon_allowed"] == pytest.approx(allowed, rel=0.05)
    assert own["membership"]["epsilon_at_least"] < 0.5 and own["membership"]["auc"] < 0.65
    assert inverted["views"][view]["error"] > 0.8 * inverted["baseline_error"]
    assert inverted["views"][view]["picked"] < 0.5
    # At client level, the coordinator sees an update before any noise.
    assert level == "record" or inverted["views"]["sent"]["error"] < 1e-3


def test_with_few_held_out_rows_it_says_that_the_model_was_not_attacked(go):
    clients = nonsense(6)
    found = audit(go(clients, rounds=1, data={"disclosure_control": False}).path, clients)
    assert not found["leakage"]["models"]
    assert "The shared model was not attacked" in found["not_measured"][0]


def test_a_member_is_compared_with_a_held_out_row_of_its_client_and_class():
    rows = prepare(DataSettings(), 0, nonsense(40)).rows
    pairs = match_rows(rows, ("test",), np.random.default_rng(0))
    assert 80 < len(pairs) == len(np.unique(pairs.places)) / 2
    for (member, other), client in zip(pairs.places, pairs.clients):
        train, test = (rows.span(client, split) for split in ("train", "test"))
        assert train.start <= member < train.stop and test.start <= other < test.stop
        assert rows.y[member] == rows.y[other]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "method", "covered"),
    [
        ("client", "fedper", {"shared": True, "personal": False}),
        ("record", "fedper", {"shared": True, "personal": True}),
        ("record", "fedavg-ft", {"personal": False}),
    ],
)
def test_it_says_which_models_the_guarantee_covers(go, level, method, covered):
    clients = nonsense(40)
    run = go(clients, rounds=1, method=method, train={"batch_size": 500}, **private(level))
    found = audit(run.path, clients)
    models = found["leakage"]["models"]
    assert {name: own["epsilon_allowed"] is not None for name, own in models.items()} == covered
    assert ("outside the guarantee" in " ".join(found["findings"])) != covered["personal"]
    assert ("shared" in covered) != any("No shared model" in gap for gap in found["not_measured"])


@pytest.mark.slow
def test_personal_models_leak_what_the_shared_one_may_not(go):
    run = go(
        nonsense(), method="pfedes", **BY_HEART | private("client") | {"train": {"epochs": 10}}
    )
    models = audit(run.path, nonsense(), confidence=SURE)["leakage"]["models"]
    assert models["shared"]["membership"]["auc"] < 0.65 < models["personal"]["membership"]["auc"]


def convolutional():
    return nn.Sequential(nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(128, 4))


@pytest.mark.slow
def test_gradient_matching_recovers_an_image(go):
    clients = nonsense(30, (1, 6, 6))
    run = go(clients, rounds=1, model=convolutional, uplink={"secure": True})
    found = audit(run.path, clients, model=convolutional)
    inverted = found["leakage"]["reconstruction"]
    assert inverted["attack"] == "gradient matching" and "secure sum hides" in found["findings"][-1]
    assert inverted["views"]["sent"]["error"] < 0.3 * inverted["baseline_error"]


@pytest.mark.slow
def test_compression_blurs_a_reconstruction(go):
    run = go(nonsense(30), rounds=1, uplink={"compress": {"top_k": 0.01}})
    assert (
        audit(run.path, nonsense(30))["leakage"]["reconstruction"]["views"]["sent"]["error"] > 0.2
    )


def test_the_list_is_what_travelled(go, sites, cost, traffic):
    run = go(sites, data=cost, method={"name": "fedper", "correction": "spc"})
    found = audit(run.path)
    sent, up = found["sent"], traffic[0][3]
    shapes = {c: {n: list(t.shape) for n, t in own.items()} for c, own in up.items() if own}
    assert {own["channel"]: own["tensors"] for own in sent["channels"]} == shapes
    for name, own in run.clients.items():
        assert (sent["clients"][name]["bytes_up"], sent["clients"][name]["rounds"]) == (
            own["bytes_up"],
            3,
        )
    assert sent["beside"]["validation"]["times"] == 3
    assert sent["beside"]["encoding"]["bytes_up"] == run.results["encoding"]["bytes_up"] > 0
    columns = found["leakage"]["models"]["personal"]["attributes"]
    assert {own["column"] for own in columns} == {"age", "dose", "job"}
    pl.read_csv(sites).with_columns(pl.col("age") + 1).write_csv(sites)
    with pytest.raises(InputError, match="data changed"):
        audit(run.path)
    sites.unlink()
    assert "cannot be read again" in audit(run.path)["not_measured"][0]


def test_a_model_that_reads_a_clients_own_values_is_attacked_with_them(go):
    """Only the ward tells the labels, and no ward is at both sites."""
    draw, site = np.random.default_rng(0), np.arange(1200) % 2
    word = draw.integers(4, size=1200)
    wards = [f"{'ab'[own]}{'wxyz'[number]}" for own, number in zip(site, word)]
    rows = pl.DataFrame({"site": site, "ward": wards, "x": draw.normal(size=1200)})
    rows = rows.with_columns(ill=(word % 2 == 0) ^ (draw.random(1200) < 0.1))
    keys = {"target": "ill", "client": "site"}
    run = go(rows, data=keys, method="alone-linear", model=None, train={"lr": None}, rounds=None)
    models, data = RunModels(RunDirectory(run.path)), prepare(DataSettings(**keys), 0, rows)
    assert models.load("0")[0].own_values
    (target,) = find_targets(models, data.rows)
    pairs = match_rows(data.rows, ("test",), draw)
    assert (pairs.measure_fit(target, pairs.x.unsqueeze(2)) > 0).mean() > 0.85
    assert audit(run.path, rows)["leakage"]["models"][target.name]["membership"]["auc"] < 0.65


def test_an_unfinished_run_is_listed_and_left_as_it_is(go, clouds, tmp_path, monkeypatch):
    monkeypatch.setattr(Training, "deliver", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        go(clouds(), out=tmp_path / "run")
    log = tmp_path / "run/rounds.jsonl"
    log.write_bytes(before := log.read_bytes() + b'{"round": 4')
    found = audit(tmp_path / "run", clouds())
    assert found["sent"]["clients"]["c0"]["rounds"] == 3 and log.read_bytes() == before
    assert [own["channel"] for own in found["sent"]["channels"]] == ["update"]
    assert found["leakage"] is None and "not finished" in found["not_measured"][0]
    assert "Pass it again" in audit(tmp_path / "run")["not_measured"][0]


@pytest.fixture
def sides(tmp_path):
    """A coordinator's directory and a site's, after two rounds. The second reply came late."""
    folders = tmp_path / "coordinator", tmp_path / "site"
    for folder in folders:
        folder.mkdir()
        (folder / "run.json").write_text(json.dumps({"format": 1, "kind": folder.name}))
    hub, site = (AuditLog.open(folder / "log.jsonl") for folder in folders)
    sends = {"update": {"tensors": 2, "numbers": 50}}
    for round, fate in ((1, "reply-accepted"), (2, "reply-stale")):
        task = {"site": "a", "task": f"t{round}"}
        hub.add("task-sent", **task, kind="ask", op="train", round=round)
        site.add("task-received", **task, kind="ask", op="train", round=round, peer=hub.mark)
        site.add("reply-sent", **task, sends=sends, size=300)
        hub.add(fate, **task, sends=sends, size=300, peer=site.mark)
        site.add(fate, **task, sends=sends, size=300, peer=hub.mark)
    return folders


def test_a_sites_log_lists_all_that_left_it(sides, capsys):
    found = audit(sides[1], witness=sides[0])
    (message,) = found["sent"]["sites"]["a"]["messages"]
    channels = {"update": {"tensors": 4, "numbers": 100}}
    assert message == {"kind": "ask", "op": "train", "replies": 2, "bytes_up": 600} | {
        "rounds": [1, 2],
        "channels": channels,
        "holds": None,
    }
    assert '"ask train", which this version does not declare' in found["findings"][1]
    print_audit(found)
    assert "update (100)" in capsys.readouterr().out
    found = audit(sides[0])
    assert [found["sent"]["sites"]["a"][key] for key in ("replies", "rejected")] == [1, 1]
    assert "has no rows" in found["not_measured"][-1]


def test_a_changed_log_is_refused_and_a_fresh_one_needs_a_witness(sides):
    log = sides[1] / "log.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"numbers":50', b'"numbers":10', 1))
    with pytest.raises(InputError, match="line 2 was changed"):
        audit(sides[1])
    for file in sides[1].glob("log.*"):
        file.unlink()
    AuditLog.open(log).add("finished", site="a")
    assert audit(sides[1])["log"]["lines"] == 1
    with pytest.raises(InputError, match="is not the line"):
        audit(sides[1], witness=sides[0])
