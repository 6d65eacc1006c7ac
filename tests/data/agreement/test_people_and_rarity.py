"""Which columns name people, and what is said when values are too rare to leave their client."""

import numpy as np
import polars as pl
import pytest

from unalike.core.errors import InputError

KEYS = {"target": "ill", "split": [1, 0, 0]}
SURNAMES = ["Lund", "Roy", "Diaz", "Kaya", "Ito", "Berg", "French", "Shah"]
SUBJECTS = ["Maths", "Art", "Music", "French", "Physics", "History"]
EIGHT = np.repeat(SURNAMES, 15)
REMEDIES = r"lower data\.min_count.*disclosure_control = false"


def table(rows=120, **columns):
    usual = {"x": np.linspace(0, 1, rows), "ill": np.resize(["no", "yes", "no"], rows)}
    return pl.DataFrame(usual | {name: np.resize(own, rows) for name, own in columns.items()})


def small_sites(count, rows, column, values):
    draw = np.random.default_rng(0)
    return {str(n): table(rows, **{column: draw.choice(values, rows)}) for n in range(count)}


@pytest.mark.parametrize(
    "column",
    [
        *("last_name", "First name", "phone_number", "email", "work_email"),
        *("case_id", "RecordID", "patient", "subject", "id"),
    ],
)
def test_one_persons_label_stays(joined, column):
    small = table(**{column: EIGHT}, ill=["secret"] * 15 + ["no", "yes", "no"] * 35)
    sites = joined({"a": table(), "b": small}, **KEYS).agree()
    assert sites.holdings["b"].people[0] == 8 and b"secret" not in sites.sent()


@pytest.mark.parametrize(
    ("rows", "columns", "people"),
    [
        (120, {"first_name": SURNAMES, "patient_id": np.arange(120) // 2}, 60),
        (120, {"first_name": SURNAMES, "id": np.arange(120)}, 120),
        (120, {"first_name": SURNAMES, "email": [f"{n}@x" for n in range(120)]}, 120),
        (120, {"last_name": SURNAMES, "id": np.arange(120)}, 8),
        (600, {"first_name": SURNAMES}, 600),
        (600, {"last_name": ["XXX"]}, 600),
        (600, {"last_name": SURNAMES}, 8),
        (45, {"email": ["a@x", "b@x", "c@x"]}, 3),
        (600, {"patient": SURNAMES}, 8),
        (600, {"patient": ["lund", "roy"]}, 2),
        (600, {"subject": SURNAMES}, 8),
        (600, {"subject": [f"s{n}" for n in range(6)]}, 6),
        (200, {"subject": ["welding", "pottery", "rowing", "chess", "baking"]}, 200),
        (100, {"id": [3]}, 100),
        (15, {"id": [3]}, 1),
        (100, {"patient_id": [3]}, 1),
    ],
)
def test_the_cells_say_whether_a_column_names_people(joined, rows, columns, people):
    assert joined({"a": table(rows, **columns)}, **KEYS).holdings["a"].people[0] == people


@pytest.mark.parametrize(
    ("column", "values", "listed"),
    [
        ("patient", ["inpatient", "outpatient"], False),
        ("subject", SUBJECTS, False),
        ("patient", ["Kasse", "Selbstzahler"], True),
    ],
)
def test_a_bare_name_may_hold_a_category(ready, column, values, listed):
    sources = dict.fromkeys("abc", table(60, **{column: values}))
    data = ready(sources, categories=[column] * listed, **KEYS)
    assert data.encoding.features.columns[0].values == sorted(values)
    assert any("not to name people" in notice for notice in data.notices) != listed


def test_too_few_people_are_blamed_on_their_column(ready, joined):
    sources = dict.fromkeys("ab", table(patient=["Kasse", "Selbstzahler"]))
    site, words = joined(sources, **KEYS).holdings["a"], r'No client has 5 .*"patient".*categories'
    with pytest.raises(InputError, match=words):
        ready(sources, **KEYS)
    with pytest.raises(InputError, match=words):
        site.preview()
    notices = " ".join(site.prepared(ready({"a": table()}, **KEYS).encoding).notices)
    assert all(part in notices for part in ('"patient"', "data.categories", "no say"))


def test_a_score_whose_values_are_rare_is_a_number(ready, joined):
    sources = small_sites(12, 15, "ill", [1, 2, 3, 4, 5, 5, 5, 6, 7, 7, 7, 8, 9, 10])
    data = ready(sources, **KEYS)
    assert data.encoding.classes is None and len(data.rows.y) == 180
    assert "read as a number" in data.notices[0]
    assert joined(sources, **KEYS).agree().encoding == data.encoding


@pytest.mark.parametrize("labels", [[1, 2, 3, 4], list("abcd")])
def test_classes_that_are_each_common_somewhere_lose_no_row(ready, labels):
    data = ready(small_sites(12, 15, "ill", labels), **KEYS)
    assert len(data.encoding.classes) == 4 and len(data.rows.y) == 180


@pytest.mark.parametrize("task", [None, "classification"])
def test_losing_many_rows_for_their_label_is_refused(ready, joined, task):
    sources = small_sites(12, 15, "ill", list("abcdeeefggghij"))
    with pytest.raises(InputError, match=f"left out.*data.schema.*{REMEDIES}"):
        ready(sources, task=task, **KEYS)
    with pytest.raises(InputError, match=f"left out.*data.schema.*{REMEDIES}"):
        joined(sources, task=task, **KEYS).agree()
    assert len(ready(sources, task=task, disclosure_control=False, **KEYS).rows.y) == 180


def test_a_simulation_counts_the_rows_that_it_would_lose(ready):
    sources = {str(n): table(12, ill=[f"c{n}"] * 8 + [f"r{n}"] * 4) for n in range(5)}
    with pytest.raises(InputError, match="left out"):
        ready(sources, **KEYS)


@pytest.mark.parametrize("rows", [15, 18])
def test_rare_categories_get_the_remedies_for_rarity(ready, rows):
    notices = ready(small_sites(15, rows, "g", list("ABCDEFGH")), **KEYS).notices
    (notice,) = [own for own in notices if '"g"' in own]
    assert all(key in notice for key in ("data.schema", "lower data.min_count", "control = false"))
