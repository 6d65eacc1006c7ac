import json

import numpy as np
import polars as pl
import pytest
import torch
from new_inputs import inputs_of

from unalike.core.errors import InputError
from unalike.data.encoding.encoding import Encoding

FORMAT_1_TABLE = """{"format": 1,
 "features": {"kind": "table", "missing": ["", "?"], "columns": [
   {"kind": "number", "name": "age", "mean": 40.0, "scale": 10.0, "indicator": true},
   {"kind": "category", "name": "job", "values": ["1", "cook"], "indicator": true}]},
 "target": {"name": "ill", "classes": ["no", "yes"], "mean": 0.0, "scale": 1.0}}"""
FORMAT_1_ARRAY = """{"format": 1,
 "features": {"kind": "array", "shape": [1, 2, 2], "pixel_max": 16},
 "target": {"name": "y", "classes": null, "mean": 3.0, "scale": 2.0}}"""


def test_a_stored_table_encoding_keeps_its_meaning(tmp_path):
    encoding = Encoding.from_json(json.loads(FORMAT_1_TABLE))
    (tmp_path / "new.csv").write_text("job,extra,age\ncook,x,55\nspy,y,?\n,,\n1.0,z,30\n")
    expected = [[1.5, 0, 0, 1, 0], [0, 1, 0, 0, 0], [0, 1, 0, 0, 1], [-1, 0, 1, 0, 0]]
    assert inputs_of(encoding, tmp_path / "new.csv").tolist() == expected
    (tmp_path / "new.csv").write_text("job,age\n")
    assert inputs_of(encoding, tmp_path / "new.csv").shape == (0, 5)
    with pytest.raises(InputError, match='no column "age"'):
        inputs_of(encoding, pl.DataFrame({"job": ["cook"]}))


def test_every_form_of_raw_pixels_gives_the_same_inputs(tmp_path):
    encoding = Encoding.from_json(json.loads(FORMAT_1_ARRAY))
    raw = np.array([[0, 4, 8, 16]])
    np.save(tmp_path / "a.npy", raw.reshape(1, 2, 2))
    np.savez(tmp_path / "b.npz", x=raw)
    (tmp_path / "c.csv").write_text("0,4,8,16\n")
    (tmp_path / "d.csv").write_text("label,a,b,c,d\n9,0,4,8,16\n")
    (tmp_path / "e.csv").write_text("0,1,2,3\n0,4,8,16\n")
    for source in [raw, torch.tensor(raw), *tmp_path.iterdir()]:
        assert inputs_of(encoding, source).tolist() == [[[[-1, -0.5], [0, 1]]]]


def test_scaled_pixels_other_shapes_and_pickles_are_refused(tmp_path):
    encoding = Encoding.from_json(json.loads(FORMAT_1_ARRAY))
    np.save(tmp_path / "o.npy", np.array([{}]), allow_pickle=True)
    for source, words in [
        (np.full((1, 4), 0.5), "unscaled pixels"),
        (np.zeros((1, 5)), "the model takes"),
        (tmp_path / "o.npy", "pickled"),
        (tmp_path / "absent.npz", "Cannot read"),
    ]:
        with pytest.raises(InputError, match=words):
            inputs_of(encoding, source)


def test_a_later_format_is_refused():
    with pytest.raises(InputError, match="newer"):
        Encoding.from_json(json.loads(FORMAT_1_TABLE) | {"format": 2})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_new_rows_are_encoded_to_the_bit_as_in_training(ready, people, keys, tmp_path, dtype):
    prepared = ready(people, dtype=dtype, **keys)
    encoding = Encoding.from_json(json.loads(json.dumps(prepared.encoding.to_json())))
    people.select("job", "income", "age").write_csv(tmp_path / "new.csv")
    for source in (people, tmp_path / "new.csv"):
        assert torch.equal(
            inputs_of(encoding, source, dtype)[prepared.rows.origin], prepared.rows.x
        )
