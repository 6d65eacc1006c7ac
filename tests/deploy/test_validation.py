"""Refitting, outside validation and a cut-off date across real sites."""

import polars as pl
import pytest
from deploy.federations import until

import unalike

pytestmark = pytest.mark.slow


def test_they_end_as_in_the_simulation_after_a_kill(federation, settings, simulated, files):
    own = settings(refit=True, rounds=1)
    own["compare"] = {"external": True}
    real = federation().serve(own, files)
    for name, file in files.items():
        real.join(name, file, *["--share-scores"] * (name != "d"))
    expected = simulated(own)
    until(lambda: real.check() or (real.hub / "checkpoints/external/1/sites.json").exists())
    real.kill("a")
    real.restart("a")
    assert real.finish().digests() == {n: c["digest"] for n, c in expected["clients"].items()}
    hub = real.results("hub")
    assert real.results("a")["refitted"] == hub["refitted"] == ["fedavg"]
    for name in files:
        theirs, wanted = real.results(name)["external"], expected["external"][name]
        assert list(theirs) == [name]
        assert theirs[name]["score"] == pytest.approx(wanted["score"], abs=1e-6)
        assert hub["external"][name]["score"] == (None if name == "d" else theirs[name]["score"])
    assert hub["external"]["d"]["withheld"]
    assert "curve" not in hub["external"]["a"]["calibration"]
    consent = " ".join(real.said("a").split())
    assert "validation and test rows too" in consent
    assert "count on no mask" in consent


def test_a_tiny_site_only_receives_and_one_without_earlier_rows_is_scored(
    federation, settings, files
):
    for name, file in files.items():
        frame = pl.read_csv(file).head(8 if name == "c" else 999)
        frame.with_columns(day=pl.int_range(pl.len()) + 500 * (name == "d")).write_csv(file)
    own = settings(rounds=1, compare={"external": 2}, uplink={"secure": False})
    own["data"] |= {"time": "day", "test_from": 80}
    real = federation().serve(own, files)
    for name, file in files.items():
        real.join(name, file, "--share-scores")
    hub = real.finish().results("hub")
    assert hub["clients"]["d"]["rows"]["train"] == 0
    assert hub["clients"]["d"]["score"] is not None
    assert 'No row before 80, and so only scored: "d".' in hub["notices"]
    assert "calibration" not in hub["external"]["c"]


def test_what_counts_on_masks_is_refused(federation, settings, files, tmp_path):
    own = settings(compare={"external": True})
    few = federation().serve(own | {"uplink": {"secure": True}}, [*"abc"])
    assert few.ended("hub") == 2
    assert "Invite more sites" in " ".join(few.said("hub").split())
    invite = federation().serve(own, files).invite("a")
    with pytest.raises(unalike.InputError, match="requires a secure sum"):
        unalike.join(invite, files["a"], tmp_path / "a", policy={"secure": True}, yes=True)
