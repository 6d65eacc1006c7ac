"""No person, copy of a row or later moment is on both sides of a split."""

import json
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

from unalike.config.reading import experiment_from
from unalike.core.errors import InputError
from unalike.data.config.settings import DataSettings
from unalike.data.identifiers import read_identifiers
from unalike.data.io.frames import from_frame
from unalike.data.rows import SPLITS
from unalike.engine.storage.directory import RUN, RunDirectory

KEYS = {"target": "ill", "client": "site"}
WHO = np.arange(480) // 6


def visits(jitter=0.0, **columns):
    """80 people with 6 rows each, and a label that is a coin flip for each person."""
    draw = np.random.default_rng(0)
    x = draw.normal(size=(80, 6))[WHO] + jitter * draw.normal(size=(480, 6))
    usual = {"site": np.array(["a", "b"])[WHO % 2], "ill": draw.integers(0, 2, 80)[WHO]}
    return pl.DataFrame(usual | {f"x{n}": own for n, own in enumerate(x.T)} | columns)


def walks(shops=1, **columns):
    draw, days = np.random.default_rng(0), [date(2020, 1, 1) + timedelta(n) for n in range(150)]
    ill = draw.normal(size=(2 * shops, 150)).cumsum(1).ravel()
    site, x = np.repeat(["a", "b"], 150 * shops), draw.normal(size=len(ill))
    return pl.DataFrame({"site": site, "when": days * 2 * shops, "x": x, "ill": ill} | columns)


def by_split(rows, values, client=0):
    return [np.asarray(values)[rows.origin[rows.span(client, split)]] for split in SPLITS]


def people_are_apart(rows):
    held = [set(own) for client in (0, 1) for own in by_split(rows, WHO, client)]
    return all(held) and sum(map(len, held)) == len(set.union(*held))


@pytest.mark.parametrize(
    "name",
    [
        *("patient_id", "record_id", "study_id", "USUBJID", "SUBJID", "PATNO", "PAT_MRN_ID"),
        *("patient_nbr", "Patientennummer", "id_paciente", "Numéro du patient", "患者编号"),
    ],
)
def test_an_identifier_that_repeats_is_the_group(ready, name):
    rows = ready(visits(3, **{name: WHO}), **KEYS).rows
    assert people_are_apart(rows)
    assert len({*zip(rows.groups, WHO[rows.origin])}) == len(set(rows.groups)) == 80


def test_a_partition_deals_people_whole(ready):
    frame = visits(3, patient_id=WHO).drop("site")
    assert people_are_apart(
        ready(frame, target="ill", partition={"clients": 2, "kind": "iid"}).rows
    )


def test_rows_may_be_declared_independent(ready, joined):
    frame = visits(patient_id=WHO)
    rows = ready(frame, group=False, **KEYS).rows
    assert rows.groups is None and not people_are_apart(rows)
    site = joined({"a": frame}, group=False, **KEYS).holdings["a"]
    assert site.people[0] == 40, "the coordinator must not waive a site's minimum counts"


@pytest.mark.parametrize("columns", [{"patient_id": WHO}, {}])
def test_given_splits_that_part_people_are_refused(ready, columns):
    frame = visits(part=np.resize(["train", "train", "test"], 480), **columns)
    with pytest.raises(InputError, match=r"row \d+: .* in another split.*data.group = false"):
        ready(frame, split="part", **KEYS)
    assert len(ready(frame, split="part", group=False, **KEYS).rows.y) == 480


@pytest.mark.parametrize(
    ("jitter", "columns"),
    [(0, {}), (0.1, {}), (0, {"visit": np.arange(480) % 6, "id": np.arange(480)})],
)
def test_near_copies_share_a_split_without_a_name(ready, joined, jitter, columns):
    frame = visits(jitter, **columns)
    data = ready(frame, **KEYS)
    assert people_are_apart(data.rows) and 78 <= len(set(data.rows.groups)) <= 80
    site = joined({"a": frame}, **KEYS).holdings["a"].prepared(data.encoding).rows
    assert np.array_equal(by_split(site, np.arange(480))[2], by_split(data.rows, np.arange(480))[2])


def test_copies_are_found_among_some_columns_of_a_wide_table(ready):
    more = np.random.default_rng(1).normal(size=(59, 80))[:, WHO]
    frame = visits(**{f"z{n}": own for n, own in enumerate(more)})
    assert people_are_apart(ready(frame, **KEYS).rows)
    assert ready(frame.gather_every(6), **KEYS).rows.groups is None


def test_few_distinct_rows_and_far_classes_are_no_copies(ready):
    draw = np.random.default_rng(0)
    site, marks = np.resize(["a", "b"], 600), draw.integers(0, 2, (6, 600))
    lattice = {f"x{n}": own for n, own in enumerate(marks)} | {"ill": marks.sum(0) % 2}
    label = np.arange(600) // 50
    points = draw.normal(size=(4, 12))[:, label] + 0.15 * draw.normal(size=(4, 600))
    blobs = {f"x{n}": own for n, own in enumerate(points)} | {"ill": label}
    for columns in (lattice, blobs):
        assert ready(pl.DataFrame({"site": site} | columns), **KEYS).rows.groups is None


@pytest.mark.parametrize(
    "frame",
    [
        walks(),
        walks().reverse(),
        walks(5).sort("when", maintain_order=True),
        walks().rename({"when": "date"}).sample(fraction=1, shuffle=True, seed=0),
        walks(day=np.arange(300) % 150).drop("when"),
        walks().rename({"x": "ill", "ill": "x"}),
        walks(5, shop=np.arange(1500) // 150 % 5).sample(fraction=1, shuffle=True, seed=0),
    ],
    ids=["rising", "falling", "shops", "shuffled", "numbered", "inputs", "shuffled-shops"],
)
def test_a_series_is_refused_until_the_user_chooses(ready, frame):
    (name,) = {"when", "date", "day"} & set(frame.columns)
    with pytest.raises(InputError, match=rf'data.time = "{name}".*confirm = \["{name}"\]'):
        ready(frame, **KEYS)
    rows = ready(frame, time=name, **KEYS).rows
    times = np.concatenate(by_split(rows, frame[name]))
    assert rows.in_time_order and (times[1:] >= times[:-1]).all()
    assert not ready(frame, confirm=[name], **KEYS).rows.in_time_order


def test_dates_of_unrelated_rows_or_of_one_person_are_no_series(ready):
    noise = np.random.default_rng(1).normal(size=300)
    assert not ready(walks(ill=noise), **KEYS).rows.in_time_order
    days = [date(2020, 1, 1) + timedelta(n) for n in range(480)]
    assert people_are_apart(ready(visits(0.5, patient_id=WHO, date=days), **KEYS).rows)


@pytest.mark.parametrize(("stagger", "kept"), [(0, 200), (1, 440), (6, 480)])
@pytest.mark.parametrize("group", ["patient_id", None])
def test_with_group_and_time_no_held_out_row_is_early(ready, stagger, kept, group):
    when = WHO * stagger + np.arange(480) % 6
    rows = ready(visits(3, patient_id=WHO, t=when), group=group, time="t", **KEYS).rows
    train, validation, test = by_split(rows, when)
    assert train.max() < validation.min() and validation.max() < test.min()
    assert people_are_apart(rows) and len(rows.y) >= kept


def test_a_run_of_the_first_release_keeps_its_split(ready, tmp_path):
    place = RunDirectory(tmp_path)
    place.write_manifest(experiment_from({"data": KEYS}), {}, RUN)
    manifest = json.loads(place.manifest.read_text())
    for key in ("edition", "confirm", "disclosure_control"):
        manifest["experiment"]["data"].pop(key, None)
    place.manifest.write_text(json.dumps(manifest))
    keys = place.experiment().data.model_dump(exclude_none=True)
    ill = np.resize(["yes", "yes", "no", "."], 480)
    frame = visits(patient_id=WHO, t=-np.arange(480) % 7, ill=ill, twin=ill).drop(
        pl.selectors.starts_with("x")
    )
    found = [
        ready(own, **keys | more).fingerprint[:8]
        for own, more in [
            (frame, {}),
            (frame.filter(pl.col("ill") != "."), {"group": "patient_id", "time": "t"}),
        ]
    ]
    assert found == ["4cb15071", "8bf55e70"]


def claims(codes, effect=2.0, rows=480):
    """Rows that are no near copies, whose label leans on an effect of each of `codes`."""
    draw, own = np.random.default_rng(0), np.unique(codes, return_inverse=True)[1]
    x = draw.normal(size=(3, rows))
    ill = x[0] + effect * draw.normal(size=rows)[own] + draw.normal(size=rows) > 0
    columns = {"site": np.array(["a", "b"])[np.arange(rows) // 6 % 2], "ill": ill}
    return pl.DataFrame(columns | {f"x{n}": own for n, own in enumerate(x)} | {"holder": codes})


NAMES = np.char.add("k", WHO.astype(str))


@pytest.mark.parametrize(
    "codes",
    [NAMES, WHO + 1, 100003 + WHO**3, np.where(WHO < 24, "unknown", NAMES)],
    ids=["text", "counted", "long", "placeholder"],
)
def test_people_under_any_name_are_refused_until_the_user_chooses(ready, joined, codes):
    frame = claims(codes, effect=4)
    remedy = r'data.group = "holder".*confirm = \["holder"\].*data.group = false'
    for keys in ({}, {"ignore": ["holder"]}):
        with pytest.raises(InputError, match=remedy):
            ready(frame, **KEYS, **keys)
    with pytest.raises(InputError, match=remedy):
        joined({"a": frame}, **KEYS)
    assert len(set(ready(frame, group="holder", **KEYS).rows.groups)) == len(set(codes))
    for keys in ({"group": False}, {"confirm": ["holder"]}, {"categories": ["holder"]}):
        assert ready(frame, **KEYS, **keys).rows.groups is None


def test_people_are_found_at_tiny_clients_and_where_numbers_start_anew(ready):
    tiny = claims(NAMES).with_columns(site=WHO // 5)
    person = np.arange(1920) // 6
    anew = claims(person, rows=1920).with_columns(site=person // 40, holder=person % 40)
    for frame in (tiny, anew):
        with pytest.raises(InputError, match=r'data.group = "holder"'):
            ready(frame, **KEYS)


def test_categories_and_measurements_are_not_taken_for_people(ready):
    draw = np.random.default_rng(1)
    many, age = draw.integers(30, size=2400).astype(str), draw.integers(20, 80, 480)
    for frame in (
        claims(NAMES, effect=0),
        claims(NAMES).rename({"holder": "postcode"}),
        claims(np.char.add("k", many), rows=2400).with_columns(site=np.arange(2400) % 8),
        claims(age).with_columns(ill=(age - 50) ** 2 + draw.normal(size=480)),
    ):
        assert ready(frame, **KEYS).rows.groups is None


def tariffs(plan, measured=True):
    """Unrelated rows, whose inputs and target all follow from their `plan`."""
    draw = np.random.default_rng(0)
    terms = draw.normal(size=(6, plan.max() + 1)) if measured else draw.integers(5, size=(6, 80))
    columns = {f"x{n}": own[plan] for n, own in enumerate(terms)}
    price = draw.normal(size=plan.max() + 1)[plan]
    return pl.DataFrame(columns | {"site": np.arange(len(plan)) % 2, "ill": price})


@pytest.mark.parametrize(
    "frame",
    [
        tariffs(np.arange(1500) // 50 * 2 + np.arange(1500) % 2),
        tariffs(np.arange(480) // 12 * 2 + np.arange(480) % 2, measured=False),
        tariffs(np.arange(480) // 12),
    ],
    ids=["large", "discrete", "at-other-clients"],
)
def test_rows_that_may_only_share_a_profile_are_not_grouped_unasked(ready, frame):
    with pytest.raises(InputError, match=r"share a tariff.*data.group = false"):
        ready(frame, **KEYS)
    assert ready(frame, group=False, **KEYS).rows.groups is None


def test_a_few_standard_cases_among_single_rows_are_no_people(ready):
    row = np.arange(800)
    assert ready(tariffs(np.where(row < 320, row // 80, row)), **KEYS).rows.groups is None


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("name", "times"),
    [("arrival_date_num", 2016 + np.arange(150) / 365), ("day", np.arange(150)), ("n", range(150))],
)
def test_a_series_is_seen_under_any_name_and_in_any_order(ready, name, times, shuffled):
    frame = walks(**{name: np.tile(times, 2)}).drop("when")
    with pytest.raises(InputError, match=f'data.time = "{name}"'):
        ready(frame.sample(fraction=1, shuffle=shuffled, seed=0), **KEYS)


def test_a_file_sorted_by_an_input_or_by_its_target_is_no_series(ready):
    draw, dose = np.random.default_rng(0), np.linspace(0, 3, 300)
    frame = walks(dose=dose, ill=np.sin(2 * dose) + 0.2 * draw.normal(size=300)).drop("when")
    for own in (frame, frame.sort("ill").with_row_index("row")):
        assert not ready(own, **KEYS).rows.in_time_order


@pytest.mark.parametrize(
    ("names", "gaps"),
    [
        (["Li", "Si", "T"], []),
        (["Li", "Na", "Nan", "No", "Null"], [None, "NaN", "n/a", "?"]),
        (["LI", "NA", "NO"], ["nan"]),
        (["Li Wei", "Wu"], ["NA", "NULL", "nan"]),
        (["P1", "P2"], ["NA", "No", "null"]),
    ],
)
def test_a_name_that_is_also_a_word_for_a_gap_or_an_answer_is_one_person(names, gaps):
    table = from_frame(pl.DataFrame({"patient_id": [*names, *gaps] * 20}), "the frame")
    (found,) = read_identifiers(table, DataSettings()).values()
    assert np.unique(found.codes[found.codes >= 0], return_counts=True)[1].tolist() == [20] * len(
        names
    )
    assert (found.codes < 0).sum() == 20 * len(gaps)
