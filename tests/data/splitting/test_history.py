"""No row or person that an earlier run trained on or chose by becomes a test row."""

import numpy as np
import polars as pl
import pytest

from unalike import InputError
from unalike.data.config.settings import DataSettings
from unalike.data.prepare import prepare, read_site
from unalike.data.rows import SPLITS
from unalike.data.splitting.history import RowHistory

COLUMNS = ["age", "weight", "pulse", "dose", "height", "sugar"]


def table(seed, first=0, count=240, visits=1):
    """`key` only tells the test which row is which."""
    draw, keys = np.random.default_rng(seed), np.arange(first, first + count)
    frame = pl.DataFrame({name: draw.normal(50, 10, count).round(1) for name in COLUMNS})
    return frame.with_columns(
        key=keys,
        site=pl.Series(["a", "b"]).gather(keys // visits % 2),
        ill=pl.Series(draw.choice(["no", "yes"], count)),
    )


def split(frame, earlier=None, seed=0, by="key", **keys):
    """The values of `by` in each split, and the history."""
    usual = {"target": "ill", "client": "site", "ignore": ["key"]}
    data = prepare(DataSettings(**usual | keys), seed, frame, earlier=earlier)
    rows, values = data.rows, frame[by].to_numpy()
    spans = [slice(rows.bounds[s, 0], rows.bounds[s, -1]) for s in range(len(SPLITS))]
    return [set(values[rows.origin[span]].tolist()) for span in spans], data.history


@pytest.mark.parametrize("seed", range(3))
def test_rows_keep_their_splits_through_a_chain_of_files_in_any_order(seed, tmp_path):
    first, second, third = (table(seed + 10 * n, 240 * n) for n in range(3))
    before, history = split(first, seed=seed)
    only_new, history = split(second, history, seed)
    history.write(tmp_path / "history")
    every = pl.concat([first, second, third]).sample(fraction=1, shuffle=True, seed=seed)
    every = every.select(*reversed(every.columns), extra=pl.col("age") % 3)
    after, _ = split(every, RowHistory.read(tmp_path / "history"), seed + 1)
    assert all(a | b <= now for a, b, now in zip(before, only_new, after))
    assert [len(own) for own in only_new] == [144, 48, 48]
    assert [len(own) for own in after] == [432, 144, 144]
    assert split(every, seed=seed + 1)[0][2] & before[0], "a new draw would test on trained rows"


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.with_columns(ill=pl.col("ill").shuffle(1)),
        lambda frame: frame.with_columns(pl.col("pulse") + 1),
        lambda frame: frame.drop("sugar"),
        lambda frame: frame.with_columns(pl.col("age").cast(pl.String) + "0"),
    ],
    ids=["labels mended", "a column mended", "a column dropped", "numbers written otherwise"],
)
def test_a_row_is_still_known_after(change):
    before, history = split(frame := table(0))
    assert split(change(frame).reverse(), history, seed=5)[0] == before


def test_rows_are_still_known_when_the_mapping_changes_and_when_the_export_does():
    before, history = split(frame := table(0))
    factors, labels = dict.fromkeys(COLUMNS, 1.1), {"ill": {"no": "0", "yes": "1"}}
    for keys in ({"scale": factors}, {"sites": {"a": {"scale": factors}}, "recode": labels}, {}):
        after, history = split(frame.reverse(), history, seed=5, **keys)
        assert after == before
    smaller = frame.with_columns(pl.col(COLUMNS) / 1.1)
    assert split(smaller, history, seed=6, scale=factors)[0] == before


def test_where_too_many_columns_are_gone_it_says_how_to_go_on():
    before, history = split(frame := table(0))
    with pytest.raises(InputError, match=r"cannot be told from new ones.*data\.ignore"):
        split(frame.drop(COLUMNS[1:]), history)
    assert split(frame, history, seed=5, ignore=["key", *COLUMNS[1:]])[0] == before


@pytest.mark.parametrize(
    ("visits", "keys"), [(1, {}), (3, {}), (3, {"group": "patient_id"})], ids=str
)
def test_a_person_who_returns_with_new_rows_stays_in_their_split(visits, keys):
    def visit(seed, first):
        return table(seed, first, visits=visits).with_columns(patient_id=pl.col("key") // visits)

    before, history = split(visit(0, 0), by="patient_id", **keys)
    after, _ = split(visit(1, 120), history, by="patient_id", **keys)
    assert all(
        not (was & now) for n, was in enumerate(before) for now in after[:n] + after[n + 1 :]
    )
    assert all(was & now for was, now in zip(before, after))


def test_a_person_is_known_under_another_name_for_the_identifier():
    before, history = split(table(0).with_columns(patient_id="key"))
    assert split(table(1).with_columns(MRN="key"), history, seed=5)[0] == before


def test_equal_rows_are_told_apart_by_their_order():
    frame = table(0, count=480).with_columns(pl.col(COLUMNS) > 50).drop(COLUMNS[3:])
    before, history = split(frame[:240])
    after, _ = split(frame, history)
    assert all(was <= now for was, now in zip(before, after))
    assert len(after[2] - before[2]) == 48


def test_a_given_split_yields_where_it_would_test_on_trained_rows():
    frame, parts = table(0), pl.Series(["train", "validation", "test"])
    before, history = split(frame.with_columns(part=parts.gather(frame["key"] % 3)), split="part")
    later = pl.concat([frame, table(1, 240)])
    later = later.with_columns(part=parts.gather((later["key"] + 1) % 3))
    after, _ = split(later, history, split="part")
    assert before[0] <= after[0] and after[2] == {k for k in range(240, 480) if k % 3 == 1}


def test_by_time_a_returning_person_is_left_out_and_no_future_row_trains():
    def visit(seed, first, people):
        return table(seed, first).with_columns(day=pl.col("key"), patient_id=people)

    key = pl.col("key")
    before, history = split(visit(0, 0, key), by="patient_id", time="day")
    later = visit(1, 240, pl.when(key % 10 == 0).then(key - 400).otherwise(key).abs())
    people, _ = split(later, history, by="patient_id", time="day")
    days, _ = split(later, history, time="day")
    assert not people[2] & (before[0] | before[1]) and len(people[2]) > 30
    even = [{day for day in own if day % 2 == 0} for own in days]
    assert max(even[0]) < min(even[1]) <= max(even[1]) < min(even[2])


def test_arrays_and_partitions_keep_their_splits():
    x, settings = np.random.default_rng(0).normal(size=(300, 4)), {"partition": {"kind": "iid"}}
    y, found, history = (x[:, 0] > 0).astype(int), [], None
    for count in (200, 300):
        data = prepare(DataSettings(**settings), 0, (x[:count], y[:count]), earlier=history)
        history, test = data.history, data.rows.bounds[2, 0]
        found.append((set(data.rows.origin[:test]), set(data.rows.origin[test:])))
    assert not found[0][0] & found[1][1] and found[0][1] < found[1][1]


def test_a_site_by_itself_gets_the_splits_of_the_simulation():
    first, later = table(0), pl.concat([table(0), table(1, 240)])
    settings = DataSettings(target="ill", client="site", ignore=["key"])
    together = prepare(settings, 0, later, earlier=prepare(settings, 0, first).history)
    site = read_site(settings, 0, "b", later).following(read_site(settings, 0, "b", first).history)
    alone = site.prepared(together.encoding).rows
    for name in SPLITS:
        assert alone.x[alone.span(0, name)].equal(together.rows.x[together.rows.span(1, name)])


def test_after_a_refit_only_new_rows_are_held_out():
    _, history = split(frame := table(0))
    after, _ = split(pl.concat([frame, table(1, 240)]), history.all_trained())
    assert min(after[1] | after[2]) >= 240 and len(after[2]) == 48


def test_a_column_that_gets_its_first_values_is_not_new_and_hides_no_row():
    before, history = split((frame := table(0)).with_columns(sugar=pl.lit(None, pl.Float64)))
    after, later = split(frame, history, seed=5)
    assert after == before and later.columns == history.columns


def test_a_damaged_history_is_refused(tmp_path):
    split(table(0))[1].write(file := tmp_path / "history")
    file.write_bytes(file.read_bytes()[:-9] + bytes(9))
    with pytest.raises(InputError, match="damaged"):
        RowHistory.read(file)
