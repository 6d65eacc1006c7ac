"""The last step of a coordinator and of a site, over HTTPS or under Flower."""

from typing import Any

from unalike.core.files import read_json
from unalike.engine.storage.directory import RunDirectory
from unalike.reporting import write_report
from unalike.study.flow import raise_if_diverged


def report_outcome(directory: RunDirectory) -> dict[str, Any]:
    """The directory's results, once it has a report. Raises InputError if the run diverged."""
    results = read_json(directory.results)
    if not directory.report.exists():
        settings = directory.experiment().report
        write_report(directory, settings.html, settings.tensorboard)
    raise_if_diverged(results, directory)
    return results
