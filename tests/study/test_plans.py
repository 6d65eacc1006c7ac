"""What real sites are refused, where nothing could choose the settings."""

import numpy as np
import pytest

from unalike import InputError
from unalike.config.reading import experiment_from
from unalike.data.encoding.declared import declared
from unalike.engine.transport import Census
from unalike.study.context import RunContext
from unalike.study.plans import plan_run

PRIVATE = {"privacy": {"level": "record", "epsilon": 4.0}}


@pytest.mark.parametrize(
    ("uplink", "validation", "cause"), [({}, 0, "at one site"), (PRIVATE, 20, "uplink.privacy")]
)
def test_real_sites_guess_no_rate_unless_the_run_has_begun(uplink, validation, cause):
    settings = {"model": {"name": "linear"}, "method": {"name": "fedavg"}, "uplink": uplink}
    experiment = experiment_from(
        settings | {"data": {"schema": {"classes": ["0", "1"], "shape": [4]}}}
    )
    census = Census(list("abc"), np.full(3, 60), np.full(3, validation), np.zeros(3, int))
    context = RunContext(experiment, census, declared(experiment.data), {}, None, real=True)
    with pytest.raises(InputError, match=rf"{cause}.* as in: train\.lr = 0\.1\."):
        plan_run(context)
    assert not plan_run(context, begun=True).tunes
