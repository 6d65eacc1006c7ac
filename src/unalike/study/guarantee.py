"""The `privacy` entry of `results.json`: what is guaranteed, and what is outside it."""

from collections.abc import Iterator
from pathlib import Path

from unalike.aggregation.privacy import PrivacyBudget
from unalike.config.experiment import Privacy
from unalike.core.results import Results, Section
from unalike.engine.client.record_privacy import budget_file, clip_of
from unalike.engine.server.rounds import Training
from unalike.training.private.dp_sgd import ROWS

_TUNED = (
    "Settings or models were chosen by scores on private rows, and that is not counted in epsilon. "
    "For a guarantee of the whole, fix the method, the model and train.lr beforehand, and run once."
)


def state_guarantee(training: Training) -> Section | None:
    """Enough to work epsilon out again, and to know the noise on each release."""
    coordinator = training.coordinator
    uplink = coordinator.plan.experiment.uplink
    if (privacy := uplink.privacy) is None:
        return None
    found: Section = {
        "level": privacy.level,
        "epsilon": training.checkpoint.epsilon,
        "delta": privacy.delta,
        "budget": privacy.epsilon,
        "accountant": "rdp",
    }
    if (noise := coordinator.noise) is not None:
        if uplink.secure:
            found["failed_sums"] = sum("note" in line for line in training.log)
            if noise.rate < 1:
                found["amplified"] = noise.release.rate < 1
        return found | _paid(noise.budget) | noise.claim(len(coordinator.trainees))
    # The records know of rounds that a crash undid. Real sites keep theirs to themselves.
    files = {m.name: budget_file(training.folder / "spend", m.number) for m in coordinator.members}
    clients = {name: spend_of(file, privacy) for name, file in files.items() if file.exists()}
    most = max([found["epsilon"], *(own["epsilon"] for own in clients.values())])
    return found | {"epsilon": most, "clip": clip_of(privacy), "clients": clients}


def spend_of(file: Path, privacy: Privacy) -> Section:
    """One client's entry at record level, from its record of spend."""
    budget = PrivacyBudget.open(file, privacy.epsilon, privacy.delta)
    return _paid(budget) | {"noised_rows": max(int(budget.drawn.get(ROWS, 1)), 1)}


def qualify_guarantee(results: Results, tuned: bool) -> tuple[Section | None, list[str]]:
    """A run's `privacy` entry with what it does not cover, and the notices to show.

    A run is `tuned` if it tried several settings.
    """
    if (privacy := results.privacy) is None:
        return None, []
    tuned = tuned or bool(results.methods) or any(own.choice for own in results.clients.values())
    outside = list(_outside(results, privacy, tuned))
    notices = [_TUNED] * tuned
    if results.methods:
        notices.append(
            "Each contender and each trial spent a budget of its own. The epsilon shown is that "
            "of one training, and not of the comparison."
        )
    if failed := privacy.get("failed_sums"):
        notices.append(
            f"The secure sum had too few clients in {failed} of the rounds, which released noise "
            "alone. They are paid for like any other, and taught the model nothing. Raise "
            "schedule.fraction, or set uplink.secure = false."
        )
    if privacy.get("amplified") is False:
        notices.append(
            "A secure sum can fail here, and that would show who was sampled. So every round is "
            "paid for as if all clients were in it, which takes more noise. Set "
            "schedule.fraction = 1, or uplink.secure = false."
        )
    if not results.sites:
        notices.append(
            "Epsilon covers what training shares. A simulation's scores, row counts, logs and "
            "report are outside it: see privacy.outside in results.json."
        )
    return privacy | {"tuned_on_private_data": tuned, "outside": outside}, notices


def _paid(budget: PrivacyBudget) -> Section:
    return {"epsilon": budget.spent, "releases": [own._asdict() for own in budget.releases]}


def _outside(results: Results, privacy: Section, tuned: bool) -> Iterator[str]:
    yield "the clients' names and number"
    if results.sites:
        yield "test scores, where a site chose to share them"
    else:
        yield "validation and test scores, and the baselines"
        yield "row counts and splits.jsonl"
        yield "the report, with its label counts, losses and features"
    if privacy["level"] == "client":
        yield "rounds.jsonl and each client's rounds and bytes, which show the cohorts"
        yield "personal models, and copies that are fine-tuned to predict"
        yield "all that the coordinator sees before it adds the noise"
    else:
        yield "the times in rounds.jsonl"
        yield "copies that are fine-tuned to predict"
    if "failed_sums" in privacy:
        yield "who is enrolled and who drops out, which decide whether a secure sum fails"
    if tuned:
        yield "the choice of settings and models, and each trial, which spent a budget of its own"
    if results.methods:
        yield "the other contenders, each of which spent a budget of its own"
    if results.update and results.update.clients:
        yield "each client's choice between its earlier model and the new one"
    if results.contributions:
        yield "contributions, whose trainings each spent a budget of their own"
