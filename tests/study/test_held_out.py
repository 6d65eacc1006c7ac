"""Clients that a comparison holds out."""

import json

import pytest

import unalike
from unalike import InputError
from unalike.study import onboarding


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.setattr("unalike.study.onboarding._STRETCHES", (1, 7))

    def compare(data, out, more=None, **keys):
        settings = {"model": "linear", "rounds": 2, "train": {"lr": 0.3}, "workers": 1}
        settings |= {"report": {"html": False, "contributions": False}, "progress": False}
        keys = {"methods": ["fedavg"], "trials": 1} | keys
        return unalike.compare(data, tmp_path / out, compare=keys, **settings | (more or {}))

    return compare


def test_it_is_a_comparison_without_them_and_then_onboard(compare, clouds, tmp_path):
    data = clouds()
    found = compare(data, "with", newcomers=["c3"])
    rows = {split: own for split, own in data.pop("c3").items() if split != "validation"}
    assert found["clients"] == compare(data, "without")["clients"]
    own = unalike.onboard(tmp_path / "without", {"c3": rows}, "c3", tmp_path / "c3", progress=False)
    del own["clients"]["c3"]["digest"]
    assert found["newcomers"]["clients"] == own["clients"]


def test_a_number_of_clients_is_drawn_and_each_learns_from_so_many_rows(compare, clouds):
    found = compare(clouds(), "out", newcomers=2, newcomer_rows=5)
    newcomers = found["newcomers"]["clients"]
    assert sorted([*newcomers, *found["clients"]]) == ["c0", "c1", "c2", "c3"]
    assert [own["rows"] for own in newcomers.values()] == [
        {"train": 5, "validation": 0, "test": 12}
    ] * 2
    mean = sum(own["score"] for own in newcomers.values()) / 2
    assert found["newcomers"]["summary"]["weighted"] == pytest.approx(mean)


def test_newcomers_are_summed_up_over_seeds(compare, clouds, tmp_path):
    found = compare(clouds(), "out", newcomers=1, seeds=2)
    runs = (found, json.loads((tmp_path / "out/repeats/1/results.json").read_text()))
    scores = [run["newcomers"]["summary"]["weighted"] for run in runs]
    assert found["series"][0]["newcomers"]["by_seed"] == scores


def test_a_stop_before_onboarding_resumes_to_the_same_results(
    compare, clouds, tmp_path, monkeypatch
):
    def stop(*_):
        raise KeyboardInterrupt

    whole = compare(clouds(), "whole", newcomers=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(onboarding.Onboarding, "receive", stop)
        compare(clouds(), "cut", newcomers=1)
    assert unalike.resume(tmp_path / "cut", clouds(), workers=1, progress=False) == whole


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"newcomers": 4}, "only 3 of the 4 clients"),
        ({"newcomers": ["c9"]}, 'no client is "c9"'),
        ({"newcomers": ["c0", "c1", "c2", "c3"]}, "leaves no client"),
        ({"newcomers": "c1"}, "their names in a list"),
        ({"newcomer_rows": 9}, "Set compare.newcomers too"),
        ({"newcomers": ["c1"], "more": {"schedule": {"absent": ["c1"]}}}, "and schedule.absent"),
    ],
)
def test_what_cannot_be_held_out_is_refused(compare, clouds, keys, message):
    with pytest.raises(InputError, match=message):
        compare(clouds(), "out", **keys)
