import numpy as np
import polars as pl
import pytest

from unalike.core.errors import InputError
from unalike.data.splitting.splits import draw_splits

SHARES = [0.6, 0.2, 0.2]


@pytest.mark.parametrize(
    ("rows", "shares", "sizes"),
    [
        (1324, SHARES, [794, 265, 265]),
        (160, [0.8, 0, 0.2], [128, 0, 32]),
        (1, [0.2, 0.2, 0.6], [1, 0, 0]),
        (2, SHARES, [1, 0, 1]),
    ],
)
def test_sizes_follow_the_shares(rows, shares, sizes):
    splits = draw_splits(shares, ["a"], np.zeros(rows, int), np.arange(rows) % 2, 0)
    assert np.bincount(splits, minlength=3).tolist() == sizes


@pytest.mark.parametrize("seed", range(10))
def test_each_class_of_each_client_is_shared_out_as_the_whole(seed):
    draw = np.random.default_rng(seed)
    owner, labels = draw.integers(0, 3, 900), draw.choice(3, 900, p=[0.05, 0.25, 0.7])
    counts = np.zeros((3, 3, 3))
    np.add.at(counts, (owner, labels, draw_splits(SHARES, "abc", owner, labels, seed)), 1)
    assert np.abs(counts - counts.sum(2, keepdims=True) * SHARES).max() < 2


@pytest.mark.parametrize("values", [3, 1000])
def test_a_split_depends_on_the_seed_and_the_clients_own_rows_alone(values):
    draw = np.random.default_rng(0)
    owner, labels = draw.integers(0, 3, 300), draw.integers(0, values, 300)
    together, own = draw_splits(SHARES, "abc", owner, labels, 0), owner == 1
    alone = [draw_splits(SHARES, "b", owner[own] * 0, labels[own], seed) for seed in (0, 1)]
    assert together[own].tolist() == alone[0].tolist() != alone[1].tolist()


def placed(frame, rows):
    """The frame's used rows, each with the split and the client that it got."""
    sizes = np.diff(rows.bounds).ravel()
    split, client = np.divmod(np.repeat(np.arange(len(sizes)), sizes), len(rows.names))
    return frame[rows.origin].with_columns(split=split, client=client)


@pytest.mark.parametrize("holders", [{"client": "site"}, {"partition": {"kind": "iid"}}])
def test_a_groups_rows_stay_together(ready, people, holders):
    people = people.with_columns(patient=pl.format("{}/{}", "site", pl.int_range(300) % 30))
    prepared = ready(people, target="ill", group="patient", **holders)
    found = placed(people, prepared.rows)
    assert found.n_unique(["patient", "split", "client"]) == people["patient"].n_unique()
    assert found["split"].n_unique() == 3
    assert "patient" not in [column.name for column in prepared.encoding.features.columns]


def test_a_split_column_may_not_part_a_group(ready, people, keys):
    with pytest.raises(InputError, match="another split"):
        ready(people, group="job", **keys)


def test_the_latest_rows_test_and_one_day_is_in_one_split(ready, people):
    people = people.with_columns(day=(pl.col("age") * 9 + 19000).cast(pl.Date))
    written = people.with_columns(pl.col("day").dt.strftime("%d/%m/%Y"))
    found = placed(people, ready(written, target="ill", client="site", time="day").rows)
    for _, own in found.group_by("client"):
        days = [own.filter(split=split)["day"] for split in range(3)]
        assert days[0].max() < days[1].min() and days[1].max() < days[2].min()
        assert len(days[0]) / len(own) == pytest.approx(0.6, abs=0.05)


def test_clients_that_are_alike_do_not_all_keep_the_same_class_from_validation(ready):
    number = np.arange(30 * 12)
    frame = pl.DataFrame({"site": number // 12, "bout": number, "x": number, "y": number % 6})
    keys = {"target": "y", "task": "classification", "client": "site", "group": "bout"}
    found = placed(frame, ready(frame, **keys, split=[0.5, 0.2, 0.3], min_count=1).rows)
    assert found.n_unique(["y", "split"]) == 6 * 3
    assert found.filter(split=0).n_unique(["site", "y"]) == 30 * 6
