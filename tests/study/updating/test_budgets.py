from types import SimpleNamespace

import pytest

import unalike
from unalike import InputError
from unalike.aggregation.privacy import (
    BudgetExhausted,
    NoisySum,
    PrivacyBudget,
    Release,
    epsilon_of,
)
from unalike.config.experiment import Privacy
from unalike.study.updating.budgets import COHORT, carry_budgets

QUIET = {"workers": 1, "progress": False}
COLUMNS = {"age": [20, 100], "dose": [0, 10], "job": ["cook", "nurse", "pilot"]}


def releases(results):
    privacy = results["privacy"]
    entry = privacy["clients"]["a"] if privacy["level"] == "record" else privacy
    return {tuple(own.values()) for own in entry["releases"]}


@pytest.mark.slow
@pytest.mark.parametrize("level", ["client", "record"])
def test_one_budget_covers_a_run_and_all_its_updates(level, quarter, quick, checksums, tmp_path):
    def update(out, earlier, epsilon):
        uplink = {"privacy": {"epsilon": epsilon}}
        return unalike.run(None, tmp_path / out, earlier=tmp_path / earlier, uplink=uplink, **QUIET)

    private = {"uplink": {"privacy": {"level": level, "epsilon": 2}}, "model": "linear"}
    private["train"] = {"lr": 0.3, "batch_size": 1000}
    private["data"] = {"schema": {"classes": ["no", "yes"], "columns": COLUMNS}}
    first = unalike.run(
        quarter(tmp_path / "q", [0]), tmp_path / "first", **quick | private, **QUIET
    )
    before = checksums(tmp_path / "first")
    with pytest.raises(InputError, match=r"spent epsilon (2|1\.9\d), and 2 is allowed"):
        update("refused", "first", 2)
    second = update("second", "first", 3)
    # Another update of the first run knows what its sibling has spent, though that has gone.
    (tmp_path / "second").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"spent epsilon (3|2\.9\d), and 3 is allowed"):
        update("refused", "first", 3)
    sibling = update("sibling", "first", 4)
    assert releases(first) < releases(second) < releases(sibling)
    for results, budget in ((second, 3), (sibling, 4)):
        assert results["training"]["rounds"] == 4
        total = epsilon_of([Release(*own) for own in releases(results)], 1e-5)
        assert 0.95 * budget < total <= results["privacy"]["epsilon"] <= budget
    assert checksums(tmp_path / "first") == before


def test_no_credit_for_sampling_is_carried_on_where_a_secure_sum_could_fail(tmp_path):
    privacy, spend = Privacy(level="client", epsilon=8), tmp_path / "update/spend.json"
    assert NoisySum(privacy, 0.5, 2, tmp_path / "first.json", {}, 1e-12).release.rate == 0.5
    told = {"amplified": True, "releases": [Release(4.0, 0.5, 2)._asdict()]}
    earlier = SimpleNamespace(
        directory=SimpleNamespace(read_manifest=lambda: {"kind": "run"}),
        results=SimpleNamespace(privacy=told),
        ledger=tmp_path / "ledger",
    )
    carry_budgets(earlier, privacy, {COHORT: spend})
    noise = NoisySum(privacy, 0.5, 2, spend, {}, 1e-12)
    assert noise.budget.releases == [Release(4.0, 1.0, 2)] and noise.release.rate == 1


def test_two_updates_at_once_cannot_both_spend_what_is_left(tmp_path):
    release, ledger = Release(8.0, 1.0), tmp_path / "ledger.json"
    limit = epsilon_of([release._replace(count=3)], 1e-5)
    PrivacyBudget.open(ledger, limit, 1e-5).include([release])
    one, other = (PrivacyBudget.open(tmp_path / name / "spend.json", limit, 1e-5) for name in "ab")
    for own in (one, other):
        own.carry_on(ledger)
    one.spend(release)
    other.spend(release)
    assert not one.affords(release) and one.spent == limit and one.carried == [release]
    with pytest.raises(BudgetExhausted):
        one.spend(release)
    ledger.unlink()
    with pytest.raises(InputError, match="take the whole budget as spent"):
        one.spend(release)
