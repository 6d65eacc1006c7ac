"""Files that get passed on hold no row's value."""

import json
import re
from importlib.util import find_spec

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file

import unalike
from unalike.core.errors import without_cells
from unalike.data.config.settings import DataSettings
from unalike.data.prepare import prepare

SHOWN = {"html": True}
QUICK = {"rounds": 2, "model": "mlp", "train": {"lr": 0.1}, "workers": 1, "progress": False}
ONE_TRIAL = {"methods": ["fedavg"], "trials": 1}
NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e[+-]?\d+)?")
LEAST, GREATEST, DOSE = 11_731.0, 96_420.0, 8_642.0
WORDS = ("person-", "Zanzibar", "12kg", "unheard-of", "3/17/54")


def planted():
    """Three sites of 50 people with two rows each, and one of a single person."""
    draw, person = np.random.default_rng(0), np.arange(302) // 2
    x = draw.normal(size=302)
    frame = pl.DataFrame(
        {
            "site": np.where(person < 150, np.array(list("abc"))[person % 3], "d"),
            "person": [f"person-{number}" for number in person],
            "part": np.array(["train", "train", "train", "validation", "test"])[person % 5],
            "x": x,
            "dose": draw.normal(3000, 900, 302),
            "weight": draw.choice(["light", "heavy"], 302),
            "born": ["1/31/70", "2/28/80"] * 151,
            "home": draw.choice(["north", "south"], 302),
            "cost": 50_000 + 4_000 * x + draw.normal(0, 900, 302),
            "ill": np.where(x > 0, "yes", "no"),
        }
    )
    cells = [(0, "cost", LEAST), (2, "cost", GREATEST), (300, "dose", DOSE), (8, "home", WORDS[1])]
    cells += [(10, "weight", WORDS[2]), (18, "ill", WORDS[3]), (0, "born", WORDS[4])]
    for row, column, value in cells:
        frame[row, column] = value
    return frame


def keys(target):
    other = {"ill": "cost", "cost": "ill"}[target]
    roles = {"target": target, "client": "site", "group": "person", "split": "part"}
    return roles | {"ignore": [other], "report_by": ["home"]}


def passed_on(*folders):
    """Each file's text and numbers. The page is taken without plotly's own script."""
    for path in (path for own in folders for path in own.rglob("*") if path.is_file()):
        if path.suffix == ".safetensors":
            yield path, "", np.concatenate([own.ravel() for own in load_file(path).values()])
            continue
        text = path.read_bytes().decode("latin-1").partition("</footer>")[0]
        # Sizes and digests have digits too, and are never written with a point.
        written = [own for own in NUMBER.findall(text) if "." in own]
        yield path, text, np.array(written, float)


def is_among(values, numbers):
    """To the four digits that a log keeps."""
    return np.isclose(np.abs(numbers)[:, None], np.abs(values), rtol=2e-4, atol=0).any(0)


@pytest.mark.parametrize(
    ("command", "target"),
    [
        ("run", "cost"),
        ("run", "ill"),
        pytest.param("compare", "cost", marks=pytest.mark.slow),
    ],
)
def test_planted_values_are_in_no_file(tmp_path, command, target):
    frame, run, exported = planted(), tmp_path / "run", tmp_path / "exported"
    frame.write_csv(source := tmp_path / "rows.csv")
    settings = QUICK | {"data": keys(target)}
    settings["report"] = {"tensorboard": bool(find_spec("tensorboard")), "contributions": False}
    plans = {"run": {"method": "fedavg"}, "compare": {"compare": ONE_TRIAL}}
    getattr(unalike, command)(source, run, **settings, **plans[command])
    unalike.export(run, "d", exported, onnx=False)

    rows = prepare(DataSettings.model_validate(keys(target)), 0, frame).rows
    lone = frame.filter(site="d")["cost"].mean()
    raw = np.array([LEAST, GREATEST, DOSE, lone])
    for path, text, numbers in passed_on(run, exported):
        assert not [word for word in WORDS if word in text], path
        assert not is_among(raw, numbers).any(), path
        if target == "cost" and path.suffix in (".jsonl", ".html"):
            # Among a file's many numbers, a few meet a target by chance.
            assert is_among(rows.y.numpy(), numbers).mean() < 0.15, path
    assert set(json.loads((run / "labels.json").read_text())["clients"]["d"]) == {None}


def test_a_dot_is_the_mean_of_five_people_of_one_class(go):
    """Under a linear model the features are the inputs, and with one input its axis is theirs."""
    x = np.float32([*[0, 0, 0, 0, 10], *[1, 2, 3, 4, 25], 99, 98])[:, None]
    y = np.array([0] * 5 + [1] * 5 + [2] * 2)
    data = {"schema": {"shape": [1], "classes": ["0", "1", "2"]}}
    run = go({"a": {"train": (x, y)}}, model="linear", rounds=1, report=SHOWN, data=data)
    dots = np.array(run.lines()[0]["feature_means"]["a"])
    assert abs(dots).tolist() == [[2.5, 0, 0], [2.5, 0, 1]]


def test_many_rows_of_four_people_draw_nothing(go):
    four = pl.col("part") + (pl.int_range(302) % 4).cast(str)
    frame = planted().with_columns(person=pl.when(site="a").then(four).otherwise("person"))
    run = go(frame, data=keys("cost"), rounds=1, report=SHOWN)
    assert run.lines()[0]["feature_means"].keys() == {"b", "c"}
    assert set(json.loads((run.path / "labels.json").read_text())["clients"]["a"]) == {None}


def test_a_named_public_set_has_all_its_counts(go):
    run = go("digits", data={"partition": {"clients": 20}}, rounds=1, report=SHOWN)
    counts = np.array([*json.loads((run.path / "labels.json").read_text())["clients"].values()])
    assert counts.sum() == sum(own["rows"]["train"] for own in run.clients.values())


def test_the_terminal_shows_the_cell_that_the_stored_notice_leaves_out(go, capsys):
    run = go(planted(), data=keys("ill"), rounds=1, progress=True)
    assert '"born" is "3/17/54"' in capsys.readouterr().err
    assert '"born" is (not stored)' in " ".join(run.results["notices"])


@pytest.mark.parametrize(
    "notice",
    [
        '"job" has values that data.schema does not list, read as no category in 4 rows: "secret", '
        '"a \\"secret\\"" and 2 more.',
        'data.public: new.csv, line 3: "dose" is "secret", read as 8642, and the mean is 2.',
        'The first is at a.csv, line 3: "film" is "secret". If "secret" is "0secret", write both '
        "with the same leading zeros.",
        'Not read, as they do not seem to be images: "a/secret.txt".',
    ],
)
def test_a_stored_notice_quotes_no_cell(notice):
    assert not re.search("secret|8642", without_cells(notice))


def test_the_rebuilt_page_of_an_earlier_run_leaves_out_the_rows_in_its_files(stored):
    for log in stored.logs.values():
        rows = {"features": {"north": [[0.5, 1.5, 7.531], [2.5, 0.5, 1.0]]}, "feature_means": {}}
        stored.write(log, *(line | rows for line in stored.lines(log)))
    counts = {"north": [1, 0], "south": [20, 30]}
    stored.write("labels.json", {"classes": ["7531 to 8000", "8000 to 8642"], "clients": counts})
    stored.results |= {
        "metric": "rmse",
        "notices": ['t.csv, line 9: "kg" is "8642k", so it is text.'],
    }
    (way,) = stored.results["groups"]
    del way["too_small"]
    way["groups"]["Zanzibar"] = way["groups"]["other"] | {"rows": 1}
    page = stored.report()
    for path in (page.path, *stored.directory.tables.iterdir()):
        text = path.read_text("utf-8").partition("</footer>")[0]
        assert not re.search(r"(?<![\d.])(7\.?531|8642)|Zanzibar", text), path
    assert page.traces("Label map")[0]["z"] == [[None, None], [0.4, 0.6]]
