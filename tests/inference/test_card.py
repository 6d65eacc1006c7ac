import html
import json
import re
from datetime import UTC, datetime
from importlib.metadata import version

import numpy as np
import polars as pl
import pytest
from markdown_it import MarkdownIt

import unalike

ODD = ["<script>alert(1)</script>", "a | b `c` ![x](http://x.invalid)", "**bold** www.x.invalid"]


def test_the_card_says_what_the_model_is_and_users_text_stays_text(go, tmp_path):
    draw = np.random.default_rng(0)

    def rows(count, columns):
        frame = pl.DataFrame({name: draw.normal(size=count) for name in columns})
        job = draw.choice(["cook", "[nurse](javascript:x)"], count)
        return frame.with_columns(job=job, ill=draw.choice(["no", "yes"], count, p=[0.8, 0.2]))

    clients = {ODD[0]: rows(100, ODD[1:]), "b": rows(100, ODD[1:]), "c": rows(100, ODD[2:])}
    run = go(clients | {"tiny": rows(15, ODD[1:])}, target="ill", out=tmp_path / "spring")
    card = (
        unalike.export(run.path, ODD[0], tmp_path / "a", onnx=False) / "model_card.md"
    ).read_text()
    page = MarkdownIt("commonmark").enable("table").render(card)
    tags = {"h1", "h2", "p", "ul", "li", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(re.findall(r"<(\w+)", page)) == tags
    text = " ".join(html.unescape(re.sub("<[^>]*>", "", page)).split())
    started = json.loads((run.path / "run.json").read_text())["date"]
    assert (datetime.now(UTC).date() - datetime.fromisoformat(started).date()).days <= 1
    threshold = run.clients[ODD[0]]["decision"]["threshold"]
    for fact in (
        f"Model card: {ODD[0]}",
        f"Run: spring. Date of the run: {started}, with unalike {version('unalike')}",
        f"Sites (4): {ODD[0]}, b, c, tiny.",
        f"{ODD[1]} number optional",
        f"{ODD[2]} number required",
        f"AUC {run.clients[ODD[0]]['score']:.4g}",
        f"yes if its probability is above the threshold of {threshold}.",
        "No formal privacy",
    ):
        assert fact in text
    assert str(tmp_path) not in text
    tiny = unalike.export(run.path, "tiny", tmp_path / "tiny", onnx=False) / "model_card.md"
    assert run.clients["tiny"]["rows"]["test"] == 3 and "AUC" not in tiny.read_text()


@pytest.mark.parametrize("column", ["patient_id", "viewer"])
def test_an_export_names_no_other_person(go, column, tmp_path):
    draw, people = np.random.default_rng(0), ["P-7001", "P-7002", "P-7003"]
    frame = pl.DataFrame({column: people * 40, "film": draw.integers(0, 30, 120)})
    frame = frame.with_columns(stars=draw.integers(1, 6, 120))
    data = {"recode": {column: {"P-7003": "P-7004"}}, "task": "regression"}
    data |= {"ratings": {"item": "film"}} if column == "viewer" else {}
    model = None if column == "viewer" else "linear"
    run = go(frame, target="stars", client=column, data=data, model=model, rounds=1)
    folder = unalike.export(run.path, people[0], tmp_path / "out", onnx=False)
    assert "Those of 3 clients" in (folder / "model_card.md").read_text()
    assert not [
        file.name for file in folder.iterdir() if re.search(b"P-700[2-4]", file.read_bytes())
    ]
