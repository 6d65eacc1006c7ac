"""`report`."""

import os
from pathlib import Path

from unalike.engine.storage.directory import RunDirectory
from unalike.reporting import write_report


def report(directory: str | os.PathLike[str], /, *, tensorboard: bool = False) -> Path:
    """Write a finished run's `report.html` and its tables again. Returns the page's path.

    It reads only the run's directory. With `tensorboard`, the curves are also written for that.
    """
    place = RunDirectory(Path(directory))
    place.check_federated("report")
    place.check_finished()
    write_report(place, html=True, tensorboard=tensorboard)
    return place.report
