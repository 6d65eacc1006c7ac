"""A mapped file is the clean one: for one client, and for no other."""

import numpy as np
import polars as pl
import pytest
import torch

from unalike.core.errors import InputError
from unalike.core.settings import validated
from unalike.data.config.settings import DataSettings
from unalike.data.mapping.tables import open_table
from unalike.data.prepare import read_site

B = {
    "rename": {"CAD": "ill", "Cholesterin": "chol"},
    "scale": {"chol": 38.67},
    "recode": {"sex": {"male": "M", "female": "F"}, "smokes": {"1": 0, "2": 1}},
    "missing": [-9],
}


@pytest.fixture(scope="module")
def clean():
    draw, rows = np.random.default_rng(0), 180
    chol = np.where(draw.random(rows) < 0.15, np.nan, draw.integers(1500, 3000, rows) / 10)
    return pl.DataFrame(
        {
            "site": [*"abc"] * (rows // 3),
            "chol": pl.Series(chol, nan_to_null=True),
            "dose": draw.integers(1001, 9999, rows) / 1000,
            "sex": draw.choice(["F", "M"], rows),
            "smokes": draw.integers(0, 2, rows),
            "ill": draw.choice(["no", "yes"], rows),
        }
    )


def disguise(frame):
    return frame.with_columns(
        (pl.col("chol") / 38.67).fill_null(-9),
        pl.col("sex").replace({"M": "male", "F": "female"}),
        pl.col("smokes") + 1,
    ).rename({"ill": "CAD", "chol": "Cholesterin"})


def by_site(frame):
    return {name: frame.filter(site=name).drop("site") for name in "abc"}


def assert_same(found, expected):
    assert found.encoding == expected.encoding
    assert torch.equal(found.rows.x, expected.rows.x)
    assert torch.equal(found.rows.y, expected.rows.y)


def mapped(frame, client=None, **keys):
    table = open_table(frame, validated(DataSettings, keys, "data."), [], [], client=client)
    return {name: table.written(name).to_list() for name in table.columns}


def test_a_file_in_other_names_units_words_and_form_gives_the_clean_rows(clean, ready, tmp_path):
    frames = by_site(clean)
    odd = disguise(frames["b"])
    odd.select(odd.columns[::-1]).write_csv(tmp_path / "b.csv", separator="~", decimal_comma=True)
    for name in "ac":
        frames[name].write_csv(tmp_path / f"{name}.csv")
    keys = {"target": "ill", "dtype": torch.float64}
    found = ready(source=str(tmp_path), sites={"B": B | {"delimiter": "~"}}, **keys)
    assert_same(found, ready(frames, **keys))


def test_in_one_file_each_clients_keys_reach_only_its_rows(clean, ready):
    frames = [clean.filter(site="a"), disguise(clean.filter(site="b")), clean.filter(site="c")]
    # At c, 1,234 is over a thousand.
    frames[2] = frames[2].with_columns(pl.col("dose") * 1000)
    frames[2] = frames[2].with_columns(pl.col("dose").map_elements("{:,.0f}".format, pl.String))
    stacked = pl.concat(frames, how="diagonal_relaxed")
    sites = {"b": B, "c": {"decimal": ".", "scale": {"dose": 0.001}}}
    keys = {"target": "ill", "client": "site", "dtype": torch.float64}
    assert_same(
        ready(stacked, sites=sites, **keys), ready(clean.sort("site", maintain_order=True), **keys)
    )


def test_a_real_site_reads_as_the_simulation_does(clean, ready, joined):
    frames = by_site(clean)
    sites = joined(frames | {"b": disguise(frames["b"])}, target="ill", sites={"b": B}).agree()
    assert sites.encoding == ready(frames, target="ill").encoding


def test_a_real_site_that_is_given_every_clients_rows_maps_only_its_own(clean, ready):
    odd = clean.with_columns(pl.col("smokes") + (pl.col("site") == "b"), pl.col("site") + "-1")
    keys = {"rename": {"Haus": "site"}, "recode": {"site": {"b-1": "b"}, "smokes": {1: 0, 2: 1}}}
    plain, encoding = (
        DataSettings(target="ill", client="site"),
        ready(by_site(clean), target="ill").encoding,
    )
    found = read_site(plain.with_own_keys("b", keys), 0, "b", odd.rename({"site": "Haus"}))
    assert_same(found.prepared(encoding), read_site(plain, 0, "b", clean).prepared(encoding))


@pytest.mark.parametrize("factor", [38.67, 2.54, 100, 1e-3, 1 / 18.016, -7])
def test_scaling_gives_back_the_numbers_that_were_written(factor):
    draw = np.random.default_rng(1)
    numbers = draw.integers(-(10**6), 10**6, 500) / 10.0 ** draw.integers(0, 6, 500)
    for digits in (15, 17):
        frame = pl.DataFrame({"x": [f"{own / factor:.{digits - 1}e}" for own in numbers]})
        assert [*map(float, mapped(frame, scale={"x": factor})["x"])] == numbers.tolist()


def test_a_scaled_column_still_shows_the_files_decimal_mark():
    frame = pl.DataFrame({"x": ["0,5", "2,25"], "y": ["1,234", "2,500"]})
    assert mapped(frame, scale={"x": 3}) == {"x": ["1.5", "6.75"], "y": ["1.234", "2.5"]}


def test_dates_are_read_in_each_clients_order():
    frame = pl.DataFrame({"site": ["a", "b"], "day": ["01/02/2024"] * 2})
    sites = {"a": {"dates": "day-first"}, "b": {"dates": "month-first"}}
    assert mapped(frame, client="a", sites=sites)["day"] == ["2024-02-01"] * 2
    settings = DataSettings.model_validate({"client": "site", "sites": sites})
    assert open_table(frame, settings, [], []).text("day").to_list() == ["2024-02-01", "2024-01-02"]


def test_the_order_is_rename_scale_recode_and_each_acts_at_once():
    frame = pl.DataFrame({"a": ["1", "2.0", "?", "<5"], "b": ["x", "Y ", "z", ""]})
    recode = {"b": {"10": 20, "20": 10, "<5": 2.5}, "a": {"x": "y", "y": "x", "": "none"}}
    assert mapped(frame, rename={"a": "b", "B": "a"}, scale={"b": 10}, recode=recode) == {
        "b": ["20", "10", "?", "2.5"],
        "a": ["y", "x", "z", "none"],
    }
    assert list(mapped(frame, rename={"a": "z"})) == ["z", "b"]


def test_a_column_that_the_run_and_the_client_both_scale_is_scaled_once():
    frame, sites = pl.DataFrame({"x": [1]}), {"a": {"scale": {"X": 5}}}
    assert mapped(frame, "a", scale={"x": 3}, sites=sites) == {"x": ["5"]}
    assert mapped(frame, "b", scale={"x": 3}, sites=sites) == {"x": ["3"]}


def test_new_rows_that_are_converted_already_are_refused(clean):
    rows = by_site(clean)["b"]
    with pytest.raises(InputError, match="may be converted already"):
        mapped(rows, "b", sites={"b": B})
    with pytest.raises(InputError, match="recoded before"):
        mapped(rows, recode=B["recode"])
    settings = DataSettings.model_validate({"sites": {"b": B}})
    off = settings.with_own_keys("b", {"scale": {}, "recode": {}})
    assert open_table(rows, off, [], [], client="b").text("smokes").to_list() == [
        *map(str, rows["smokes"])
    ]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"rename": {"chl": "x"}}, 'which no file has. Did you mean "chol"'),
        (
            {"sites": {"b": {"scale": {"weight": 2}}}},
            'data.sites.b.scale names the column "weight"',
        ),
        ({"rename": {"dose": "mg"}, "scale": {"dose": 2}}, 'renamed first, so call it "mg"'),
        ({"sites": {"d": {"scale": {"dose": 2}}}}, r"data.sites.d\] is for no client"),
        ({"rename": {"dose": "chol"}}, 'values in both "dose" and "chol"'),
        ({"rename": {"dose": "x", "sex": "x"}}, 'would both call "x"'),
        ({"recode": {"sex": {"male": "M"}}}, '"male", which "sex" never is'),
        ({"recode": {"sex": {"m": "x", "m.": "y"}}}, "which may be either"),
        ({"scale": {"sex": 2}}, "multiplies only numbers"),
        ({"scale": {"chol": 1e308}}, "too large"),
        ({"scale": {"chol": 0}}, "other than 0"),
        ({"scale": {"chol": 2, "CHOL": 3}}, "are one name"),
        ({"recode": {"dose": {"1": {"5": "low"}}}}, "goes in quotes"),
        ({"sites": {"b": {"renme": {}}}}, 'Did you mean "data.sites.b.rename"'),
        ({"sites": {"b": {"sheet": "x"}}}, "about a whole file"),
        ({"sites": {"b": {"recode": {"site": {"b": "a"}}}}}, "says whose each row is"),
        ({"sites": {"b": {}}, "partition": {}}, "partition makes up"),
    ],
)
def test_a_mapping_that_matches_nothing_collides_or_is_ambiguous_is_refused(
    clean, ready, keys, words
):
    with pytest.raises(InputError, match=words):
        validated(DataSettings, keys, "data.")
        ready(clean, target="ill", client="site", **keys)


def test_arrays_have_no_columns_to_map(ready):
    pairs = {"a": (np.zeros((9, 2)), np.arange(9) % 2)}
    with pytest.raises(InputError, match="scale names a column"):
        ready(pairs, scale={"x": 2})
