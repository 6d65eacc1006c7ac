"""The record of spend never goes down."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from unalike.aggregation.privacy import (
    BudgetExhausted,
    PrivacyBudget,
    Release,
    epsilon_of,
    noise_for,
)
from unalike.core.errors import InputError

STEP = Release(20.0, 1.0)


@pytest.fixture
def opened_budget(tmp_path):
    return lambda: PrivacyBudget.open(tmp_path / "deep/down/purse.json", 2.0, 1e-5)


def test_it_pays_for_the_planned_releases_across_restarts_and_no_more(opened_budget):
    release = Release(noise_for(2.0, 1e-5, 0.1, 5), 0.1)
    assert opened_budget().spent == 0
    for _ in range(5):
        assert opened_budget().affords(release)
        opened_budget().spend(release)
    assert not opened_budget().affords(release)
    with pytest.raises(BudgetExhausted):
        opened_budget().spend(release)
    assert opened_budget().releases == [release._replace(count=5)]
    assert 1.99 < opened_budget().spent <= 2


def test_purses_on_one_file_lose_none_of_each_others_spend(opened_budget):
    budgets = [opened_budget() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda budget: [budget.spend(STEP) for _ in range(5)], budgets))
    assert budgets[0].spent == epsilon_of([STEP] * 15, 1e-5)


def test_a_value_is_drawn_and_paid_for_once(opened_budget):
    assert opened_budget().once("rows", STEP, lambda: 0.1 + 0.2) == 0.1 + 0.2
    opened_budget().spend(STEP)
    assert opened_budget().once("rows", STEP, pytest.fail) == 0.1 + 0.2
    with pytest.raises(BudgetExhausted):
        opened_budget().once("dear", Release(0.1, 1), pytest.fail)
    assert opened_budget().releases == [Release(20, 1, 2)]


@pytest.mark.parametrize(("failing", "recorded"), [(0, 1), (1, 2)])
def test_a_full_disk_stops_the_release_and_keeps_the_record(
    opened_budget, monkeypatch, failing, recorded
):
    opened_budget().spend(STEP)
    calls = iter(range(9))

    def fsync(descriptor):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        opened_budget().spend(STEP)
    assert opened_budget().releases == [Release(20, 1, recorded)]
    opened_budget().spend(STEP)


def test_damage_is_never_read_as_less_spend(opened_budget):
    budget = opened_budget()
    budget.spend(Release(20, 1, 7))
    whole = budget.path.read_bytes()
    lowered = whole.replace(b'"count": 7', b'"count": 1')
    for damaged in [lowered, b"{}", b"[]", b"null", b"\xff", *(whole[:n] for n in (0, 40, -2))]:
        budget.path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"purse\.json.*damaged"):
            opened_budget()
    budget.path.unlink()
    with pytest.raises(InputError, match="damaged"):
        budget.spend(STEP)
