import subprocess
import sys

import pytest
from pydantic import ValidationError

from unalike.data.config.settings import DataSettings


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"source": "a.csv", "split": "fold", "positive": 1, "missing": [-9, "none"]},
        {"split": [1, 0, 0], "partition": {"kind": "dirichlet", "alpha": 1, "samples": 5}},
        {"source": "synthetic", "synthetic": {"clients": 3}},
    ],
)
def test_settings_round_trip(keys):
    settings = DataSettings.model_validate(keys)
    stored = settings.model_dump(mode="json", exclude_none=True)
    assert DataSettings.model_validate(stored) == settings


@pytest.mark.parametrize(
    "keys",
    [
        {"split": [0.5, 0.5]},
        {"split": [60, 20, 20]},
        {"split": "fold", "time": "seen"},
        {"charset": "klingon"},
        {"split": [0, 0.5, 0.5]},
        {"partition": {"kind": "iid", "alpha": 0.1}},
        {"partition": {"kind": "file"}},
        {"partition": {"kind": "iid", "groups": 2}},
        {"partition": {"kind": "noise", "shift": "rotation"}},
        {"partition": {"kind": "noise", "alpha": 0.1}},
        {"partition": {"shift": "reversed-labels", "strength": 1}},
        {"pixels": [1, 0]},
        {"public": 0.6},
        {"public": True},
    ],
)
def test_senseless_settings_are_refused(keys):
    with pytest.raises(ValidationError):
        DataSettings.model_validate(keys)


def test_settings_import_nothing_heavy():
    heavy = "{'torch', 'polars', 'sklearn'}"
    code = f"import sys, unalike.data.config.settings; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
