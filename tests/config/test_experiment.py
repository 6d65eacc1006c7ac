import pytest

from unalike.config.reading import experiment_from
from unalike.core.errors import InputError

RECORDS = {"level": "record", "epsilon": 1, "clip": "adaptive"}


@pytest.mark.parametrize(
    ("values", "start"),
    [
        ({"clock": {"speed": {"low": 0, "high": 2}}}, "clock: speed.low is 0."),
        ({"clock": {"speed": {"low": 3, "high": 2}}}, "clock.speed: low is above high."),
        ({"faults": {"dropout": {"low": 0, "high": 2}}}, "faults: dropout is a chance"),
        ({"faults": {"corrupt": {}}}, "faults.corrupt: say who is corrupt"),
        ({"uplink": {"compress": {"feedback": True}}}, "uplink.compress: it names no stage."),
        ({"uplink": {"robust": {}}}, "uplink.robust: it guards against nothing."),
        ({"uplink": {"robust": {"screen": {}}}}, "uplink.robust.screen: it names no test."),
        ({"uplink": {"least": 4}}, "uplink: least is the fewest clients"),
        ({"uplink": {"privacy": RECORDS}}, 'uplink.privacy: clip = "adaptive" is for'),
        ({"train": {"optimizer": "adam", "momentum": 0.5}}, "train: momentum belongs to"),
        ({"train": {"steps": 2, "epochs": 2}}, "train: steps and epochs both"),
        ({"compare": {"newcomer_rows": 4}}, "compare: newcomer_rows is for held-out clients."),
        ({"model": {"name": "linear", "hidden": [3]}}, "model: model.hidden gives the widths"),
    ],
)
def test_keys_that_contradict_each_other_are_refused_with_their_table(values, start):
    with pytest.raises(InputError) as refusal:
        experiment_from(values)
    assert str(refusal.value).startswith(start)


def test_a_spread_that_lacks_an_end_is_told_which():
    with pytest.raises(InputError, match='should be a number or be a table with "high"'):
        experiment_from({"clock": {"speed": {"low": 1}}})
