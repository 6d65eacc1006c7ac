from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

from unalike.core.errors import InputError
from unalike.core.settings import validated
from unalike.data.config.settings import DataSettings
from unalike.data.prepare import prepare, read_site
from unalike.data.rows import SPLITS

CUT = date(2023, 7, 1)


@pytest.fixture(scope="module")
def visits():
    """Through 2023 at "a" and "b". "old" ends before July, and "new" starts in it."""
    draw = np.random.default_rng(0)
    spans = {"a": (0, 365), "b": (0, 365), "old": (0, 181), "new": (181, 365)}
    days = np.concatenate([[a, b - 1, *draw.integers(a, b, 118)] for a, b in spans.values()])
    return pl.DataFrame(
        {
            "site": np.repeat(list(spans), 120),
            "seen": [date(2023, 1, 1) + timedelta(int(day)) for day in days],
            "ward": draw.integers(0, 40, 480),
            "x": draw.normal(size=480),
            "y": draw.integers(0, 2, 480),
        }
    )


def keys(**changes):
    usual = {"target": "y", "client": "site", "time": "seen", "test_from": CUT}
    return validated(DataSettings, usual | changes, "data.")


def parts(frame, rows, client):
    number = rows.names.index(client)
    return [frame[rows.origin[rows.span(number, split)]] for split in SPLITS]


def test_later_rows_test_and_all_earlier_ones_train_and_validate(visits):
    rows = prepare(keys(), 0, visits).rows
    for client in rows.names:
        train, validation, test = parts(visits, rows, client)
        own = visits.filter(site=client)
        assert sorted(test["x"]) == sorted(own.filter(pl.col("seen") >= CUT)["x"])
        assert len(train) + len(validation) + len(test) == len(own)
        if client != "new":
            assert train["seen"].max() < validation["seen"].min()
            assert len(train) == pytest.approx(3 * len(validation), abs=8)
    assert read_site(keys(), 0, "new", visits).counts == [0, 0, 120]


def test_no_group_is_on_both_sides_and_a_site_splits_as_a_simulation_does(visits):
    data = prepare(keys(group="ward"), 0, visits)
    train, validation, test = parts(visits, data.rows, "a")
    wards = [set(own["ward"]) for own in (train, validation, test)]
    assert all(wards) and sum(map(len, wards)) == len(set.union(*wards))
    assert max(train["seen"].max(), validation["seen"].max()) < CUT <= test["seen"].min()
    assert any("both sides of data.test_from" in text for text in data.notices)
    site = read_site(keys(group="ward"), 0, "a", visits.filter(site="a"))
    assert site.counts == [len(train), len(validation), len(test)]


def test_some_of_a_panel_is_tested():
    frame = pl.DataFrame({"unit": np.repeat(range(50), 4), "seen": [2020, 2021, 2022, 2023] * 50})
    draw = np.random.default_rng(0)
    frame = frame.with_columns(site=0, x=draw.normal(size=200), y=draw.integers(0, 2, 200))
    rows = prepare(keys(group="unit", test_from=2023), 0, frame).rows
    assert [int(rows.counts(split).sum()) for split in SPLITS] == [90, 30, 10]


@pytest.mark.parametrize(
    "typed", ["2023-07-01", " 2023/7/1", "1.7.2023", "1 Jul 2023", "July 1, 2023", "2023-07"]
)
def test_a_date_as_people_type_it(typed):
    assert keys(test_from=typed) == keys()


def test_numbers_beside_dates_and_dates_in_doubt(visits):
    assert read_site(keys(test_from=20230701), 0, "old", visits).counts[2] == 0
    assert read_site(keys(test_from="2023"), 0, "old", visits).counts[2] == 120
    assert keys(test_from="07/01/2023", dates="month-first").test_from == "2023-07-01"
    assert keys(test_from="07/01/2023", dates="day-first").test_from == "2023-01-07"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"test_from": "07/01/2023"}, "may be 2023-01-07 or 2023-07-01"),
        ({"test_from": "2023-02-30"}, "is not a date"),
        ({"test_from": True}, "neither a date nor a number"),
        ({"time": None}, "needs a column"),
        ({"time": "ward"}, "holds numbers"),
        ({"test_from": 17}, "holds dates"),
        ({"test_from": "2024-01-01"}, "none to test on"),
        ({"test_from": "2023-01-01"}, "none to train on"),
    ],
)
def test_what_cannot_work_is_refused(visits, changes, words):
    with pytest.raises(InputError, match=words):
        prepare(keys(**changes), 0, visits)


def test_clients_with_one_side_are_named(go, visits):
    run = go(visits, data=keys().model_dump(exclude_defaults=True), rounds=1)
    assert 'No row before 2023-07-01, and so only scored: "new".' in run.results["notices"]
    assert 'No row from 2023-07-01 on, and so no score: "old".' in run.results["notices"]
    assert [name for name, own in run.clients.items() if own["score"] is None] == ["old"]
