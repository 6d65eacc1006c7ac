"""A consortium's year on loopback, with a kill in each stage.

The four hospitals' tables are made up. With UNALIKE_HOSPITALS set to a folder of cleveland.csv,
hungarian.csv, switzerland.csv and va.csv, it lives the year on those.
"""

import hashlib
import json
import os
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from deploy.federations import until
from deploy.hooks import crashing_at_a_write, crashing_before_the_checkpoint

import unalike

pytestmark = pytest.mark.slow

SIZES = {"cleveland": 303, "hungarian": 294, "va": 200, "switzerland": 123}
FOUNDERS, NEWCOMER, LEAVER = ["cleveland", "hungarian", "va"], "switzerland", "va"
MAPPINGS = {
    "hungarian": ["data.rename.CAD=disease", 'data.recode.sex={male="1",female="0"}'],
    "va": ["data.scale.thalach=60"],
}
SETTINGS = {
    "rounds": 5,
    "model": {"name": "linear"},
    "train": {"lr": 0.1, "weight_decay": 0.0},
    "data": {"target": "disease", "missing": ["?"], "confirm": ["chol"]},
    "engine": {"stack": False},
    "report": {"html": False},
    "trees": False,
}
KILLED = 9


def make_up(name):
    draw, count = np.random.default_rng(SIZES[name]), SIZES[name]

    def pick(*values):
        return draw.choice(values, count)

    def measure(mean, spread):
        return draw.normal(mean, spread, count).round().astype(int)

    own = {"age": measure(54, 9), "sex": pick(0, 1, 1), "cp": pick(1, 2, 3, 4, 4)}
    own |= {"trestbps": measure(132, 18), "chol": measure(245, 45) * (name != NEWCOMER)}
    own |= {"fbs": pick(0, 0, 1), "restecg": pick(0, 1, 2), "thalach": measure(140, 24)}
    own |= {"exang": pick(0, 1), "oldpeak": draw.gamma(1, 1, count).round(1)}
    own |= {"slope": pick(1, 2, 3), "ca": pick(0, 1, 2, 3), "thal": pick(3, 6, 7)}
    risk = own["cp"] + own["sex"] + own["exang"] + own["oldpeak"] - own["thalach"] / 30
    own["disease"] = np.where(risk + draw.logistic(size=count) > 0.3, "yes", "no")
    for column in ("slope", "ca", "thal") if name != "cleveland" else ():
        own[column] = np.where(draw.random(count) < 0.6, "?", own[column].astype(str))
    return pl.DataFrame(own).cast(pl.String)


def read_hospital(name):
    if folder := os.environ.get("UNALIKE_HOSPITALS"):
        frame = pl.read_csv(Path(folder) / f"{name}.csv", infer_schema=False)
        return frame.sample(fraction=1, shuffle=True, seed=0)
    return make_up(name)


def as_exported(name, frame):
    """One hospital has other names, and one counts heartbeats by the second."""
    if name == "hungarian":
        words = pl.col("sex").replace({"1": "male", "0": "female"})
        return frame.with_columns(words).rename({"disease": "CAD"})
    if name == "va":
        return frame.with_columns(pl.col("thalach").cast(pl.Float64, strict=False) / 60)
    return frame


def checksums(folder):
    """Of the runs in it, and not of their ledgers."""
    runs = (manifest.parent for manifest in folder.glob("*/run.json"))
    files = (path for run in runs for path in run.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def run_once_killed(real, name, *command):
    """A short command, killed as it writes its first file, and then run again."""
    real.start(name, *command, before=partial(crashing_at_a_write, ""))
    assert real.ended(name) == KILLED, real.said(name)
    real.start(name, *command)
    return real.ended(name)


def test_a_consortium_lives_a_year(federation, tmp_path, simulated):
    hospitals = {name: read_hospital(name) for name in SIZES}

    def export(name, end, start=0.0, form=as_exported, folder=tmp_path):
        """That part of the hospital's year."""
        first, last = (round(share * len(hospitals[name])) for share in (start, end))
        file = folder / (f"{name}-{start}-{end}.csv" if folder == tmp_path else f"{name}.csv")
        form(name, hospitals[name][first:last]).write_csv(file)
        return file

    def update(before, files, *options, hub=None, sites=None):
        """Nobody gives an invite, an address, a mapping or a yes again."""
        real = federation()
        real.start("hub", "serve", "--from", before.hub, "--out", real.hub, *options, before=hub)
        for name, file in files.items():
            own = ("--from", before.folder / name, "--data", file, "--out", real.folder / name)
            real.start(name, "join", *own, before=(sites or {}).get(name))
        return real

    def revive(real, name):
        until(lambda: not real.alive(name) or real.check(*real.processes.keys() - {name}))
        assert real.ended(name) == KILLED, real.said(name)
        real.restart(name)

    def splits(real, name):
        return {key: set(own) for key, own in real.lines(name, "splits.jsonl")[0].items()}

    # Winter: unlike exports, a check, and a comparison.
    options = ("--compare", "--methods", "fedavg,fedprox", "--set", "compare.trials=1")
    crash = partial(crashing_before_the_checkpoint, 2)
    winter = federation().serve(SETTINGS, FOUNDERS, *options, before=crash)
    check = ("join", winter.invite("hungarian"), "--data", export("hungarian", 0.5), "--check")
    winter.start("check", *check)
    assert winter.ended("check") == 2 and "rename.CAD" in winter.said("check")
    for name in FOUNDERS:
        mapping = [word for line in MAPPINGS.get(name, ()) for word in ("--set", line)]
        own = ("--data", export(name, 0.5), "--check", *mapping)
        winter.start("check", "join", winter.invite(name), *own)
        assert winter.ended("check") == 0, winter.said("check")
        winter.join(name, export(name, 0.5), *mapping)
    del winter.processes["check"]
    revive(winter, "hub")
    assert winter.finish().results("va")["lineage"]["sites"] == FOUNDERS

    # An export, and next quarter's rows.
    tools, site = federation(), winter.folder / "hungarian"
    whose = ("--client", "hungarian", "--out")
    model, page = tmp_path / "model", tmp_path / "spring.html"
    exporting = ("export", site, *whose, model, "--no-onnx", "--overwrite")
    assert run_once_killed(tools, "export", *exporting) == 0, tools.said("export")
    assert (model / "model.safetensors").exists()
    rows = export("hungarian", 0.75, 0.5)
    ended = run_once_killed(tools, "evaluate", "evaluate", site, rows, *whose, page)
    found = unalike.evaluate(site, rows, "hungarian")
    assert found["score"] > 0.7 and bool(ended) == found["alarm"], tools.said("evaluate")

    # Spring: an update. Two hospitals export all their rows, and one only the new ones.
    untouched = checksums(winter.folder)
    files = {name: export(name, 0.75, 0.5 * (name == "cleveland")) for name in FOUNDERS}
    spring = update(winter, files, sites={"va": partial(crashing_at_a_write, "results.json")})
    revive(spring, "va")
    for name in FOUNDERS:
        entry = spring.finish().results(name)["update"]["clients"][name]
        assert entry["earlier"] is not None and entry["test_rows"] > 10
    for name in ("hungarian", "va"):
        was, now = splits(winter, name), splits(spring, name)
        assert not (was["train"] | was["validation"]) & now["test"] and was["test"] < now["test"]

    # Summer: a new site.
    untouched |= checksums(spring.folder)
    files = {name: export(name, 1.0) for name in FOUNDERS}
    crash = partial(crashing_at_a_write, "roster.json")
    summer = update(spring, files, "--clients", ",".join(SIZES), hub=crash)
    revive(summer, "hub")
    until(lambda: summer.invite(NEWCOMER).exists() or summer.check())
    summer.join(NEWCOMER, export(NEWCOMER, 1.0))
    lineage = summer.finish().results(NEWCOMER)["lineage"]
    assert (lineage["update"], lineage["sites"]) == (2, [*FOUNDERS, NEWCOMER])

    # Autumn: a site leaves while no coordinator is up, and says so again once the update waits.
    assert not unalike.leave(summer.folder / LEAVER)
    untouched |= checksums(summer.folder)
    staying = [name for name in SIZES if name != LEAVER]
    files = {name: export(name, 1.0) for name in staying}
    autumn = update(summer, files, hub=partial(crashing_before_the_checkpoint, 3))
    until(lambda: all(autumn.lines(name, "log.jsonl") for name in staying) or autumn.check())
    assert unalike.leave(summer.folder / LEAVER)
    revive(autumn, "hub")
    for name in ("hub", *staying):
        lineage = autumn.finish().results(name)["lineage"]
        assert set(lineage["sites"]) == set(staying) and lineage["withdrawn"] == {LEAVER: "left"}

    # Those models are of a federation that never had that site, nor an unlike export.
    (clean := tmp_path / "clean").mkdir()
    for name in staying:
        export(name, 1.0, form=lambda _, frame: frame, folder=clean)
    never = SETTINGS | {"data": SETTINGS["data"] | {"source": str(clean)}}
    never["compare"] = {"methods": ["fedavg", "fedprox"], "trials": 1}
    clients = simulated(never, unalike.compare)["clients"]
    assert autumn.digests() == {name: own["digest"] for name, own in clients.items()}

    invites = [
        json.loads(path.read_text())["name"]
        for real in (winter, spring, summer, autumn)
        for path in real.hub.glob("invites/*.json")
    ]
    assert sorted(invites) == sorted(SIZES)
    seasons = (checksums(real.folder) for real in (winter, spring, summer))
    assert {path: mark for own in seasons for path, mark in own.items()} == untouched
