import json
import shutil

import pytest
from torch import nn

import unalike
from unalike import InputError
from unalike.config.reading import experiment_from
from unalike.engine.storage.directory import RunDirectory


def test_a_run_is_replaced_only_when_asked_and_only_by_a_sound_one(go, opened, clouds):
    first = go(clouds())
    (first.path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        go(clouds(), out=first.path, seed=1)
    with pytest.raises(InputError, match="fedavg"):
        go(clouds(), out=first.path, overwrite=True, model=["mlp", "linear"])
    assert opened(first.path).results == first.results
    assert go(clouds(), out=first.path, overwrite=True, seed=1).digests != first.digests
    assert (first.path / "notes.txt").read_text() == "mine"


def test_someone_elses_files_are_never_replaced(go, clouds, tmp_path):
    (tmp_path / "models").mkdir()
    with pytest.raises(InputError, match="holds models"):
        go(clouds(), out=tmp_path, overwrite=True)


def test_resume_refuses_changed_data(unfinished, sites, ill):
    out, text = unfinished(sites, data=ill), sites.read_text()
    sites.write_text(text.replace("cook", "pilot", 1))
    with pytest.raises(InputError, match="data changed"):
        unalike.resume(out)
    sites.write_text(text)
    assert unalike.resume(out, workers=1)["training"]["rounds"] == 3


def test_resume_refuses_changed_settings(unfinished, sites, ill):
    out = unfinished(sites, data=ill)
    file = out / "experiment.toml"
    file.write_text(file.read_text().replace("lr = 0.1", "lr = 0.2"))
    with pytest.raises(InputError, match="has changed"):
        unalike.resume(out)


def test_resume_refuses_a_changed_model_file(unfinished, clouds, tmp_path):
    file = tmp_path / "nets.py"
    code = "from torch import nn\nbuild = lambda: nn.Sequential(nn.Tanh(), nn.Linear(6, 3))"
    file.write_text(code)
    out = unfinished(clouds(), model=f"{file}:build")
    file.write_text(code.replace("Tanh", "ReLU"))
    with pytest.raises(InputError, match="models changed"):
        unalike.resume(out, clouds())


def test_resume_refuses_a_directory_in_use(unfinished, sites, ill):
    out = unfinished(sites, data=ill)
    with RunDirectory(out).locked(), pytest.raises(InputError, match="in use"):
        unalike.resume(out)


def test_what_came_from_python_is_asked_for_again(go, unfinished, clouds):
    net = nn.Linear(6, 3)
    out = unfinished(clouds(), model=net)
    with pytest.raises(InputError, match="data from Python"):
        unalike.resume(out)
    with pytest.raises(InputError, match="Pass it again"):
        unalike.resume(out, clouds())
    assert unalike.resume(out, clouds(), model=net, workers=1) == go(clouds(), model=net).results


def test_a_finished_run_resumes_to_its_results_and_a_later_format_is_refused(go, clouds):
    run = go(clouds())
    assert unalike.resume(run.path) == run.results
    (run.path / "run.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        unalike.resume(run.path)


def test_overwriting_spares_the_users_files_in_the_runs_folders(go, clouds):
    run = go(clouds(), method="fedper", baselines=["alone"])
    mine = [run.path / folder / "mine.py" for folder in ("models", "baselines", "checkpoints")]
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.write_text("")
    go(clouds(), out=run.path, overwrite=True)
    assert all(file.exists() for file in mine)
    assert not [*run.path.glob("models/own-*"), *run.path.glob("baselines/*.jsonl")]


def test_lines_after_the_checkpoint_are_dropped(unfinished, opened, sites, ill):
    out = unfinished(sites, data=ill)
    with (out / "rounds.jsonl").open("a") as log:
        log.write('{"round": 2}\n{"rou')
    unalike.resume(out, workers=1)
    assert [line["round"] for line in opened(out).lines()] == [1, 2, 3]


def test_a_run_resumes_after_its_project_has_moved(go, unfinished, sites, ill, tmp_path):
    whole, _ = go(sites, data=ill), unfinished(sites, data=ill)
    moved = tmp_path.rename(tmp_path.with_name(tmp_path.name + "-moved"))
    assert unalike.resume(moved / "out", workers=1) == whole.results


@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_files_that_went_with_a_run_are_read_and_the_others_stay(tmp_path, how):
    old, new = tmp_path / "old", tmp_path / "new"
    for name in ("data/a/t.csv", "nets/net.py", "public/p.csv"):
        (old / name).parent.mkdir(parents=True)
        (old / name).touch()
    data = {"source": str(old / "data/*/t.csv"), "public": str(old / "public/p.csv")}
    experiment = experiment_from({"data": data, "model": {"name": f"{old}/nets/net.py:build"}})
    (old / "out").mkdir()
    RunDirectory(old / "out").start(experiment, {}, "run")
    for name in ("out", "data", "nets"):
        how(old / name, new / name)
    found = RunDirectory(new / "out").experiment()
    assert (found.data.source, found.data.public) == (f"{new}/data/*/t.csv", data["public"])
    assert found.model.name == f"{new}/nets/net.py:build"


def test_a_run_that_leaves_its_folder_of_tables_still_reads_them(tmp_path):
    (old := tmp_path / "old/out").mkdir(parents=True)
    (old.parent / "a.csv").touch()
    experiment = experiment_from({"data": {"source": str(old.parent)}})
    RunDirectory(old).start(experiment, {}, "run")
    new = RunDirectory(shutil.move(old, tmp_path / "new/out"))
    assert new.experiment().data.source == str(old.parent)
    shutil.move(old.parent / "a.csv", new.path.parent)
    assert new.experiment().data.source == str(new.path.parent)


def test_a_copied_run_resumes_on_the_file_beside_it(unfinished, sites, ill, tmp_path):
    out = shutil.copytree(unfinished(sites, data=ill), tmp_path / "copy/out")
    beside, text = out.parent / sites.name, sites.read_text()
    beside.write_text(text.replace("cook", "pilot", 1))
    with pytest.raises(InputError, match=r"data changed.*now reads .*copy"):
        unalike.resume(out)
    sites.replace(beside)
    assert unalike.resume(out, workers=1)["training"]["rounds"] == 3


def test_a_methods_defaults_are_stored(go, clouds):
    run = go(clouds(), method="pfedes")
    assert "width = 128" in (run.path / "experiment.toml").read_text()
    assert '"width": 128' in (run.path / "models/index.json").read_text()


@pytest.mark.parametrize("name", ["~no-such-user/out", "x" * 300])
def test_an_impossible_directory_is_refused(go, clouds, name):
    with pytest.raises(InputError, match="another directory"):
        go(clouds(), out=name)


def test_a_users_files_are_neither_replaced_nor_cleared_away(go, clouds, tmp_path):
    names = [
        "tables/clients.csv",
        "labels.json",
        "best.toml",
        "methods/7.jsonl",
        "repeats/1/run.json",
    ]
    files = [tmp_path / "out" / name for name in names]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    for overwrite in (False, True):
        with pytest.raises(unalike.InputError, match="which this run would replace"):
            go(clouds(), out=tmp_path / "out", overwrite=overwrite, report={"html": True})
        go(clouds(), out=tmp_path / "out", overwrite=overwrite)
    assert {file.read_text() for file in files} == {"mine"}


@pytest.mark.parametrize("name", ["report.html", "tables/clients.csv", "tables/series.tex"])
def test_a_later_report_replaces_no_file_of_the_users(go, clouds, name):
    run = go(clouds(), rounds=1, faults={"dropout": 0.3})
    (mine := run.path / name).parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    with pytest.raises(InputError, match="Move it"):
        unalike.report(run.path)
    assert mine.read_text() == "mine"
    mine.unlink()
    # As after a kill between the tables and the page.
    unalike.report(run.path).unlink()
    assert (run.path / "tables/ledger.csv").exists() and unalike.report(run.path).exists()


@pytest.mark.parametrize("level", ["client", "record"])
def test_overwriting_keeps_the_privacy_that_was_spent(go, unfinished, clouds, level):
    private = {"uplink": {"privacy": {"level": level, "epsilon": 4}}, "rounds": 2}
    private["data"] = {"schema": {"classes": ["0", "1", "2"], "shape": [6]}}
    out = unfinished(clouds(), **private)
    spent = {
        p.relative_to(out): p.read_bytes()
        for p in out.rglob("*.json")
        if "spend" in str(p.relative_to(out))
    }
    second = go(clouds(), out=out, overwrite=True, **private)
    for _ in range(2):
        go(clouds(), out=out, overwrite=True, rounds=1)
    assert spent and {name: (out / "earlier/1" / name).read_bytes() for name in spent} == spent
    kept = json.loads((out / "earlier/2/privacy.json").read_text())
    assert kept["privacy"] == second.results["privacy"] and not (out / "earlier/3").exists()
