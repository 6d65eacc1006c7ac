"""An encoding that is declared, and a site that is prepared alone."""

import tomllib
from functools import partial

import numpy as np
import polars as pl
import pytest
import torch
from new_inputs import inputs_of
from PIL import Image

from unalike.core.errors import InputError
from unalike.core.settings import validated
from unalike.data.agreement.questions import pack
from unalike.data.config.settings import DataSettings
from unalike.data.encoding.declared import declared
from unalike.data.encoding.encoding import Encoding
from unalike.data.prepare import prepare, read_site
from unalike.data.rows import SPLITS

KEYS = tomllib.loads("""
target = "ill"
client = "site"
split = "part"
[schema]
classes = ["yes", "no"]
[schema.columns]
smoker = "yes-no"
age = [20, 60]
job = ["cook", "nurse"]
seen = [2020-01-01, 2020-01-09]
""")
FRAME = pl.DataFrame(
    {
        "site": ["a", "a", "b"],
        "part": ["train"] * 3,
        "ill": ["no", "Y", "no"],
        "Age": [20, None, 70],
        "job": ["Nurse", "pilot", None],
        "seen": ["2020-01-09", "2020-01-03", None],
        "smoker": ["yes", "no", None],
        "note": ["01/02/2024"] * 3,
    }
)


def settings_of(keys=KEYS, **changes):
    return validated(DataSettings, keys | changes, "data.")


def with_schema(**changes):
    return {"schema": KEYS["schema"] | changes}


def test_rows_are_encoded_as_declared_and_nothing_is_sent():
    done = prepare(settings_of(), 0, FRAME)
    assert done.rows.x.tolist() == [
        [-2, 0, 0, 1, 0, 2, 0, 1, 0],
        [0, 1, 0, 0, 0, -1, 0, -1, 0],
        [3, 0, 0, 0, 1, 0, 1, 0, 1],
    ]
    assert done.rows.y.tolist() == [1, 0, 1]
    assert (done.bytes_up, done.bytes_down, list(done.aside)) == (0, 0, ["note"])
    assert '"note"' in done.notices[0] and '"job" has values' in done.notices[1]
    assert done.encoding == declared(settings_of())
    assert torch.equal(inputs_of(Encoding.from_json(done.encoding.to_json()), FRAME), done.rows.x)


def test_stored_settings_declare_the_same():
    stored = settings_of().model_dump(mode="json", exclude_none=True)
    assert declared(settings_of(stored)) == declared(settings_of())


def test_the_target_is_ordered_or_scaled_as_declared():
    assert declared(settings_of(positive="yes")).classes == ["no", "yes"]
    settings = settings_of(**with_schema(classes=None, range=[0, 100]))
    costs = FRAME.with_columns(ill=pl.Series([0, 50, 75]))
    assert prepare(settings, 0, costs).rows.y.tolist() == [-2, 0, 1]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"balance": True}, "balance needs"),
        ({"task": "regression"}, "Remove task"),
        ({"ignore": ["AGE"]}, "in ignore and schema.columns"),
        ({"positive": "maybe"}, "not a class"),
        (with_schema(range=[0, 1]), "either the target's classes"),
        (with_schema(shape=[3]), "either columns"),
        (with_schema(classes=["yes", "Y"]), "twice"),
        (with_schema(columns={"age": [1, 2, 3]}), '"age" should be a rising range'),
        (with_schema(columns={"age": [5, 5]}), "rising range"),
        (with_schema(columns={"seen": ["2020-13-01", "2021-01-01"]}), "month must be"),
        (with_schema(columns={"ages": [0, 1]}), 'no column "ages".*Did you mean "Age"'),
        (with_schema(columns={}, shape=[3]), "holds a table"),
        (with_schema(classes=["no", "maybe"]), r'row \d: "ill" is "Y", which is not among'),
    ],
)
def test_refusals(changes, words):
    with pytest.raises(InputError, match=words):
        prepare(settings_of(**changes), 0, FRAME)


def test_arrays_are_held_to_their_declared_form():
    given = {"a": (np.full((4, 2, 2), 255, np.uint8), np.arange(4) % 2)}

    def prepared(**schema):
        return prepare(settings_of({"schema": {"classes": [0, 1], **schema}}), 0, given)

    assert torch.equal(prepared(shape=[1, 2, 2], pixel_max=255).rows.x, torch.ones(4, 1, 2, 2))
    with pytest.raises(InputError, match="pixel_max = 255"):
        prepared(shape=[2, 2])
    with pytest.raises(InputError, match="shape"):
        prepared(shape=[3, 2], pixel_max=255)


@pytest.fixture
def assert_as_simulated(joined):
    return partial(_assert_as_simulated, joined)


def _assert_as_simulated(joined, settings, given, sources):
    whole, real = prepare(settings, 3, given), joined(sources, 3, **dict(settings))
    sites = real.holdings
    encoding = declared(settings) if settings.schema else real.agree().encoding
    assert encoding == whole.encoding and sorted(sites) == sorted(whole.rows.names)
    for number, name in enumerate(whole.rows.names):
        rows = sites[name].prepared(encoding).rows
        assert rows.names == [name]
        for split in SPLITS:
            for field in ("x", "y", "origin"):
                ours = getattr(rows, field)[rows.span(0, split)]
                theirs = getattr(whole.rows, field)[whole.rows.span(number, split)]
                assert ours.tolist() == theirs.tolist()


def test_sites_with_their_own_files_get_the_simulations_rows(assert_as_simulated, people, tmp_path):
    sources = {}
    (tmp_path / "all").mkdir()
    for number, ((name,), own) in enumerate(people.group_by("site", maintain_order=True)):
        sources[name] = tmp_path / f"export-{number}.csv"
        for path in (sources[name], tmp_path / f"all/{name}.csv"):
            own.drop("site", *["part", "income"] * (number == 1)).write_csv(path)
    keys = {"source": str(tmp_path / "all"), "target": "ill", "ignore": ["part"]}
    assert_as_simulated(settings_of(keys), None, sources)


@pytest.mark.parametrize(
    "more", [{}, {"group": "age"}, {"time": "age"}, with_schema(columns={"age": [0, 90]})]
)
def test_sites_take_their_own_rows_of_one_table(assert_as_simulated, people, more):
    settings = settings_of({"target": "ill", "client": "site"} | more)
    assert_as_simulated(settings, people, dict.fromkeys(["NA", "10", "2"], people))


def test_sites_of_arrays_and_images_get_the_simulations_rows(assert_as_simulated, clouds, tmp_path):
    assert_as_simulated(DataSettings(), clouds(), clouds())
    for number in range(16):
        folder = tmp_path / "ab"[number % 2] / ["cat", "dog"][number // 8]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 3), 9 * number).save(folder / f"{number}.png")
    for more in ({}, {"schema": {"classes": ["cat", "dog"], "shape": [3, 2, 2], "pixel_max": 255}}):
        settings = settings_of({"source": str(tmp_path), "min_count": 1} | more)
        assert_as_simulated(settings, None, {"a": tmp_path / "a", "b": tmp_path})


def test_a_latecomer_needs_the_columns_but_not_the_clients(people, keys):
    settings = settings_of(keys)
    encoding = prepare(settings, 0, people).encoding
    assert len(read_site(settings, 0, "new", people.drop("site")).prepared(encoding).rows.x) == 300
    with pytest.raises(InputError, match='no column "age"'):
        read_site(settings, 0, "2", people.drop("age")).prepared(encoding)
    with pytest.raises(InputError, match='where "site" is "new"'):
        read_site(settings, 0, "new", people)


@pytest.mark.parametrize(
    ("op", "question", "words"),
    [
        ("sum", {"columns": ["AGE"]}, "data.time"),
        ("count", {"columns": ["Job"]}, "data.ignore"),
        ("values", {"columns": ["site"], "labels": False}, "data.client"),
        ("values", {"columns": ["income"], "labels": False}, "data.target"),
        ("values", {"columns": [], "labels": True}, "is a number here"),
        ("values", {"columns": 3}, "malformed"),
        ("rows", {}, "not one that this run asks"),
    ],
)
def test_a_site_refuses_questions_that_the_run_has_no_cause_for(people, op, question, words):
    settings = DataSettings(target="income", client="site", time="age", ignore=["job"])
    with pytest.raises(InputError, match=words):
        read_site(settings, 0, "2", people).answer(op, {"question": pack(question)}, bytes(32))


def test_under_a_schema_a_site_answers_nothing():
    with pytest.raises(InputError, match="not one that this run asks"):
        read_site(settings_of(), 0, "a", FRAME).answer("columns", {"question": pack({})}, bytes(32))
