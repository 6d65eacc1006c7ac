"""A coordinator and two sites that crashed in round 3 of 4, and one site as it then finished.

Never write these again: add others. They hold no key or secret, so new invites stand in.
"""

import json
import shutil
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest
from deploy.federations import Federation, until
from polars.testing import assert_frame_equal

import unalike


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format-1") / "sites", tmp_path / "sites")


def predicts_as_it_did(stored, site):
    found = unalike.predict(stored / site, stored / "a.csv", "a")
    assert_frame_equal(found, pl.read_csv(stored / "predicted.csv"), check_dtypes=False)


def test_a_finished_site_predicts_and_its_log_holds(stored):
    predicts_as_it_did(stored, "finished")
    assert "fedrep" in unalike.report(stored / "finished").read_text()
    assert unalike.audit(stored / "finished", attacks=False)["log"]


def test_a_coordinator_stopped_while_closing_keeps_the_intervals_that_sites_shared(tmp_path):
    """The intervals are those that the same directory gave when it was written."""
    hub = shutil.copytree(Path(__file__).with_name("format-1") / "closing", tmp_path / "hub")
    clients = unalike.resume(hub, progress=False)["clients"]
    assert clients["a"]["gain_interval"] == pytest.approx([-0.250913, 0.250913], abs=1e-6)
    assert clients["b"]["joint_interval"] == pytest.approx([-0.228762, 0.228762], abs=1e-6)


@pytest.mark.slow
def test_stopped_sites_and_their_coordinator_end_as_they_would_have(stored):
    with closing(Federation(stored)) as real:
        real.start("hub", "resume", real.hub)
        until(lambda: (real.hub / "operator.json").exists() or not real.alive("hub"))
        real.check()
        for name in "ab":
            new = json.loads(unalike.invite(real.hub, name).read_text())
            path = stored / name / "invite.json"
            renewed = {key: new[key] for key in ("url", "certificate", "secret")}
            path.write_text(json.dumps(json.loads(path.read_text()) | renewed))
            real.start(name, "resume", stored / name)
        real.finish()
    predicts_as_it_did(stored, "a")
