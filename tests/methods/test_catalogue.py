import unalike
from unalike.config.experiment import MethodSettings
from unalike.core import registry
from unalike.core.baselines import PARTS
from unalike.engine.recipes import make_method

CATALOGUE = unalike.methods()


def test_every_method_says_its_paper_and_what_it_sends_and_keeps():
    assert [own["name"] for own in CATALOGUE if not (own["sends"] and own["keeps"])] == []
    unpublished = {own["name"] for own in CATALOGUE if not own["paper"]}
    assert unpublished == {
        "acfl",
        "edge-drift",
        "fedavg-ft",
        "fedrec",
        *PARTS["alone"],
        *PARTS["pooled"],
    }


def test_no_default_switches_a_methods_own_step_off():
    strengths = {"mu", "alpha", "q", "eta", "epsilon", "align", "hyper_lr", "weight_lr"}
    for name in registry.names():
        defaults = registry.registered(name).defaults
        assert all(defaults[key] != 0 for key in strengths & defaults.keys()), name
    assert make_method(MethodSettings(name="fedavgm"), {})[0].server.momentum
