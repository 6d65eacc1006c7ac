"""A site's own mapping, and its check against a coordinator on loopback."""

import json
import sys

import numpy as np
import polars as pl
import pytest

import unalike
from unalike import light
from unalike.cli.main import main
from unalike.config.reading import assignments, experiment_for
from unalike.core.files import write_json
from unalike.data.config.settings import DataSettings
from unalike.data.prepare import prepare
from unalike.deploy.coordinator.service import CoordinatorService
from unalike.deploy.https.address import Address
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.task_client import TaskClient
from unalike.deploy.https.task_server import TaskServer
from unalike.deploy.site.checking import CheckFailed

MAPPING = {"rename": {"CAD": "ill"}, "scale": {"chol": 38.67}, "recode": {"smokes": {1: 0, 2: 1}}}


def table(seed=0):
    draw = np.random.default_rng(seed)
    chol = draw.normal(240, 30, 80).round()
    ill = np.where(chol + draw.normal(0, 40, 80) > 250, "yes", "no")
    return pl.DataFrame({"chol": chol, "smokes": draw.integers(0, 2, 80), "ill": ill})


def disguise(frame):
    return frame.with_columns(pl.col("chol") / 38.67, pl.col("smokes") + 1).rename({"ill": "CAD"})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves checks and the status, and posts no task."""
    for name in ("https_proxy", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)
    servers = []

    def hub(uplink=None, **data):
        keys = {"method": "fedavg", "model": "linear", "rounds": 2, "data": data, "uplink": uplink}
        keys["train"] = {"lr": 0.1}
        experiment = experiment_for(None, "ill", None, keys)[0]
        offer = CoordinatorService.of(experiment, False, {}).plan([*"abc"])["offer"]
        servers.append(TaskServer(tmp_path / "hub", Address("127.0.0.1:0"), offer).__enter__())
        servers[-1].roster.ensure([*"abc"])
        return tmp_path / "hub"

    yield hub
    for server in servers:
        server.__exit__()


def check(folder, name, frame, **options):
    try:
        return unalike.join(folder / f"invites/{name}.json", frame, check=True, **options)
    except CheckFailed as failed:
        assert failed.shown["problems"]
        return failed.shown


def checks(folder):
    return {own["name"]: own["check"] for own in unalike.status(folder)["sites"]}


def lines(shown):
    said = " ".join(shown["problems"] + shown["warnings"])
    return assignments(said.split("`")[1::2])["data"]


def test_the_operator_sees_who_is_ready_and_no_value(hub):
    folder, typo = hub(), table().with_columns(pl.col("chol").cast(pl.String))
    typo[7, "chol"] = "12k"
    assert '"12k"' in check(folder, "a", typo)["problems"][0]
    assert not any(checks(folder).values()), "nothing leaves without a yes"
    assert check(folder, "a", typo, yes=True)["told"]
    assert checks(folder)["a"]["problems"] == [
        'Its "chol" has cells that cannot be read as that column\'s.'
    ]
    assert check(folder, "a", table(), yes=True)["ready"]
    assert (
        "is 0 in every" in check(folder, "b", table().with_columns(chol=0), yes=True)["warnings"][0]
    )

    odd, own = disguise(table(2)), {}
    shown = check(folder, "c", odd, yes=True)
    assert {c["name"]: c["kind"] for c in shown["columns"]}["ill"] == "not found"
    assert checks(folder)["c"]["problems"] == ['It has no column "ill".']
    own = lines(shown)["sites"]["c"]
    shown = check(folder, "c", odd, yes=True, data=own)
    assert [found["ready"] for found in checks(folder).values()] == [True, True, False]
    assert check(folder, "c", odd, yes=True, data=own | lines(shown))["ready"]
    found = checks(folder)
    assert found["c"]["ready"] and "the same in every" in found["b"]["warnings"][0]
    kept = "".join((folder / name).read_text() for name in ("log.jsonl", "wire/checks.json"))
    assert "12k" not in kept and "CAD" not in kept
    assert not any(site["present"] for site in unalike.status(folder)["sites"])


def test_a_latecomer_is_held_against_the_agreed_encoding(hub, monkeypatch, capsys, tmp_path):
    folder, odd = hub(), disguise(table(2)).rename({"CAD": "ill"})
    agreed = prepare(DataSettings(target="ill"), 0, {"a": table(), "b": table(1)}).encoding
    write_json(folder / "wire/sites.json", {"encoding": agreed.to_json()})
    shown = check(folder, "c", odd, yes=True)
    assert len(checks(folder)["c"]["problems"]) == 2
    assert check(folder, "c", odd, yes=True, data=lines(shown))["ready"]

    odd.write_csv(tmp_path / "c.csv")
    command = ["join", folder / "invites/c.json", "--data", tmp_path / "c.csv", "--check", "--yes"]
    for arguments, status in ((command, 2), (["status", folder], 0)):
        monkeypatch.setattr(sys, "argv", ["unalike", *map(str, arguments)])
        with pytest.raises(SystemExit, match=str(status)):
            main()
    out, err = capsys.readouterr()
    assert "mean 2" in out and "not ready" in out and "seems to be in other units" in out
    assert "No value" in err and "data.sites.c.scale.chol = 38.67" in err


@pytest.mark.slow
def test_under_privacy_a_check_tells_only_whether_the_file_is_ready(hub):
    schema = {"classes": ["no", "yes"], "columns": {"chol": [100, 400]}}
    folder = hub({"privacy": {"level": "record", "epsilon": 5}}, schema=schema)
    shown = check(folder, "a", table().with_columns(pl.col("chol") * 10), yes=True)
    assert shown["told"] == {"findings": [{"kind": "file", "fails": True}]}


def test_a_report_holds_only_the_declared_words(hub, tmp_path):
    folder = hub()
    with TaskClient(Invite.read(folder / "invites/a.json"), tmp_path, print) as link:
        for report in ({"columns": {"x": "12k"}}, {"findings": [{"kind": "12k", "fails": True}]}):
            with pytest.raises(unalike.InputError, match="malformed"):
                link.check(report)
    assert not any(checks(folder).values())


@pytest.mark.slow
def test_a_sites_table_reaches_only_that_site_and_hides_no_identifier(hub, tmp_path):
    schema = {"classes": ["no", "yes"], "columns": {"chol": [100, 400]}}
    folder = hub(schema=schema, sites={"c": MAPPING, "b": {"rename": {"patient_id": "code2"}}})
    assert ["CAD" in (folder / f"invites/{n}.json").read_text() for n in "abc"] == [0, 0, 1]
    for own in ({}, MAPPING):
        shown = check(folder, "c", disguise(table()), data=own)
        assert shown["ready"] and shown["columns"] == check(folder, "a", table())["columns"][:3]
    with pytest.raises(unalike.InputError, match="no longer counts as an identifier"):
        check(folder, "b", table())
    with pytest.raises(unalike.InputError, match='those of "a"'):
        check(folder, "a", table(), data={"sites": {"c": MAPPING}})
    rows = {"train": (table(), table()["ill"])}
    for name, words in (("c", "data.sites.c, which is for files"), ("a", "Agree with yes")):
        with pytest.raises(unalike.InputError, match=words):
            light.join(folder / f"invites/{name}.json", print, rows, tmp_path / name)


@pytest.mark.slow
def test_mapped_sites_end_with_the_clean_simulations_models(
    federation, settings, simulated, tmp_path
):
    (folder := tmp_path / "clean").mkdir()
    for seed, name in enumerate("abc"):
        table(seed).write_csv(folder / f"{name}.csv")
        (disguise(table(seed)) if seed else table()).write_csv(tmp_path / f"{name}.csv")
    expected = simulated(settings(data={"source": str(folder)}))["clients"]
    keys = json.loads(json.dumps(MAPPING))
    real = federation().serve(settings(data={"sites": {"b": keys}}), "abc")
    (tmp_path / "c.toml").write_text('[data]\nrename.CAD = "ill"\nrecode.smokes = { 1 = 0, 2 = 1 }')
    assert check(real.hub, "c", tmp_path / "c.csv", yes=True, data=keys)["ready"]
    for name in "ab":
        real.join(name, tmp_path / f"{name}.csv")
    own = "--settings", tmp_path / "c.toml", "--set", "data.scale.chol=38.67"
    real.join("c", tmp_path / "c.csv", *own)
    assert real.finish().digests() == {name: own["digest"] for name, own in expected.items()}
    files = [
        path for path in real.folder.rglob("*") if path.is_file() and b"CAD" in path.read_bytes()
    ]
    assert not {path.relative_to(real.folder).parts[0] for path in files} & {"a"}
    for name in "bc":
        raw = unalike.predict(real.folder / name, tmp_path / f"{name}.csv", name)
        clean = unalike.predict(tmp_path / "simulated-0", folder / f"{name}.csv", name)
        assert raw.equals(clean)
    audit = unalike.audit(real.hub, witness=real.folder / "c")
    assert "check" in [own["kind"] for own in audit["sent"]["sites"]["c"]["messages"]]
