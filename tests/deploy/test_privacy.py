"""The secure sum and the record of privacy spent, when real sites and coordinators fail."""

import json
from functools import partial

import polars as pl
import pytest
import torch
from deploy.hooks import (
    crashing_before_the_checkpoint,
    crashing_before_the_reply,
    leaving_at,
    patient,
)

import unalike

pytestmark = pytest.mark.slow

COLUMNS = {"age": [18, 30], "dose": [0, 3], "job": ["cook", "nurse", "pilot"]}
SCHEMA = {"classes": ["no", "yes"], "columns": COLUMNS}


@pytest.fixture
def summed(federation):
    """One secure round, in which each of `leavers` dies at its stage and is dropped."""

    def summed(own, files, leavers):
        own = own | {"uplink": {"secure": True}}
        own["schedule"] = own["schedule"] | {"kind": "deadline", "deadline": 300}
        real = federation().serve(own, files, before=patient)
        for name, file in files.items():
            stage = leavers.get(name)
            real.join(name, file, before=stage and partial(leaving_at, f"@secure-{stage}"))
        for name in leavers:
            assert real.ended(name) == 9
            unalike.drop(real.hub, name)
        return real.finish("hub", *files.keys() - leavers.keys())

    return summed


def channels(real, name):
    return {own for line in real.lines(name, "log.jsonl") for own in line.get("sends") or ()}


@pytest.mark.parametrize(
    "leavers",
    [{"b": "keys", "e": "shares", "h": "masked"}, dict.fromkeys("beh", "unmask")],
    ids=["at the first three stages", "all at the last stage"],
)
def test_a_secure_sum_is_the_plain_one_when_three_of_ten_sites_die(
    summed, settings, sites, tmp_path, go, opened, leavers
):
    frame, folder = pl.read_csv(sites).drop("site", "cost", "part"), tmp_path / "many"
    folder.mkdir()
    files = {name: folder / f"{name}.csv" for name in "abcdefghij"}
    for number, file in enumerate(files.values()):
        frame.slice(60 * number, 30 + 3 * number).write_csv(file)
    own = settings(rounds=1, schedule={"evaluate_every": 0}, data={"source": str(folder)})
    real = summed(own, files, leavers)
    # One whose masked vector has arrived is in the sum.
    own["schedule"]["absent"] = [name for name, stage in leavers.items() if stage != "unmask"]
    ours, plain = opened(real.folder / "a").weights("a"), go(None, **own).weights("a")
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-7)
    assert channels(real, "a") - {"blind", "key", "tokens"} == {
        "rows",
        "columns",
        "values",
        "@secure",
    }


def test_with_too_few_left_no_share_is_asked_for_and_the_model_stays(summed, settings, files):
    own = settings(rounds=1, schedule={"evaluate_every": 0}, data={"schema": SCHEMA})
    own["data"]["split"] = [0.8, 0, 0.2]
    real = summed(own, files, {"c": "shares", "d": "masked"})
    (line,) = real.lines()
    assert "The model stays as it was" in line["note"]
    assert not line["answered"]
    asked = {line.get("op") for line in real.lines(file="log.jsonl")}
    assert "@secure-masked" in asked
    assert "@secure-unmask" not in asked


def paid(path):
    return sum(own["count"] for own in json.loads(path.read_text())["releases"])


def test_a_round_that_a_crash_undid_stays_paid_for_by_the_coordinator(federation, settings, files):
    own = settings(rounds=5, model="linear", baselines=["alone"], data={"schema": SCHEMA})
    own["uplink"] = {"privacy": {"level": "client", "epsilon": 8.0, "clip": 1.0}}
    real = federation().serve(own, files, before=partial(crashing_before_the_checkpoint, 3))
    for name, file in files.items():
        real.join(name, file)
    assert real.ended("hub") == 9
    assert paid(real.hub / "checkpoints/method/spend.json") == 3
    real.restart("hub")
    privacy = real.finish().results("hub")["privacy"]
    spent = [line["epsilon"] for line in real.lines()]
    assert (len(spent), [own["count"] for own in privacy["releases"]]) == (4, [5])
    assert spent == sorted(set(spent))
    assert 7.9 < spent[-1] == privacy["epsilon"] == real.results("a")["privacy"]["epsilon"] <= 8
    assert channels(real, "a") == {"rows", "@secure"}
    assert real.results("hub")["clients"]["a"]["rows"] == {"train": 1, "validation": 0, "test": 0}
    assert real.results("a")["clients"]["a"]["alone"] is not None


def test_a_site_pays_for_work_that_either_sides_crash_undid_within_its_own_budget(
    federation, settings, files
):
    own = settings(rounds=6, model="linear", data={"schema": SCHEMA})
    own["uplink"] = {"privacy": {"level": "record", "epsilon": 8.0}}
    real = federation().serve(own, "ab", before=partial(crashing_before_the_checkpoint, 4))
    policy = real.folder / "policy.toml"
    policy.write_text('privacy = { level = "record", epsilon = 2 }')
    real.join("a", files["a"], "--policy", policy, before=partial(crashing_before_the_reply, 2))
    real.join("b", files["b"])
    seen = []
    for name in ("a", "hub"):
        assert real.ended(name) == 9
        seen.append(paid(next(real.folder.glob("a/privacy/*/0.json"))))
        real.restart(name)
    real.finish()
    # Of six rounds' worth, "a" lost one to its own crash, and both lost one to the coordinator's.
    for name, rounds, budget in (("a", 4, 2), ("b", 5, 8)):
        results = real.results(name)
        spend = results["privacy"]["clients"][name]
        assert results["clients"][name]["rounds"] == rounds
        assert 0.98 * budget < spend["epsilon"] == results["privacy"]["epsilon"] <= budget
        assert channels(real, name) == {"rows", "update", "@weight"}
        seen += [sum(own["count"] for own in spend["releases"])] * (name == "a")
    assert seen[0] < seen[1] < seen[2]
