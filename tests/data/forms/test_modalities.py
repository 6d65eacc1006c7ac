import numpy as np
import polars as pl
import pytest
import torch
from new_inputs import inputs_of
from pydantic import ValidationError

from unalike.core.errors import InputError
from unalike.data.config.settings import DataSettings
from unalike.data.prepare import read_site

KEYS = {"target": "ill", "modalities": {"channels": {"motion": ["y", "x"], "heart": ["pulse"]}}}
WINDOWS = {"time": "t", "windows": {"length": 4}, "disclosure_control": False}


@pytest.fixture
def frames():
    draw = np.random.default_rng(0)

    def rows(*columns):
        values = {name: draw.normal(70, 9, 40) for name in columns}
        return pl.DataFrame(
            values | {"t": np.arange(40), "ill": ["no", "yes", "no", "no", "yes"] * 8}
        )

    return {"both": rows("x", "y", "pulse"), "strap": rows("pulse"), "watch": rows("y", "x")}


@pytest.mark.parametrize("more", [{}, WINDOWS])
def test_a_modality_that_a_client_lacks_is_zero_and_marked(ready, frames, more):
    data = ready(frames, **KEYS, **more)
    assert data.encoding.features.channels == ["pulse", "x", "y"]
    for client, marks in enumerate([[1, 1], [1, 0], [0, 1]]):
        x = data.rows.x[data.rows.span(client, "train")].movedim(1, -1)
        assert (x[..., 3:] == torch.tensor(marks)).all()
        assert ((x[..., :3] != 0) == torch.tensor(marks, dtype=torch.bool)[[0, 1, 1]]).all()
    assert not any("missing" in notice for notice in data.notices)


def test_a_channel_is_standardised_over_those_who_hold_it(ready, frames):
    features = ready(frames, **KEYS, time="t").encoding.features
    pulses = np.concatenate([frames[name]["pulse"][:24] for name in ("both", "strap")])
    assert (features.means[0], features.scales[0]) == pytest.approx((pulses.mean(), pulses.std()))


@pytest.mark.parametrize("more", [{}, WINDOWS])
def test_empty_cells_absent_columns_and_a_site_of_its_own_read_alike(ready, frames, more):
    data = ready(frames, **KEYS, **more)
    one = pl.concat([f.with_columns(site=pl.lit(n)) for n, f in frames.items()], how="diagonal")
    assert torch.equal(ready(one, **KEYS, **more, client="site").rows.x, data.rows.x)
    site = read_site(DataSettings.model_validate(KEYS | more), 0, "strap", frames["strap"])
    rows = site.prepared(data.encoding).rows
    assert torch.equal(rows.x[rows.span(0, "test")], data.rows.x[data.rows.span(1, "test")])


def test_new_rows_may_hold_any_of_the_modalities(ready, frames):
    encoding = ready(frames, **KEYS).encoding
    x = inputs_of(encoding, pl.DataFrame({"Pulse": [encoding.features.means[0]]}))
    assert x.tolist() == [[0, 0, 0, 1, 0]]
    with pytest.raises(InputError, match="no column of any modality"):
        inputs_of(encoding, pl.DataFrame({"puls": [60]}))


def test_gaps_within_a_modality_and_unused_columns_are_reported(ready, frames):
    frames["watch"] = frames["watch"].with_columns(x=pl.when(pl.col("t") != 3).then("x"))
    notices = " ".join(ready(frames, **KEYS).notices)
    assert 'missing values of "x"' in notices
    assert 'in no modality: "t"' in notices


def test_part_of_a_modality_is_refused(ready, frames):
    frames["watch"] = frames["watch"].rename({"x": "x1"})
    with pytest.raises(InputError, match='"watch" has some columns of "motion", and no "x"'):
        ready(frames, **KEYS)


@pytest.mark.parametrize(
    "channels", [{"a": ["x"]}, {"a": ["x"], "b": []}, {"a": ["x"], "b": ["X"]}]
)
def test_modalities_are_two_or_more_and_share_no_column(channels):
    with pytest.raises(ValidationError, match="modalit"):
        DataSettings.model_validate({"modalities": {"channels": channels}})
