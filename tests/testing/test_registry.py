import pytest

import unalike
from unalike.testing.check import check

# Buffers keep a model from stacking, `pooled` has one seat, and only modules are stacked.
LOOPED = {"fedbn", "fedem", "fedproto", "pooled", "trees"}
LOOPED |= {"alone-trees", "alone-boosting", "alone-linear", "pooled-trees", "pooled-linear"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(m["name"], marks=[pytest.mark.slow] * ("a table" in m["needs"]))
        for m in unalike.methods()
    ],
)
def test_every_method_keeps_the_contract(name):
    excused = {"stacked is close to looped": "not applicable"} if name in LOOPED else {}
    rulings = [ruling for ruling in check(name) if ruling.status != "passed"]
    assert {v.clause: v.status for v in rulings} == excused, "\n".join(map(str, rulings))


def test_the_papers_form_of_pfedes_keeps_the_contract():
    assert [str(ruling) for ruling in check("pfedes", form="enhance") if ruling.failed] == []
