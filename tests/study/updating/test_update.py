import json
import shutil

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import unalike
from unalike import InputError
from unalike.cli.results import print_results
from unalike.core.results import Results
from unalike.engine.storage.directory import RunDirectory
from unalike.study.updating import keeping, update
from unalike.study.updating.earlier import EarlierRun

QUIET = {"workers": 1, "progress": False}


def digests(results):
    return {name: own["digest"] for name, own in results["clients"].items()}


def splits(folder):
    lines = map(json.loads, (folder / "splits.jsonl").read_text().splitlines())
    return {line.pop("client"): line for line in lines}


@pytest.fixture(scope="module")
def year(tmp_path_factory, quarter, quick, checksums):
    """A first run, and an update with more rows, a new site, a new category and a new column."""
    home = tmp_path_factory.mktemp("year")
    unalike.run(quarter(home / "q0", [0]), home / "first", **quick, **QUIET)
    before = checksums(home / "first")
    wider = quarter(home / "q1", [0, 1], "abcde", lambda f: f.with_columns(odd=pl.col("age") % 2))
    report = {"html": True}
    results = unalike.run(wider, home / "second", earlier=home / "first", report=report, **QUIET)
    yield home, results
    assert checksums(home / "first") == before


def test_an_update_takes_the_settings_and_starts_from_the_earlier_model(year):
    home, results = year
    assert results["training"]["warm_start"] and results["training"]["lr"] == 0.3
    trials = map(json.loads, (home / "second/trials.jsonl").read_text().splitlines())
    losses = {own["settings"]["start"]: own["validation"]["loss"] for own in trials}
    assert losses["earlier"] < losses["scratch"]
    assert results["lineage"] == {
        "update": 1,
        "sites": [*"abcde"],
        "withdrawn": {},
        "earlier": [[*"abcd"]],
    }


def test_earlier_and_new_are_scored_on_rows_that_neither_trained_on(year, capsys):
    home, results = year
    was, now = splits(home / "first"), splits(home / "second")
    for name in "abcd":
        assert not {*was[name]["train"], *was[name]["validation"]} & {*now[name]["test"]}
        rows = pl.read_csv(home / f"q1/{name}.csv")[now[name]["test"]]
        entry = results["update"]["clients"][name]
        for run, score in (("first", entry["earlier"]), ("second", entry[entry["kept"]])):
            predicted = unalike.predict(home / run, rows, name, trust_inputs=True)["p_yes"]
            assert roc_auc_score(rows["ill"], predicted) == pytest.approx(score)
    assert results["update"]["clients"]["e"]["reason"] == "It had no model."
    print_results(results)
    assert "from the earlier model" in " ".join(capsys.readouterr().out.split())
    assert "Earlier against new" in (home / "second/report.html").read_text()


def test_a_better_earlier_model_is_kept_through_updates_and_outlives_its_run(year, tmp_path):
    home, _ = year
    first, rows = shutil.copytree(home / "first", tmp_path / "first"), home / "q1/a.csv"
    poor = {"model": "linear", "train": {"lr": 1e-6}, "rounds": 1}
    unalike.run(home / "q1", tmp_path / "poor", earlier=first, **poor, **QUIET)
    shutil.rmtree(first)
    results = unalike.run(None, tmp_path / "again", earlier=tmp_path / "poor", **QUIET)
    shutil.rmtree(tmp_path / "poor")
    was, typed = json.loads((home / "first/results.json").read_text()), Results(**results)
    for name in "abcd":
        entry = results["update"]["clients"][name]
        assert (entry["kept"], entry["model_of"]) == ("earlier", 0)
        assert results["clients"][name]["score"] == entry["earlier"] != entry["new"]
        assert digests(results)[name] == digests(was)[name]
    assert typed.rows_of("a") == [*"abcd"] and typed.rows_of("e") == [*"abcde"]
    runs = home / "first", tmp_path / "again"
    assert pl.DataFrame.equals(*(unalike.predict(run, rows, "a") for run in runs))
    exports = [unalike.export(run, "a", tmp_path / f"of-{run.name}", onnx=False) for run in runs]
    for file in ("model.safetensors", "encoding.json"):
        assert len({(folder / file).read_bytes() for folder in exports}) == 1


@pytest.mark.slow
def test_a_kept_model_has_its_own_risks_and_is_evaluated_by_the_updates_metric(
    year, quick, tmp_path
):
    home, _ = year
    poor = {"model": "linear", "train": {"lr": 1e-6}, "rounds": 1, **QUIET}
    results = unalike.run(None, tmp_path / "f1", earlier=home / "first", metric="f1", **poor)
    found = unalike.evaluate(tmp_path / "f1", rows := home / "q1/a.csv", "a")
    assert results["update"]["clients"]["a"]["kept"] == "earlier" and found["metric"] == "f1"
    assert found["metrics"]["auc"]["at_training"] == results["clients"]["a"]["metrics"]["auc"]

    time = (pl.col("dose") - pl.col("age") / 10).exp() * 1e3 + pl.int_range(pl.len()) % 7
    frames = {n: pl.read_csv(home / f"q1/{n}.csv").with_columns(time=time) for n in "ab"}
    timed = quick | {"target": "time", "data": {"event": "ill"}}
    unalike.run(frames, tmp_path / "old", **timed, **QUIET)
    results = unalike.run(frames, tmp_path / "new", earlier=tmp_path / "old", **poor)
    assert results["update"]["clients"]["a"]["kept"] == "earlier"
    old, new = (unalike.predict(tmp_path / n, rows, "a", horizon=9) for n in ("old", "new"))
    assert old.equals(new)


def test_a_model_that_would_refuse_the_updates_own_rows_is_not_kept(year, tmp_path, monkeypatch):
    home, _ = year
    monkeypatch.setattr(keeping, "_is_better", lambda *_: True)
    data = {"sites": {"a": {"scale": {"age": 12}}}, "confirm": ["age"]}
    results = unalike.run(None, tmp_path / "out", earlier=home / "first", data=data, **QUIET)
    assert [results["update"]["clients"][name]["kept"] for name in "ab"] == ["new", "earlier"]
    assert len(unalike.predict(tmp_path / "out", home / "q0/a.csv", "a")) == 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"threshold": 0.2}, "another threshold"),
        ({"data": {"positive": "no"}}, "another positive"),
        ({"data": {"ignore": ["dose"]}}, "no longer an input"),
        ({"train": {"dtype": "float64"}}, ""),
    ],
)
def test_a_kept_model_overrules_no_setting(year, quick, changes, reason, tmp_path, monkeypatch):
    frames = {name: pl.read_csv(year[0] / f"q0/{name}.csv") for name in "ab"}
    frames["b"] = frames["b"].drop("dose")
    unalike.run(frames, tmp_path / "old", **quick | {"rounds": 1}, **QUIET)
    monkeypatch.setattr(keeping, "_is_better", lambda *_: True)
    results = unalike.run(frames, tmp_path / "new", earlier=tmp_path / "old", **changes, **QUIET)
    entry = results["update"]["clients"]["a"]
    assert entry["kept"] == ("new" if reason else "earlier") and reason in entry.get("reason", "")


def test_a_run_that_missed_the_end_of_its_refit_has_trained_on_all_rows(year, tmp_path):
    """As a site's may have."""
    folder = shutil.copytree(year[0] / "first", tmp_path / "site")
    (folder / "results.json").unlink()
    manifest = json.loads((folder / "run.json").read_text())
    manifest["experiment"]["refit"] = True
    (folder / "run.json").write_text(json.dumps(manifest))
    history = EarlierRun(RunDirectory(folder), tmp_path, None).read_history(None)
    assert not history.snapshots[0].splits.any()


def test_test_rows_choose_nothing(year, tmp_path):
    home, results = year
    shutil.copytree(home / "q1", tmp_path / "turned")
    for name, own in splits(home / "second").items():
        frame, place = pl.read_csv(file := tmp_path / f"turned/{name}.csv"), pl.int_range(pl.len())
        tested = place.is_in(own["test"]) & (place >= 100) & (name != "e")
        older = pl.when(tested).then(150 - pl.col("age")).otherwise("age")
        frame.with_columns(age=older).write_csv(file)
    turned = unalike.run(tmp_path / "turned", tmp_path / "out", earlier=home / "first", **QUIET)
    assert digests(turned) == digests(results)
    assert turned["summary"]["weighted"] < results["summary"]["weighted"] - 0.1


@pytest.mark.slow
def test_after_a_withdrawal_the_models_are_those_of_a_federation_without_it(
    year, quarter, quick, tmp_path
):
    home, _ = year
    open_rate, fewer = {"train": {"lr": None}}, quarter(tmp_path / "fewer", [0, 1], "abd")
    named = {"model": {"name": "mlp", "clients": {"c": "mlp"}}}
    named["data"] = {"sites": {"c": {"scale": {"dose": 1.1}}}}
    unalike.run(home / "q0", tmp_path / "tuned", **quick | open_rate | named, **QUIET)
    results = unalike.run(fewer, tmp_path / "out", earlier=tmp_path / "tuned", **QUIET)
    never = unalike.run(fewer, tmp_path / "never", **quick | open_rate, **QUIET)
    assert digests(results) == digests(never) and results["update"] == {"afresh": True}
    assert results["lineage"]["sites"] == [*"abd"]
    assert results["lineage"]["withdrawn"] == {"c": "omitted"}


@pytest.mark.slow
def test_a_stopped_update_resumes_to_the_same_models_after_a_move(year, tmp_path, monkeypatch):
    home, results = year
    first = shutil.copytree(home / "first", tmp_path / "here/first")
    shutil.copytree(home / "q1", tmp_path / "here/q1")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(update, "keep_better", lambda *_: 1 / 0)
        unalike.run(tmp_path / "here/q1", tmp_path / "here/out", earlier=first, **QUIET)
    (tmp_path / "here").rename(tmp_path / "there")
    resumed = unalike.resume(tmp_path / "there/out", **QUIET)
    assert digests(resumed) == digests(results) and resumed["update"] == results["update"]


@pytest.mark.slow
def test_a_comparison_updates_a_run_on_new_rows_alone(year, quarter, tmp_path):
    home, _ = year
    options = {"methods": "fedavg", "earlier": home / "first", "compare": {"trials": 1}}
    results = unalike.compare(quarter(tmp_path / "new", [2]), tmp_path / "out", **options, **QUIET)
    assert all(own["test_rows"] == 20 for own in results["update"]["clients"].values())
    assert any("Training alone lacks them" in notice for notice in results["notices"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"target": "job"}, "data.rename"),
        ({"uplink": {"privacy": {"level": "client", "epsilon": 1}}}, "had no privacy"),
        ({"out": "first", "overwrite": True}, "never changes the earlier run"),
        ({"out": "first/inside"}, "never changes the earlier run"),
        ({"earlier": "q0"}, "holds no run"),
    ],
)
def test_what_cannot_be_an_update_is_refused(year, changes, words):
    home, changes = year[0], dict(changes)
    out, earlier = home / changes.pop("out", "refused"), home / changes.pop("earlier", "first")
    with pytest.raises(InputError, match=words):
        unalike.run(None, out, earlier=earlier, **changes, **QUIET)
    assert not (home / "refused").exists()


@pytest.mark.slow
def test_a_run_without_a_history_is_updated_only_while_its_data_is_there(quarter, quick, tmp_path):
    """As the last release left it."""
    unalike.run(data := quarter(tmp_path / "q0", [0]), tmp_path / "old", **quick, **QUIET)
    (tmp_path / "old/splits.safetensors").unlink()
    shutil.rmtree(tmp_path / "old/welcome")
    later = quarter(tmp_path / "q1", [0, 1])
    unalike.run(later, tmp_path / "new", earlier=tmp_path / "old", **QUIET)
    assert {*splits(tmp_path / "old")["a"]["train"]} < {*splits(tmp_path / "new")["a"]["train"]}
    shutil.copy(later / "a.csv", data)
    with pytest.raises(InputError, match="Put back"):
        unalike.run(None, tmp_path / "refused", earlier=tmp_path / "old", **QUIET)
