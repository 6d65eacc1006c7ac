"""Each guard's lines mend the file when they are pasted as they stand."""

import re

import numpy as np
import polars as pl
import pytest
import torch

from unalike.config.reading import assignments, experiment_from, merged, read_file
from unalike.core.errors import InputError, without_cells
from unalike.data.prepare import prepare

ODD = "St. Mary's"
SCHEMA = {
    "classes": ["no", "yes"],
    "columns": {
        "chol": [100, 400],
        "sex": ["F", "M"],
        "smokes": "yes-no",
        "job": ["cook", "pilot"],
    },
}
WORDS = pl.col("sex").replace({"M": "male", "F": "female"})
DISGUISES = {
    "target": lambda frame: frame.rename({"ill": "CAD"}),
    "input": lambda frame: frame.rename({"chol": "Serum chol."}),
    "both": lambda frame: frame.rename({"ill": "CAD", "chol": "cholesterol", "sex": "Gender"}),
    "units": lambda frame: frame.with_columns(pl.col("chol") / 38.67),
    "words": lambda frame: frame.with_columns(WORDS),
    "codes": lambda frame: frame.with_columns(pl.col("smokes") + 1),
    "labels": lambda frame: frame.with_columns(
        pl.col("ill").replace({"no": "gesund", "yes": "krank"})
    ),
    "numbered": lambda frame: frame.with_columns(pl.col("ill").replace({"no": "1", "yes": "2"})),
    "one word": lambda frame: frame.with_columns(pl.col("job").replace("cook", "Koch")),
}


@pytest.fixture(scope="module")
def clean():
    draw = np.random.default_rng(0)
    return {
        name: pl.DataFrame(
            {
                "chol": draw.normal(240, 30, 90).round(),
                "sex": draw.choice(["F", "M"], 90),
                "smokes": draw.integers(0, 2, 90),
                "job": draw.choice(["cook", "pilot"], 90),
                "ill": draw.choice(["no", "yes"], 90, p=[0.7, 0.3]),
            }
        )
        for name in ("a", ODD, "z")
    }


def attempt(values, frames):
    """The data if it is taken, and the lines that are proposed."""
    try:
        data = prepare(experiment_from(values).data, 0, frames)
        said = " ".join(data.notices)
    except InputError as error:
        data, said = None, str(error)
    return data, re.findall("`(data[^`]*)`", said)


@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["agreed", "declared"])
@pytest.mark.parametrize("disguise", DISGUISES)
def test_pasted_lines_give_the_clean_rows(clean, disguise, schema, tmp_path):
    base = {"data": {"target": "ill", "schema": schema}}
    frames = clean | {ODD: DISGUISES[disguise](clean[ODD])}
    lines = attempt(base, frames)[1]
    assert lines and all("Mary" in line and "'" not in line for line in lines)
    (file := tmp_path / "e.toml").write_text("\n".join(["[data]", "[train]", "lr = 1", *lines]))
    assert read_file(file) == assignments(lines) | {"train": {"lr": 1}}
    found, more = attempt(merged(base, assignments(lines)), frames)
    expected = attempt(base, clean)[0]
    assert not more and found.encoding == expected.encoding
    assert torch.equal(found.rows.x, expected.rows.x) and torch.equal(found.rows.y, expected.rows.y)


def test_a_proposed_factor_replaces_one_that_is_wrong(clean):
    frames = clean | {ODD: DISGUISES["units"](clean[ODD])}
    keys = {"target": "ill", "sites": {ODD: {"scale": {"chol": 10}}}}
    assert attempt({"data": keys}, frames)[1][0].endswith("scale.chol = 38.67")


@pytest.mark.parametrize("controlled", [True, False])
@pytest.mark.parametrize("odd", ["a", ODD, "z"])
def test_of_three_sites_the_one_with_other_words_is_blamed(clean, odd, controlled):
    frames = clean | {odd: clean[odd].with_columns(WORDS)}
    keys = {"target": "ill", "disclosure_control": controlled}
    (line,) = attempt({"data": keys}, frames)[1]
    assert assignments([line])["data"]["sites"] == {
        odd: {"recode": {"sex": {"female": "F", "male": "M"}}}
    }
    # Once the refusal is overruled, what is left is a notice.
    notices = attempt({"data": keys | {"confirm": ["sex"]}}, frames)[0].notices
    assert {name for name in clean if f'"{name}"' in without_cells(" ".join(notices))} == {odd}


def test_a_measurement_that_is_zero_throughout_a_client_is_named(clean):
    frames = clean | {"z": clean["z"].with_columns(chol=0)}
    assert attempt({"data": {"target": "ill"}}, frames)[1] == [
        'data.sites.z.recode.chol = { 0 = "" }'
    ]
    mended = {"target": "ill", "sites": {"z": {"recode": {"chol": {"0": ""}}}}}
    data, lines = attempt({"data": mended}, frames)
    assert not lines and data.encoding.features.columns[0].mean == pytest.approx(240, abs=8)
    traits = {name: own.with_columns(beds=50 * n) for n, (name, own) in enumerate(clean.items())}
    assert not attempt({"data": {"target": "ill"}}, traits)[0].notices
