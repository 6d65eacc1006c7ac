"""A user's method, which is `fedlc.py` here, with no change to the package."""

import re
import shutil
import sys
from pathlib import Path

import pytest

import unalike
from unalike.core import registry
from unalike.kit import HEAD, Averaging
from unalike.testing.check import check

FILE = Path(__file__).with_name("fedlc.py")
NAME = f"{FILE}:fedlc"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The folder of a package that offers FedLC."""
    info = tmp_path / "site/their_methods-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: their-methods\nVersion: 1.0\n")
    points = "[unalike.methods]\nfedlc = their_methods:fedlc\n"
    (info / "entry_points.txt").write_text(points)
    shutil.copy(FILE, info.parent / "their_methods.py")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setattr(registry, "METHODS", dict(registry.METHODS))
    yield info.parent
    sys.modules.pop("their_methods", None)


def test_fedlc_takes_thirty_lines_and_only_the_kit():
    text = FILE.read_text()
    assert len(text.splitlines()) <= 30
    assert re.findall(r"unalike\S*", text) == ["unalike.kit"]


def test_a_method_in_a_file_keeps_the_contract():
    assert {ruling.status for ruling in check(NAME, tau=0.5)} == {"passed"}


def test_a_method_in_a_file_takes_its_options_and_predicts(go, clouds):
    data = clouds()
    run = go(data, method=NAME)
    assert run.digests != go(data, method={"name": NAME, "tau": 0.0}).digests
    assert len(unalike.predict(run.path, data["c0"]["test"][0], "c0")) == 12
    with pytest.raises(unalike.InputError, match=r"method\.tau"):
        go(data, method={"name": NAME, "tau": "high"})


def test_an_experiment_file_finds_a_method_beside_it(sites, tmp_path):
    shutil.copy(FILE, tmp_path / "mine.py")
    (tmp_path / "e.toml").write_text(
        '[data]\nsource = "sites.csv"\ntarget = "ill"\nclient = "site"\n'
        '[method]\nname = "mine.py:fedlc"\n'
    )
    quick = {"rounds": 1, "baselines": [], "model": "linear", "train": {"lr": 0.1}}
    found = unalike.run(tmp_path / "e.toml", tmp_path / "run", workers=1, progress=False, **quick)
    assert "fedlc" in found["method"]


def test_a_function_is_a_method_and_takes_the_common_options(go, clouds):
    def mine():
        return Averaging(personal=HEAD)

    ours, theirs = (go(clouds(), method={"name": m, "correction": "spc"}) for m in (mine, "fedper"))
    assert ours.digests == theirs.digests


def test_an_entry_point_is_listed_and_runs_by_name(go, clouds, installed):
    (listed,) = [method for method in unalike.methods() if method["name"] == "fedlc"]
    assert (listed["paper"], listed["options"]) == ("Zhang et al., 2022", {"tau": 1.0})
    assert go(clouds(), method="fedlc").digests == go(clouds(), method=NAME).digests


def test_an_entry_point_that_does_not_load_is_named_and_harms_no_other(go, clouds, installed):
    (installed / "their_methods.py").write_text("import a_package_that_is_missing\n")
    go(clouds(), rounds=1)
    with pytest.raises(unalike.InputError, match=r"their_methods:fedlc.*a_package_that_is_missing"):
        check("fedlc")
