import numpy as np
import polars as pl
import pytest
import torch
from new_inputs import inputs_of

from unalike.core.errors import InputError
from unalike.data.config.settings import DataSettings
from unalike.data.new_rows import read_new_rows
from unalike.data.prepare import read_site
from unalike.data.rows import SPLITS


def long(rows=100, sites="ab"):
    """The channel `id` is each row's position, so a window says which rows it is made of."""
    every = np.arange(rows * len(sites))
    return pl.DataFrame(
        {
            "site": np.repeat(list(sites), rows),
            "t": every % rows,
            "id": every,
            "level": 1e5 + 50 * np.random.default_rng(0).normal(size=len(every)),
            "state": np.array(["off", "on"])[every // 3 % 2],
        }
    )


def keys(windows=(), **more):
    usual = {"target": "state", "client": "site", "time": "t", "windows": {"length": 5}}
    return usual | more | {"windows": usual["windows"] | dict(windows)}


def ids(x, encoding):
    features = encoding.features
    return (x[:, 0].double() * features.scales[0] + features.means[0]).round().long().numpy()


def by_split(data):
    every, bounds = ids(data.rows.x, data.encoding), data.rows.bounds
    return [every[own[0] : own[-1]] for own in bounds]


def test_windows_are_those_cut_on_paper(ready):
    data = ready(long(20), **keys({"length": 4, "stride": 3}, disclosure_control=False))
    a = [ids(data.rows.x[data.rows.span(0, split)], data.encoding).tolist() for split in SPLITS]
    assert a == [
        [[0, 1, 2, 3], [3, 4, 5, 6], [6, 7, 8, 9]],
        [[12, 13, 14, 15]],
        [[16, 17, 18, 19]],
    ]
    last = ids(data.rows.x, data.encoding)[:, -1]
    assert [data.encoding.classes[y] for y in data.rows.y] == long(20)["state"][last].to_list()
    assert data.rows.origin.tolist() == last.tolist()
    assert data.encoding.task.form.linked


@pytest.mark.parametrize("way", ["time", "column", "group", "series", "periods"])
def test_no_row_is_in_two_splits_and_none_in_two_held_out_windows(ready, way):
    for seed in range(3):
        draw = np.random.default_rng(seed)
        length, stride = int(draw.integers(2, 7)), int(draw.integers(1, 4))
        windows = {"length": length, "stride": stride}
        frame, more = long(200), {}
        if way == "column":
            frame = frame.with_columns(part=np.array(SPLITS)[draw.permutation(40) % 3].repeat(10))
            more, windows["time"] = {"split": "part", "time": None}, "t"
        elif way == "group":
            frame = frame.with_columns(bout=pl.col("id") // 20, t=pl.col("t") % 20)
            more, windows["time"] = {"group": "bout", "time": None}, "t"
        elif way == "series":
            frame = frame.with_columns(machine=pl.col("id") // 100, t=pl.col("t") % 100)
            windows["series"] = "machine"
        elif way == "periods":
            more = {"periods": {"starts": [0, 100], "rounds": 1}}
        data = ready(frame.sample(fraction=1, shuffle=True, seed=seed), **keys(windows, **more))
        train, validation, test = by_split(data)
        assert min(map(len, (train, validation, test))) > 0
        assert (np.diff(np.vstack([train, validation, test])) == 1).all()
        held_out = np.vstack([validation, test]).ravel()
        assert len(set(held_out)) == len(held_out)
        assert set(held_out).isdisjoint(train.ravel())
        block = {"group": 20, "series": 100, "periods": 100}.get(way, 200)
        assert (train[:, 0] // block == train[:, -1] // block).all()
        if way == "periods":
            assert (data.rows.periods == ids(data.rows.x, data.encoding)[:, 0] % 200 // 100).all()
            assert set(test[:, 0] // 100) == {0, 1, 2, 3}
        elif way == "time":
            assert (train % 200).max() < (validation % 200).min() < (test % 200).min()


def test_channels_are_standardised_by_training_rows_alone(ready):
    frame = long().with_columns(level=pl.col("level") + 1e4 * (pl.col("t") >= 60))
    features = ready(frame, **keys()).encoding.features
    trained = frame.filter(pl.col("t") < 60).select("id", "level").to_numpy()
    assert features.channels == ["id", "level"]
    assert features.means == pytest.approx(trained.mean(0))
    assert features.scales == pytest.approx(trained.std(0))


def test_no_window_spans_a_pause(ready):
    frame = long().with_columns(t=pl.col("t") + 30 * (pl.col("t") >= 13))
    data = ready(frame, **keys())
    assert by_split(data)[0][:3, 0].tolist() == [0, 5, 13]
    assert any("pause" in notice and "there are 2" in notice for notice in data.notices)
    assert by_split(ready(frame, **keys({"pause": 40})))[0][:3, 0].tolist() == [0, 5, 10]


def test_rows_without_a_target_lead_up_to_those_with_one(ready):
    frame = long().with_columns(state=pl.when(pl.col("t") % 7 == 2).then("state"))
    assert by_split(ready(frame, **keys()))[0][:2].tolist() == [[5, 6, 7, 8, 9], [*range(12, 17)]]


def test_a_missing_value_is_the_mean_and_is_reported(ready):
    data = ready(long().with_columns(level=pl.when(pl.col("id") != 2).then("level")), **keys())
    assert (data.rows.x[0, 1] == 0).tolist() == [False, False, True, False, False]
    assert any('missing values of "level"' in notice for notice in data.notices)


def test_a_site_cuts_the_windows_that_the_simulation_does(ready):
    data, own = ready(long(), **keys({"stride": 2})), long().filter(site="b")
    own = own.select("state", pl.col("level").alias("Level"), "id", "t").reverse()
    site = read_site(DataSettings.model_validate(keys({"stride": 2})), 0, "b", own)
    expected = torch.cat([data.rows.x[data.rows.span(1, split)] for split in SPLITS])
    assert torch.equal(site.prepared(data.encoding).rows.x, expected)


def test_times_may_be_dates_with_fractions_of_a_second(ready, tmp_path):
    moments = pl.datetime(2024, 1, 31, 23, 59, 59) + pl.duration(milliseconds=20 * pl.col("t"))
    long().with_columns(t=moments).reverse().write_csv(tmp_path / "long.csv")
    dated = ready(source=str(tmp_path / "long.csv"), **keys())
    assert torch.equal(dated.rows.x, ready(long(), **keys()).rows.x)


def test_each_new_row_gets_the_window_that_ends_there(ready):
    data, settings = ready(long(), **keys({"length": 3})), DataSettings.model_validate(keys())
    new = read_new_rows(long()[[3, 100, 0, 2, 1]], data.encoding, settings, torch.float32)
    expected = [[1, 2, 3], [100, 100, 100], [0, 0, 0], [0, 1, 2], [0, 0, 1]]
    assert ids(new.x, data.encoding).tolist() == expected
    assert {own.name: own.to_list() for own in new.kept} == {
        "t": ["3", "0", "0", "2", "1"],
        "window_rows": [3, 1, 1, 3, 2],
    }
    assert "3 of 5 rows come too early" in new.notices[0]
    assert torch.equal(inputs_of(data.encoding, long()[:3])[2], data.rows.x[0])


def test_a_schema_scales_each_channel_by_its_range(ready):
    schema = {"classes": ["off", "on"], "columns": {"id": [0, 200]}}
    data = ready(long(), **keys(schema=schema))
    assert data.rows.x[1, 0].tolist() == pytest.approx([n / 50 - 2 for n in range(5, 10)])
    assert data.bytes_up == 0
    with pytest.raises(InputError, match=r'"id" lies outside its range'):
        ready(long(), **keys(schema=schema | {"columns": {"id": [0, 2]}}))


def test_a_schema_without_ranges_takes_only_small_values(ready):
    given = keys({"channels": ["id"]}, schema={"classes": ["off", "on"], "shape": [1, 5]})
    assert ready(long(10, "a"), **given).rows.x[0].tolist() == [[0, 1, 2, 3, 4]]
    with pytest.raises(InputError, match=r'data.schema.columns = { "id" = \[LOW, HIGH\] }'):
        ready(long(), **given)


def test_test_windows_of_several_series_are_in_order_of_time(ready):
    frame = long(100, "ab").rename({"site": "machine"}).with_columns(site=pl.lit("a"))
    data = ready(frame, **keys({"series": "machine"}))
    ends = by_split(data)[2][:, -1] % 100
    assert data.rows.in_time_order and ends.tolist() == [84, 84, 89, 89, 94, 94, 99, 99]


def test_a_client_with_too_few_test_rows_for_a_window_is_told(ready):
    data = ready(long().filter((pl.col("site") == "a") | (pl.col("t") < 15)), **keys())
    assert any('At "b", no 5 test rows' in notice for notice in data.notices)


@pytest.mark.parametrize(
    ("frame", "settings", "message"),
    [
        (long(), keys(time=None), "Name its column in data.time"),
        (long(), keys({"length": 61}), "Lower data.windows.length"),
        (long(), keys({"channels": ["id", "state"]}), "in data.target and data.windows"),
        (long(), keys({"channels": ["levle"]}), 'Did you mean "level"'),
        (long(), keys(client=None, partition={"kind": "iid"}), "would scatter a series"),
        (long(), keys(schema={"classes": ["off", "on"], "shape": [2, 4]}), r"shape to \[2, 5\]"),
        (long().with_columns(t=pl.col("t") // 2), keys(), "their order is in doubt"),
        (long().with_columns(note=pl.lit("fine")), keys(), '"note" is "fine", not a number'),
        (long().drop("id", "level"), keys(), "no column of inputs"),
        (long().with_columns(level=None), keys(), 'No training row has a value for "level"'),
        (
            {"a": long(9, "a"), "b": long(9, "b").drop("id")},
            keys(client=None, ignore=["site"]),
            'no column "id"',
        ),
        ({"a": (np.ones((9, 2, 5)), np.arange(9) % 2)}, {"windows": {"length": 5}}, "holds arrays"),
    ],
)
def test_what_cannot_be_cut_is_refused_with_a_remedy(ready, frame, settings, message):
    with pytest.raises(InputError, match=message):
        ready(frame, **settings)
