"""Graphs, ratings, text and periods at real sites, and a newcomer after their run."""

import shutil

import numpy as np
import polars as pl
import pytest

import unalike

pytestmark = pytest.mark.slow

NAMES, ROWS = "abc", 60


def graph(draw, folder):
    tables, edges = {}, []
    for name in NAMES:
        nodes = [f"{name}{number}" for number in range(ROWS)]
        tables[name] = {"node": nodes, "x": draw.normal(size=ROWS)}
        edges.append(pl.DataFrame({"from": nodes[2:], "to": nodes[:-2]}))
        edges[-1].write_csv(folder / name)
    pl.concat(edges).write_csv(folder / "all")
    return tables, "edges", {"ends": ["from", "to"]}


def ratings(draw, folder):
    films = [f"film {number}" for number in range(2 * ROWS)]
    for name in (*NAMES, "all"):
        pl.DataFrame({"film": draw.permutation(films)}).write_csv(folder / name)
    tables = {name: {"film": draw.permutation(films)[:ROWS]} for name in NAMES}
    return tables, "catalogue", {"item": "film"}


def text(draw, folder):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("peft")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "bad", "good", "food", "film"]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(folder / "all")
    (folder / "all/vocab.txt").write_text("\n".join(words))
    tables = {}
    for name in NAMES:
        shutil.copytree(folder / "all", folder / name)
        tables[name] = {"review": [" ".join(draw.choice(words[5:], 3)) for _ in range(ROWS)]}
    return tables, "encoder", {"column": "review", "tokens": 8}


def written(tables, folder):
    folder.mkdir()
    for name, columns in tables.items():
        pl.DataFrame(columns).write_csv(folder / f"{name}.csv")
    return folder


@pytest.mark.parametrize(("form", "model"), [(graph, "gcn"), (ratings, None), (text, "hf")])
def test_each_site_names_its_own_second_file(
    federation, settings, simulated, tmp_path, form, model
):
    (others := tmp_path / "others").mkdir()
    tables, key, keys = form(np.random.default_rng(0), others)
    labels = {"ill": np.arange(ROWS) % 2}
    folder = written({name: own | labels for name, own in tables.items()}, tmp_path / "rows")
    data = {"source": str(folder), form.__name__: keys | {key: str(others / "all")}}
    own = settings(rounds=2, model=model, data=data)
    expected = simulated(own)["clients"]
    # The coordinator builds the model, and so needs the encoder.
    if form is not text:
        (others / "all").unlink()
    real = federation().serve(own, NAMES)
    for name in NAMES:
        mine = f"data.{form.__name__}.{key}={others / name}"
        real.join(name, folder / f"{name}.csv", "--set", mine)
    assert real.finish().digests() == {name: client["digest"] for name, client in expected.items()}


@pytest.mark.parametrize("secure", [False, True])
def test_a_site_keeps_its_alarms_and_its_scores_by_period(
    federation, settings, simulated, tmp_path, secure
):
    draw, month, tables = np.random.default_rng(0), np.arange(600) // 300, {}
    for name in NAMES:
        x = draw.normal(size=600)
        turned = (month == 1) & (name == "b")
        tables[name] = {"x": x, "month": month, "ill": ((x > 0) ^ turned).astype(int)}
    folder = written(tables, tmp_path / "rows")
    periods = {"column": "month", "starts": [0, 1], "rounds": 2}
    own = settings(rounds=None, model="linear", data={"source": str(folder), "periods": periods})
    own |= {"train": {"lr": 1.0}, "report": {"html": not secure}, "uplink": {"secure": secure}}
    real = federation().serve(own, NAMES)
    for name in NAMES:
        real.join(name, folder / f"{name}.csv")
    expected = simulated(own)["periods"]["clients"]
    real.finish()
    assert [[alarm["round"] for alarm in expected[name]["alarms"]] for name in NAMES] == [
        [],
        [3],
        [],
    ]
    for name in NAMES:
        assert None not in expected[name]["then"]
        assert real.results(name)["periods"]["clients"] == {name: expected[name]}
    asked = [line for line in real.lines(file="log.jsonl") if line.get("op") == "@periods"]
    assert {line["size"] for line in asked if line["event"] == "reply-accepted"} == {0}
    assert not any("periods" in record for record in (real.results("hub"), *real.lines()))


@pytest.mark.exhaustive
def test_a_newcomer_starts_from_the_coordinators_run_as_from_the_simulations(
    federation, settings, files, tmp_path
):
    newcomer = files.pop("d").rename(tmp_path / "d.csv")
    own = settings(method="fedper")
    real = federation().serve(own, files)
    for name, file in files.items():
        real.join(name, file)
    unalike.run(None, tmp_path / "simulated", workers=1, progress=False, **own)
    ours, theirs = (
        unalike.onboard(run, newcomer, "d", tmp_path / f"from-{run.name}", progress=False)
        for run in (real.finish().hub, tmp_path / "simulated")
    )
    assert ours["method"] == "fedper"
    assert ours["clients"]["d"] == theirs["clients"]["d"]
    assert unalike.predict(tmp_path / "from-hub", newcomer, "d").height
    with pytest.raises(unalike.InputError, match="Ask the coordinator"):
        unalike.onboard(real.folder / "a", newcomer, "d", tmp_path / "from-a")
