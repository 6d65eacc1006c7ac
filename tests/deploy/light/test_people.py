import numpy as np
import polars as pl
import pytest

from unalike.core.errors import InputError
from unalike.data.encoding.encoding import Encoding, Number, TableInputs, Target
from unalike.deploy.light.rows import encode_rows, find_people

NAMES = np.repeat(["Lund", "Roy", "Diaz", "Kaya", "Ito", "Berg", "Wu", "Shah"], 15)


def count(columns, form=dict, **more):
    rows = len(next(iter(columns.values())))
    found = find_people({"train": (form(columns), [0] * rows)}, None, **more)
    assert len(found["train"]) == rows and not len(found["test"])
    return len(np.unique(found["train"]))


@pytest.mark.parametrize("form", [dict, pl.DataFrame])
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"patient_id": ["P1"] * 15}, 1),
        ({"Patient ID": ["P1", "p1", None, None]}, 3),
        ({"patient_id": ["A", "F", "T"] * 20}, 3),
        ({"patient_id": ["Li", "Si", "Wu"] * 20}, 3),
        ({"patient_id": ["Li", "Nat", "None", "Na", "Nan", "No"] * 20}, 6),
        ({"patient_id": ["Li", "NA", None] * 20}, 41),
        ({"patient_id": [7.0, np.nan] * 20}, 21),
        ({"patient_id": ["T", "F"] * 20}, 40),
        ({"last_name": NAMES}, 8),
        ({"first_name": NAMES, "MRN": np.arange(120) // 2}, 60),
        ({"patient": ["inpatient", "outpatient"] * 10}, 20),
        ({"ward_id": np.arange(30) % 3}, 30),
    ],
)
def test_a_repeated_identifier_is_one_person(columns, expected, form):
    assert count(columns, form) == expected


def test_a_category_overrides_a_bare_name_only():
    assert count({"patient": NAMES}, categories=["patient"]) == 120
    assert count({"patient_id": NAMES}, categories=["patient_id"]) == 8


def test_each_split_has_its_own_people():
    splits = {"train": ["a", "a", "b"], "test": ["b", "b"]}
    found = find_people({s: ({"mrn": own}, [0] * len(own)) for s, own in splits.items()}, None)
    assert [len(set(own.tolist())) for own in found.values()] == [2, 0, 1]


def test_a_column_mostly_outside_its_range_is_refused():
    kg = Number(name="kg", mean=60, scale=10, indicator=True)
    encoding = Encoding(features=TableInputs(missing=[], columns=[kg]), target=Target(name="y"))

    def encode(value, confirmed):
        rows = {"train": ({"kg": [value] * 12}, [0] * 12)}
        return encode_rows(rows, encoding, "float32", confirmed)["train"][0][0].tolist()

    with pytest.raises(InputError, match=r'data.confirm = \["kg"\]'):
        encode(130, [])
    assert encode(130, ["KG"]) == [7, 0] and encode(80, []) == [2, 0]
    assert encode(float(np.nextafter(np.float32(80), 81)), []) == pytest.approx([2, 0])
