"""An update: each client's earlier model against its new one, and whose rows the models hold."""

from collections.abc import Iterator

from unalike.core.errors import listed
from unalike.core.results import EARLIER, Results
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section
from unalike.reporting.tables import update_table

_HOW = {"left": "Left", "revoked": "Revoked", "omitted": "No longer invited, or in the data"}


def show_update(run: FinishedRun) -> Section | None:
    results = run.results
    if not (text := list(describe_update(results))):
        return None
    table = update_table(results)
    title = "The update" if results.update else "Whose rows are in the models"
    return Section(title, text, tables={"Earlier against new": table} if table.records else {})


def describe_update(results: Results) -> Iterator[str]:
    lineage, update = results.lineage, results.update
    if lineage is None:
        return
    if update and update.afresh:
        yield f"Update {lineage.update} uses no earlier model, so there is none to compare with."
    elif update:
        trainings = [results.training, *(own.training for own in results.methods.values())]
        warm = dict.fromkeys(own.method["name"] for own in trainings if own.warm_start)
        start = f"from the earlier model under {listed(warm)}" if warm else "anew"
        yield f"Update {lineage.update} was trained {start}."
    if update and update.clients:
        kept = [name for name, own in update.clients.items() if own.kept == EARLIER]
        yield (
            "Earlier and new are scored on test rows that neither trained on. "
            + (
                f"The earlier model did better on validation rows at {listed(kept)}, and is kept."
                if kept
                else "No earlier model is kept."
            )
        )
    yield f"The models hold rows of {listed(lineage.sites, 30)}."
    for how, words in _HOW.items():
        if names := [name for name, own in lineage.withdrawn.items() if own == how]:
            yield f"{words}: {listed(names, 30)}."
    if held := [name for name in lineage.withdrawn if name in lineage.sites]:
        yield f"To have models without {listed(held, 30)}, run an update with --from."
