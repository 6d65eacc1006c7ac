"""A refit is the training that all rows would have had, under the judged one's scores."""

import numpy as np
import polars as pl
import pytest
import torch

import unalike
from unalike.data.rows import Rows
from unalike.data.splitting.regrouping import train_on_all
from unalike.engine.server.rounds import Training

# Declared, so that the encoding is the same whichever rows train.
SCHEMA = {"shape": [6], "classes": ["0", "1", "2"]}


def joined(clients):
    return {
        name: {"train": tuple(map(np.concatenate, zip(*splits.values())))}
        for name, splits in clients.items()
    }


def test_it_stores_the_model_of_all_rows_and_keeps_the_scores(go, clouds):
    own = {"method": "fedper", "data": {"schema": SCHEMA}, "rounds": 4}
    judged, refitted = go(clouds(), **own), go(clouds(), **own, refit=True)
    kept = judged.results["training"]["kept_round"]
    assert refitted.digests == go(joined(clouds()), **own | {"rounds": kept}).digests
    assert refitted.digests != judged.digests
    assert refitted.summary == judged.summary
    assert refitted.results["refitted"] == ["fedper"]
    assert refitted.results["training"]["refit"]["rounds"] == kept
    assert any("The scores are from before" in text for text in refitted.results["notices"])
    assert "refitted" not in judged.results


def test_a_refit_that_was_stopped_resumes_to_the_same_blends(
    go, sites, ill, opened, tmp_path, monkeypatch
):
    own = {"data": ill, "refit": True, "fallback": True, "baselines": ["alone"], "model": "linear"}
    whole, save = go(sites, **own), Training._save

    def stop(training, outdated):
        save(training, outdated)
        if training.folder.name == "refit-method":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Training, "_save", stop)
        go(sites, **own, out=tmp_path / "stopped")
    unalike.resume(tmp_path / "stopped", workers=1, progress=False)
    assert opened(tmp_path / "stopped").digests == whole.digests
    assert whole.results["refitted"] == ["fedavg", "alone"]
    assert not (whole.path / "checkpoints").exists()
    assert unalike.predict(whole.path, pl.read_csv(sites), "a").height == 600


def test_privacy_refuses_it(go, clouds):
    privacy = {"privacy": {"level": "record", "epsilon": 3}}
    with pytest.raises(unalike.InputError, match="does not account for"):
        go(clouds(), data={"schema": SCHEMA}, uplink=privacy, refit=True)


def test_few_added_people_stay_out_of_an_update_that_is_read():
    # "a" has sent an update and would add 3 people, and "b" adds 6, one of them without a class.
    bounds, y = np.array([[0, 12, 24], [24, 26, 29], [29, 30, 33]]), torch.zeros(33).long()
    y[32] = -1
    rows = Rows(["a", "b"], torch.zeros(33, 1), y, bounds, np.arange(33), min_count=5)
    assert train_on_all(rows, hidden=False).counts("train").tolist() == [12, 17]
    assert train_on_all(rows, hidden=True).counts("train").tolist() == [15, 17]
