import numpy as np

from unalike.aggregation.robust import CONTRARY, TOO_LONG
from unalike.engine.schedule import NO_QUORUM
from unalike.engine.simulation.clock import DROPPED
from unalike.study.client_health import ClientHealth

NAMES = [f"c{i:02}" for i in range(20)]
SIZES = {"number of rows": {name: 10 * i for i, name in enumerate(NAMES)}}


def line(norms=None, **events):
    missed = {n for key in ("late", "lost", "screened", "offline") for n in events.get(key, ())}
    ledger = {name: {"norm": (norms or {}).get(name, 1.0)} for name in NAMES}
    usual = {"answered": [n for n in NAMES if n not in missed], "late": [], "screened": {}}
    return usual | {"bytes": {}, "ledger": ledger} | events


def said(lines, corrupt=()):
    return " ".join(ClientHealth().read(lines).notices("fedavg", corrupt, SIZES))


def some(draw, count=4):
    return draw.choice(NAMES[1:], count, replace=False).tolist()


def test_a_client_that_is_always_outvoted_is_named_as_different_unless_it_is_corrupt():
    draw = np.random.default_rng(0)
    lines = [line(outvoted=["c00", *some(draw, 3)]) for _ in range(10)]
    assert 'shut out "c00" in most rounds' in said(lines) and "merely different" in said(lines)
    assert said(lines, corrupt={"c00"}) == ""
    assert "merely different" in said([line(screened={"c00": CONTRARY})] * 10)


def test_long_updates_are_not_called_usual():
    found = said([line({"c00": 7.0}, outvoted=["c00"])] * 10)
    assert '"c00"' in found and "3 times" in found and "merely different" not in found
    found = said([line(screened={"c00": TOO_LONG})] * 10)
    assert "other units" in found and "merely different" not in found


def test_chance_alone_seldom_raises_a_warning():
    def steady(draw):
        return line(outvoted=some(draw), lost=dict.fromkeys(draw.choice(NAMES, 4), DROPPED))

    runs = [[steady(draw) for _ in range(14)] for draw in map(np.random.default_rng, range(30))]
    assert sum(bool(said(lines)) for lines in runs) <= 1
    assert said([line()] * 10) == ""


def test_it_warns_when_those_who_miss_rounds_differ_from_those_who_stay():
    draw = np.random.default_rng(0)
    missing = [[n for i, n in enumerate(NAMES) if draw.random() < i / 25] for _ in range(20)]
    for key in ("late", "offline"):
        assert "a higher number of rows" in said([line(**{key: names}) for names in missing])
    kept = [[name for name in NAMES if name not in names] for names in missing]
    assert "a lower number" in said([line(lost=dict.fromkeys(own, DROPPED)) for own in kept])


def test_those_who_came_to_a_round_without_a_quorum_did_not_miss_it():
    lost = dict.fromkeys(NAMES[:8], NO_QUORUM) | dict.fromkeys(NAMES[8:], DROPPED)
    found = said([line(lost=lost, note="Too few.")] * 6)
    assert "a higher number of rows" in found and "6 of 6 rounds changed nothing" in found
