from pathlib import Path

import numpy as np
import polars as pl
import pytest

from unalike.data.prepare import prepare
from unalike.data.settings import DataSettings


@pytest.fixture
def ready():
    """`prepare`, with the settings as keywords."""

    def ready(given=None, seed=0, dtype=None, **keys):
        return prepare(DataSettings.model_validate(keys), seed, given, *filter(None, [dtype]))

    return ready


@pytest.fixture
def people():
    """300 made-up rows at three sites, with a split column and gaps."""
    draw = np.random.default_rng(0)
    income = draw.normal(5e4, 1e4, 300).round(2)
    return pl.DataFrame(
        {
            "site": draw.choice(["NA", "10", "2"], 300),
            "age": draw.integers(20, 80, 300),
            "income": pl.Series(np.where(draw.random(300) < 0.1, np.nan, income), nan_to_null=True),
            "job": draw.choice(["cook", "nurse", "pilot"], 300),
            "part": draw.choice(["train", "val", "TEST"], 300, p=[0.6, 0.2, 0.2]),
            "ill": draw.choice(["no", "yes"], 300, p=[0.7, 0.3]),
        }
    )


@pytest.fixture
def keys():
    return {"target": "ill", "client": "site", "split": "part"}


@pytest.fixture
def real():
    folder = Path(__file__).resolve().parents[3] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not beside this checkout")
    return folder
