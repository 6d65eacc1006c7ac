"""Neither `--overwrite` nor a damaged disk loses a site's log, its budget or its result."""

from functools import partial

import pytest
from deploy.federations import until
from deploy.hooks import crashing_before_the_checkpoint, crashing_before_the_reply

import unalike
from unalike.deploy.https import audit_log

pytestmark = pytest.mark.slow

STATEFUL = {"method": "fedper", "model": {"name": "mlp", "hidden": [600]}, "rounds": 4}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def zero(path):
    content = path.read_bytes()
    path.write_bytes(content[:-4096] + bytes(4096))


def digests(results):
    return {name: own["digest"] for name, own in results["clients"].items()}


@pytest.fixture
def stopped(federation, files):
    """A federation whose site "a" has crashed in round 3."""

    def stopped(settings, training="method"):
        real = federation().serve(settings, files)
        crash = partial(crashing_before_the_reply, 3, training)
        for name, file in files.items():
            real.join(name, file, before=crash if name == "a" else None)
        assert real.ended("a") == 9, real.said("a")
        return real

    return stopped


def test_overwrite_removes_nothing_of_a_run_that_the_site_is_in(
    stopped, settings, simulated, files
):
    real, rows = stopped(own := settings(**STATEFUL)), files["a"].read_text()
    before = contents(real.folder / "a")
    for text, options, words in (
        (rows.replace("cook", "pilot"), (), "data changed"),
        (rows, ("--share-scores",), "other options"),
    ):
        files["a"].write_text(text)
        real.join("a", files["a"], "--overwrite", *options)
        assert real.ended("a") == 2 and words in real.said("a")
        assert contents(real.folder / "a") == before
    real.join("a", files["a"], "--overwrite")
    assert real.finish().digests() == digests(simulated(own))
    assert audit_log.verify(real.folder / "a/log.jsonl", real.hub / "log.jsonl")


def test_options_may_change_until_the_encoding_is_agreed(federation, settings, files):
    real = federation().serve(settings(rounds=1), files)
    real.join("a", files["a"])
    until(lambda: any(own["event"] == "reply-accepted" for own in real.lines("a", "log.jsonl")))
    real.kill("a")
    for name, file in files.items():
        real.join(name, file, "--overwrite", "--share-scores")
    assert not real.finish().results("hub")["withheld"]
    assert audit_log.verify(real.folder / "a/log.jsonl", real.hub / "log.jsonl")


def test_another_run_replaces_one_only_if_its_invite_works_and_keeps_the_records(
    federation, settings, files, tmp_path
):
    schema = {"classes": ["no", "yes"], "columns": {"age": [20, 26]}}
    privacy = {"privacy": {"level": "record", "epsilon": 8}}
    own = settings(rounds=1, data={"schema": schema}, uplink=privacy)
    real, site = federation().serve(own, "a"), tmp_path / "federation-0/a"
    real.join("a", files["a"])
    real.finish()
    logs = {name: (real.folder / name / "log.jsonl").read_bytes() for name in ("a", "hub")}
    before, spent = contents(site), contents(site / "privacy")

    real.invite("a").unlink()
    real.serve(own, files, "--overwrite")
    (tmp_path / "revoked.json").write_bytes(real.invite("c").read_bytes())
    unalike.revoke(real.hub, "c")
    with pytest.raises(unalike.InputError, match=r"secret.*is as it was"):
        unalike.join(tmp_path / "revoked.json", files["a"], site, yes=True, overwrite=True)
    assert contents(site) == before

    for name in "abd":
        real.join(name, files[name], "--overwrite")
    real.finish()
    for name, log in logs.items():
        assert (kept := real.folder / name / "earlier/1/log.jsonl").read_bytes() == log
        assert audit_log.verify(kept)
    assert audit_log.verify(site / "log.jsonl", real.hub / "log.jsonl")
    assert spent and spent.items() < contents(site / "privacy").items()


def test_a_site_that_joined_elsewhere_replaces_no_run(stopped, settings, files, go, clouds):
    real, other = stopped(settings(**STATEFUL)), go(clouds()).path
    before = contents(other)
    with pytest.raises(unalike.InputError, match="from another directory"):
        unalike.join(real.invite("a"), files["a"], other, yes=True, overwrite=True)
    assert contents(other) == before


@pytest.mark.parametrize(
    ("crashed", "damaged"), [("method", "method"), ("alone", "alone"), ("alone", "method")]
)
def test_a_sites_damaged_state_restarts_the_training(
    stopped, settings, simulated, crashed, damaged
):
    real = stopped(own := settings(**STATEFUL, baselines=["alone"]), crashed)
    for state in real.folder.glob(f"a/checkpoints/joined/{damaged}/states/*.safetensors"):
        zero(state)
    real.restart("a")
    assert real.finish().digests() == digests(expected := simulated(own))
    assert real.results("a")["clients"]["a"]["alone"] == expected["clients"]["a"]["alone"]
    assert "damaged" in real.said("a") and "damaged" in real.said("hub")
    assert [line["round"] for line in real.lines()] == [1, 2, 3, 4]


def test_a_coordinators_damaged_state_restarts_the_training(federation, settings, simulated, files):
    own = settings(**STATEFUL)
    real = federation().serve(own, files, before=partial(crashing_before_the_checkpoint, 3))
    for name, file in files.items():
        real.join(name, file)
    assert real.ended("hub") == 9
    zero(real.hub / "checkpoints/method/server.2.safetensors")
    real.restart("hub")
    assert real.finish().digests() == digests(simulated(own)) and "damaged" in real.said("hub")
