import gc
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import unalike
from unalike.core.channels import UndeclaredUpload
from unalike.core.parts import HEAD
from unalike.core.registry import METHODS, RegisteredMethod
from unalike.engine.server.coordinator import RoundServer
from unalike.kit import PUBLIC_ROWS
from unalike.methods.base.averaging import Averaging


class Brittle(nn.Sequential):
    """It gives NaN while it trains on a row that holds 1000."""

    def __init__(self):
        super().__init__(nn.Linear(6, 4), nn.Linear(4, 3))

    def forward(self, x):
        return super().forward(torch.where((x == 1000) & self.training, torch.nan, x))


@pytest.fixture
def own_method(monkeypatch):
    return lambda method: monkeypatch.setitem(
        METHODS, "own", RegisteredMethod("own", lambda: method)
    )


def test_counted_bytes_are_those_of_the_real_encoding(go, clouds, traffic):
    run = go(clouds(), method={"name": "fedper", "correction": "spc"}, schedule={"fraction": 0.5})

    def size(message):
        flat = {f"{c}/{n}": tensor for c, own in message.items() for n, tensor in own.items()}
        return len(safetensors.torch.save(flat))

    for way, position in (("bytes_down", 2), ("bytes_up", 3)):
        # The library orders tensors otherwise, so offsets in its header have other digits.
        assert run.summary[way] == pytest.approx(sum(size(m[position]) for m in traffic), abs=8 * 6)
        assert run.summary[way] == sum(line[way] for line in run.lines())
    for name, client in run.clients.items():
        assert client["rounds"] == sum(asked == name for _, asked, *_ in traffic)


def test_sampling_asks_its_share_and_reaches_everyone(go, clouds):
    lines = go(clouds([15] * 10), rounds=30, schedule={"fraction": 0.3}).lines()
    assert {len(line["asked"]) for line in lines} == {3}
    assert len({name for line in lines for name in line["answered"]}) == 10


@pytest.mark.parametrize("method", ["fedavg-ft", "ditto"])
def test_the_kept_round_is_the_best_on_validation_rows(go, clouds, method):
    settings = {"method": method, "metric": "log-loss", "schedule": {"fraction": 0.5}}
    settings["train"] = {"lr": 0.3, "epochs": 4}
    long = go(clouds(), rounds=25, **settings)
    losses = [line["validation"]["score"] for line in long.lines()]
    kept = long.results["training"]["kept_round"]
    assert len(losses) == 25 and kept == np.argmin(losses) + 1 < 25
    assert long.digests == go(clouds(), rounds=kept, **settings).digests


def test_without_rounds_training_stops_once_validation_stalls(go, clouds):
    course = go(clouds(), rounds=None, train={"lr": 0.3}).results["training"]
    assert course["kept_round"] <= course["rounds"] < 100


def test_evaluating_changes_no_state(go, clouds, traffic):
    for every in (1, 0):
        go(clouds(), method="fedbabu", schedule={"evaluate_every": every})
    updates = [up for *_, up in traffic]
    torch.testing.assert_close(updates[:12], updates[12:], rtol=0, atol=0)


@pytest.mark.parametrize("stack", [False, True])
def test_a_client_that_returns_nan_is_named_and_left_out(go, clouds, stack):
    data = clouds(held_out=0)
    data["c3"]["train"][0][0, 0] = 1000
    settings = {"model": Brittle, "method": "fedper", "engine": {"stack": stack}}
    run = go(data, **settings)
    assert all(
        list(line["screened"]) == ["c3"] and len(line["answered"]) == 3 for line in run.lines()
    )
    assert any('"c3"' in text and "NaN" in text for text in run.results["notices"])
    assert run.weights("c3")["head.weight"].isfinite().all()
    del data["c3"]
    torch.testing.assert_close(run.weights("c0"), go(data, **settings).weights("c0"))


def test_with_no_usable_reply_the_model_stays_and_the_log_says_why(go, clouds, traffic):
    data = clouds((20, 20))
    data["c1"]["train"][0][0, 0] = 1000
    lines = go(
        data, model=Brittle, method="scaffold", rounds=10, schedule={"fraction": 0.5}
    ).lines()
    empty = [line for line in lines[:-1] if not line["answered"]]
    assert empty and len(lines) == 10
    for line in empty:
        assert "stays as it was" in line["note"] and "NaN" in line["screened"]["c1"]
        before, after = (traffic[line["round"] + i][2] for i in (-1, 0))
        torch.testing.assert_close(before, after, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["fedavg", "alone", "pooled"])
def test_if_all_diverge_the_run_stops_with_good_models_and_advice(
    go, opened, sites, cost, tmp_path, method
):
    settings = {"data": cost, "model": "linear", "method": method, "train": {"lr": 50.0}}
    with pytest.raises(unalike.InputError, match=r"Lower train\.lr"):
        go(sites, out=tmp_path / "out", rounds=200, **settings)
    run = opened(tmp_path / "out")
    assert run.results["training"]["diverged"] and len(run.lines()) < 200
    assert unalike.predict(run.path, sites, "a")["prediction"].is_finite().all()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_method_cannot_send_what_it_did_not_declare(go, clouds, own_method, workers):
    class Leaky(Averaging):
        def client(self, op, client, message):
            reply = super().client(op, client, message)
            return reply | {"update": reply["update"] | client.take(HEAD)}

    own_method(Leaky(personal=HEAD))
    with pytest.raises(UndeclaredUpload, match=r"head\.weight"):
        go(clouds(), method="own", workers=workers, engine={"stack": False})


def test_a_round_may_ask_twice(go, clouds, own_method):
    class Twice(Averaging):
        def round(self, federation, state):
            return super().round(federation, super().round(federation, state))

    own_method(Twice(personal=HEAD))
    data, train = clouds(held_out=0), {"batch_size": 100}
    twice, plain = (
        go(data, method="own", rounds=2, train=train),
        go(data, method="fedper", rounds=4, train=train),
    )
    torch.testing.assert_close(twice.weights("c1"), plain.weights("c1"))


@pytest.mark.slow
def test_a_long_run_holds_no_more_objects_or_files(go, clouds, monkeypatch, tmp_path):
    counts, begin = {}, RoundServer.begin

    def counting(simulation, round):
        if round in (40, 240):
            gc.collect()
            counts[round] = len(gc.get_objects()), len(list(tmp_path.rglob("*.safetensors")))
        begin(simulation, round)

    monkeypatch.setattr(RoundServer, "begin", counting)
    go(clouds(), rounds=240, model="linear", method={"name": "ditto", "correction": "spc"})
    assert counts[240][0] - counts[40][0] < 150
    assert 5 <= counts[240][1] <= 10


def test_a_run_directory_holds_plain_files_only(go, clouds):
    run = go(clouds(), method="ditto", baselines=["alone", "pooled"])
    files = [path for path in run.path.rglob("*") if path.is_file() and path.name != ".lock"]
    assert {path.suffix for path in files} == {".json", ".jsonl", ".toml", ".safetensors"}
    for path in files:
        if path.suffix == ".safetensors":
            assert safetensors.torch.load_file(path)
        elif path.suffix == ".json":
            assert json.loads(path.read_text())["format"] == 1


def test_under_auc_the_loss_picks_the_round(go, sites, ill):
    run = go(sites, data=ill, rounds=25, train={"lr": 0.5})
    scores, losses = (
        [line["validation"][key] for line in run.lines()] for key in ("score", "loss")
    )
    assert run.results["training"]["kept_round"] == np.argmin(losses) + 1 != np.argmax(scores) + 1


class Rehearsing(Averaging):
    """The server runs the client half too, which keeps its head."""

    def round(self, federation, state):
        federation.at_server("train", lambda member: self.publish(state, member))
        return super().round(federation, state)


def test_a_run_resumes_though_a_client_half_at_the_server_kept_state(go, clouds, unfinished):
    def rehearsing():
        return Rehearsing(personal=HEAD, needs=(PUBLIC_ROWS,))

    settings = {"rounds": 3, "model": "mlp", "method": rehearsing}
    out = unfinished(clouds(), **settings)
    resumed = unalike.resume(out, clouds(), method=rehearsing, workers=1, progress=False)
    assert resumed["clients"] == go(clouds(), **settings).results["clients"]
