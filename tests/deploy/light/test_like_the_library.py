"""What the light site does by itself, held to the library's own way."""

from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from new_inputs import inputs_of

from unalike import InputError
from unalike.config.reading import experiment_from
from unalike.core.metrics import METRICS, validation_sums
from unalike.core.task import Task
from unalike.data.encoding.declared import declared
from unalike.data.encoding.encoding import Target
from unalike.deploy.light import joining, rows
from unalike.deploy.light.training import Scorer
from unalike.engine.plan import make_plan

COLUMNS = {"age": [18, 90], "job": ["cook", "nurse"], "smoker": "yes-no"}
COLUMNS |= {"seen": ["2020-01-01", "2024-12-31"], "code": ["1", "2"]}
TABLE = {"age": [20, None, 95.5], "job": ["Cook", "pilot", None], "smoker": [True, None, False]}
TABLE |= {"seen": [date(2021, 3, 1), date(2019, 1, 1), None], "code": [1.0, None, 2.0]}


def encoding_of(**schema):
    return declared(experiment_from({"data": {"target": "y", "schema": schema}}).data)


def test_a_table_is_encoded_alike():
    encoding = encoding_of(columns=COLUMNS, range=[0, 100])
    x, y = rows.encode_rows({"train": (TABLE, [0, 50, 75])}, encoding, "float32")["train"]
    np.testing.assert_array_equal(x, inputs_of(encoding, pl.DataFrame(TABLE, strict=False)))
    assert y.tolist() == [-2, 0, 1]


def test_pixels_are_scaled_alike():
    encoding = encoding_of(shape=[1, 2, 2], pixel_max=255, classes=["0", "1"])
    pixels = np.arange(0, 240, 30, np.uint8).reshape(2, 1, 2, 2)
    x, y = rows.encode_rows({"test": (pixels, [1, 5])}, encoding, "float32")["test"]
    np.testing.assert_array_equal(x, inputs_of(encoding, pixels))
    assert y.tolist() == [1, -1]


def test_a_pandas_frame_with_missing_values_is_encoded_alike():
    encoding = encoding_of(columns=COLUMNS, range=[0, 100])
    frame = pd.DataFrame(TABLE).astype({"seen": "datetime64[s]"})
    for own in (frame, frame.convert_dtypes()):
        x, _ = rows.encode_rows({"train": (own, [0, 50, 75])}, encoding, "float32")["train"]
        np.testing.assert_array_equal(x, inputs_of(encoding, pl.DataFrame(TABLE, strict=False)))


@pytest.mark.parametrize(
    ("name", "cell", "wanted"),
    [("age", "12k", "a number"), ("seen", 20210301, "a date"), ("smoker", "often", "yes or no")],
)
def test_a_bad_cell_is_named(name, cell, wanted):
    encoding = encoding_of(columns=COLUMNS, range=[0, 100])
    table = TABLE | {name: [None, cell, None]}
    with pytest.raises(InputError, match=f'train, row 1: "{name}" is "{cell}", and not {wanted}'):
        rows.encode_rows({"train": (table, [1, 2, 3])}, encoding, "float32")


@pytest.mark.parametrize("classes", [None, 2, 4])
def test_every_metric_gives_the_same_sums(classes):
    task, draw = Task((1,), classes), np.random.default_rng(0)
    outputs = draw.normal(size=(60, task.outputs)).round(1)
    y = draw.integers(-1, classes, 60) if classes else draw.normal(size=60)
    known = y >= 0 if classes else np.ones(60, bool)
    losses = task.loss(torch.tensor(outputs), torch.tensor(y * known)).numpy()
    chances = torch.tensor(outputs).softmax(1).float().numpy()
    pair = (chances, y) if classes else (3 * outputs[:, 0] + 5, 3 * y + 5)
    target = Target(name="y", classes=classes and list("abcd"[:classes]), mean=5, scale=3)
    suitable = [metric for metric in METRICS.values() if metric.suits(task)]
    for metric in suitable:
        scorer = Scorer(metric, target)
        expected = validation_sums(metric, known, losses, *pair)
        expected[:2] /= known.mean()
        np.testing.assert_allclose(scorer.sums(outputs, y), expected, rtol=1e-6)


@pytest.mark.parametrize("name", [*joining.PLAIN, *joining.OWN_TRAINING])
def test_a_listed_method_asks_only_what_a_light_site_does(name):
    model = "mlp-bn" if name == "fedbn" else "mlp"
    settings = {"method": {"name": name}, "model": {"name": model}, "train": {"lr": 0.1}}
    plan = make_plan(experiment_from(settings), Task((4,), 2), {})
    method, layout = plan.method, plan.functional_model(model).layout
    assert (method.ops, method.adapt, method.send) == (("train",), (), "difference")
    assert method.uploads("train", layout).keys() == {"update", "buffers"}
    if name in joining.PLAIN:
        assert (method.phases, method.corrections) == (type(method)().phases, ())
