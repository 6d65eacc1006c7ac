"""`report.html`, its tables and its curves, from the files of a finished run."""

from collections.abc import Mapping
from pathlib import Path

from unalike.core.errors import InputError
from unalike.engine.storage.directory import TABLES, RunDirectory
from unalike.engine.storage.files import replace_file
from unalike.reporting.events import write_events
from unalike.reporting.ledger import Ledger
from unalike.reporting.page import rendered
from unalike.reporting.run import FinishedRun, blamed
from unalike.reporting.sections.participation import hides_cohorts
from unalike.reporting.tables import tables_of

_TITLE = b"<title>Should we federate?"


def write_report(directory: RunDirectory, html: bool, tensorboard: bool) -> None:
    """With `html`, the page and its tables. With `tensorboard`, the curves for that."""
    if not (html or tensorboard):
        return
    try:
        run = FinishedRun(directory)
        if html:
            _write_page(run, directory)
        if tensorboard:
            write_events(run.logs, run.metric.name, directory)
    except OSError as error:
        raise InputError(
            f"The report of {directory.path} cannot be written: {error.strerror} "
            f"({error.filename2 or error.filename or 'in writing'}). Mend that, or copy the "
            "directory elsewhere, and run `unalike report` on it."
        ) from None


def _write_page(run: FinishedRun, directory: RunDirectory) -> None:
    ledger = _ledger(run)
    # The other files were checked as they were read.
    with blamed(directory.results):
        found = tables_of(run)
        texts = {directory.tables / f"{name}.csv": table.csv() for name, table in found.items()}
        texts |= {directory.tables / f"{name}.tex": table.tex() for name, table in found.items()}
        # Last, since `resume` takes the page as a sign that all is written.
        texts[directory.report] = rendered(run, found, ledger)
    contents = {path: text.encode(errors="backslashreplace") for path, text in texts.items()}
    _check_free(directory, contents, ledger)
    directory.tables.mkdir(exist_ok=True)
    for name in set(TABLES) - set(found):
        for kind in ("csv", "tex"):
            (directory.tables / f"{name}.{kind}").unlink(missing_ok=True)
    if ledger is not None:
        ledger.write_csv(directory.tables / "ledger.csv")
    for path, content in contents.items():
        replace_file(path, content, durable=False)


def _check_free(
    directory: RunDirectory, contents: Mapping[Path, bytes], ledger: Ledger | None
) -> None:
    """A run without a report left these names to the user. One cut short left what is due now."""
    if directory.read_manifest()["experiment"].get("report", {}).get("html", True):
        return
    if directory.report.is_file() and _TITLE in directory.report.read_bytes():
        return
    tables = (directory.tables / f"{name}.{kind}" for name in TABLES for kind in ("csv", "tex"))
    for path in filter(Path.is_file, (directory.report, *tables)):
        content = path.read_bytes()
        is_ledger = ledger is not None and path.name == "ledger.csv"
        if content != contents.get(path) and not (is_ledger and content.startswith(b"round,")):
            raise InputError(f"{path} is not from a report, which would replace it. Move it.")


def _ledger(run: FinishedRun) -> Ledger | None:
    if run.leader is None or run.leader.ledger is None or hides_cohorts(run):
        return None
    with blamed(run.leader.ledger):
        return Ledger(run.leader.ledger)
