"""The same file, across processes that each see only their own rows."""

import polars as pl
import pytest

import unalike

pytestmark = pytest.mark.slow


def digests(results):
    return {name: own["digest"] for name, own in results["clients"].items()}


def test_a_search_and_its_baseline_end_as_in_the_simulation(across, settings, simulated, files):
    own = settings(baselines=["alone"], method=None, train={"lr": None}, report={"html": True})
    del own["train"]
    real = across(own).finish()
    expected = simulated(own)
    assert real.digests() == digests(expected)
    for name in files:
        results = real.results(name)
        assert list(results["clients"]) == [name]
        for key in ("score", "alone", "gain_interval", "joint_interval", "rounds", "decision"):
            assert results["clients"][name][key] == expected["clients"][name][key]
        assert "No verdict" not in results["verdict"]["text"][0]
        assert (real.folder / name / "report.html").exists()
    hub = real.results("hub")
    assert hub["withheld"] == list(files)
    assert {own["score"] for own in hub["clients"].values()} == {None}
    assert (real.hub / "report.html").exists()
    assert (
        unalike.predict(real.folder / "a", files["a"], "a").height == pl.read_csv(files["a"]).height
    )
    with pytest.raises(unalike.InputError, match="each site keeps its own model"):
        unalike.predict(real.hub, files["a"], "a")


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "pfedes", "model": ["mlp", "linear", "mlp-16"]},
        {"method": {"name": "fedrep", "correction": "spc"}, "schedule": {"fraction": 0.5}},
        {"method": "fedmd", "model": ["mlp", "linear"], "data": {"public": True}},
        {"method": {"name": "feddf", "weighting": "validation"}, "data": {"public": True}},
        {
            "method": "fedper",
            "uplink": {"compress": {"top_k": 0.2, "bits": 4}, "robust": {"screen": True}},
            "downlink": {"compress": {"bits": 8}},
        },
        {"method": "fedproto", "baselines": ["alone"], "fallback": True},
    ],
    ids=["pfedes", "fedrep+spc", "fedmd", "feddf", "compressed", "fallback"],
)
def test_digests_are_those_of_the_simulation(across, settings, simulated, sites, tmp_path, changes):
    if "data" in changes:
        pl.read_csv(sites).filter(site="e").select("age", "dose", "job").write_csv(
            tmp_path / "p.csv"
        )
        changes = changes | {"data": {"public": str(tmp_path / "p.csv")}}
    real = across(settings(**changes))
    expected = digests(simulated(settings(**changes)))
    assert real.finish().digests() == expected


def test_a_comparison_makes_the_same_choices_and_shares_scores_by_consent(
    federation, settings, simulated, files
):
    own = settings(method=None, compare={"methods": ["fedavg", "fedper"], "trials": 2}, rounds=6)
    own["report"]["html"] = own["trees"] = True
    real = federation().serve(own, files, "--compare")
    for name, file in files.items():
        real.join(name, file, *["--share-scores"] * (name != "d"))
    expected = simulated(own, unalike.compare)
    assert real.finish().digests() == digests(expected)
    hub = real.results("hub")
    assert hub["winner"] == expected["winner"]
    for name in files:
        theirs = expected["clients"][name]
        theirs["methods"] = {k: v for k, v in theirs["methods"].items() if "pooled" not in k}
        for key in ("choice", "score", "score_interval", "methods", "joint_interval"):
            assert real.results(name)["clients"][name][key] == theirs[key]
            assert name == "d" or hub["clients"][name][key] == theirs[key]
    curves = {name: own.get("calibration") for name, own in hub["clients"].items()}
    shared = {name: own for name, own in curves.items() if own}
    assert shared and "d" not in shared
    assert shared == {name: real.results(name)["clients"][name]["calibration"] for name in shared}
    cases = [real.results(name)["summary"]["cases"]["caught"] for name in shared]
    caught = hub["summary"]["cases"]["caught"]
    assert caught["score"] * caught["rows"] == pytest.approx(
        sum(c["score"] * c["rows"] for c in cases)
    )
    assert hub["withheld"] == ["d"]
    assert (hub["clients"]["d"]["score"], hub["clients"]["d"]["digest"]) == (None, None)
