"""The last step of a run or a comparison: judge the results, and write them with their report."""

from typing import Any

from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.files import write_json
from unalike.inspection.label_counts import label_counts
from unalike.study.context import RunContext
from unalike.study.evaluation.cautions import cautions
from unalike.study.evaluation.gate import gate
from unalike.study.evaluation.guarantee import qualified
from unalike.study.evaluation.verdict import verdict
from unalike.study.progress import Progress
from unalike.study.simulation_context import SimulationContext


def conclude(
    context: SimulationContext,
    directory: RunDirectory,
    found: dict[str, Any],
    progress: Progress,
    tuned: bool,
) -> dict[str, Any]:
    """`tuned` says whether validation rows chose any setting of the method."""
    data = context.data
    found["encoding"] = {"bytes_up": data.bytes_up, "bytes_down": data.bytes_down}
    if context.experiment.report.html:
        write_json(directory.labels, label_counts(data))
    write_json(directory.results, judged(context, found, progress, tuned))
    directory.tidy()
    return found


def judged(
    context: RunContext, found: dict[str, Any], progress: Progress, tuned: bool
) -> dict[str, Any]:
    for caution in (*cautions(found), *qualified(found, tuned, "sites" in found)):
        progress.notice(caution)
    found["verdict"] = verdict(found, context.metric)
    found["gate"] = gate(context.experiment.gate, found, context.metric)
    found["notices"] = progress.notices
    return found
