import pytest

from unalike.data.config.settings import DataSettings
from unalike.data.prepare import prepare
from unalike.inspection.inspect import inspect_data


@pytest.fixture
def look():
    """`inspect_data`, with the settings as keywords. Every row of given data trains."""

    def look(given=None, seed=0, **keys):
        settings = DataSettings.model_validate({"split": [1, 0, 0], "confirm": ["*"]} | keys)
        return inspect_data(prepare(settings, seed, given), settings, seed)

    return look


@pytest.fixture
def kinds(look):
    """The kinds of shift that are named."""
    return lambda *given, **keys: [
        kind for kind, shift in look(*given, **keys)["shifts"].items() if shift["found"]
    ]
