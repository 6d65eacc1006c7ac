"""`report.html`, its tables and its curves, from the files of a finished run.

`run.py` reads those files, `tables.py` defines the tables, and `page.py` fills `page.html` with
`header.py` and the sections. To add a section, see `sections/__init__.py`.
"""

from collections.abc import Mapping
from pathlib import Path

from unalike.core.errors import InputError
from unalike.core.files import replace_file, replacing
from unalike.engine.storage.directory import TABLES, RunDirectory
from unalike.reporting.page import render_page
from unalike.reporting.run import FinishedRun, blamed, read_run
from unalike.reporting.tensorboard import write_events

_TITLE = b"<title>Should we federate?"


def write_report(directory: RunDirectory, html: bool, tensorboard: bool) -> None:
    """With `html`, the page and its tables. With `tensorboard`, the curves for that."""
    if not (html or tensorboard):
        return
    try:
        run = read_run(directory)
        if html:
            _write_page(run, directory)
        if tensorboard:
            write_events(run, directory)
    except OSError as error:
        raise InputError(
            f"The report of {directory.path} cannot be written: {error.strerror} "
            f"({error.filename2 or error.filename or 'in writing'}). Mend that, or copy the "
            "directory elsewhere, and run `unalike report` on it."
        ) from None


def _write_page(run: FinishedRun, directory: RunDirectory) -> None:
    # The other files were checked as they were read.
    with blamed(directory.results):
        texts = {directory.tables / f"{name}.csv": own.csv() for name, own in run.tables.items()}
        texts |= {directory.tables / f"{name}.tex": own.tex() for name, own in run.tables.items()}
        # Last, since `resume` takes the page as a sign that all is written.
        texts[directory.report] = render_page(run)
    contents = {path: text.encode(errors="backslashreplace") for path, text in texts.items()}
    tables = [directory.tables / f"{name}.{kind}" for name in TABLES for kind in ("csv", "tex")]
    _check_free(directory, tables, contents, has_ledger=run.ledger is not None)
    directory.tables.mkdir(exist_ok=True)
    for path in tables - contents.keys():
        path.unlink(missing_ok=True)
    if run.ledger:
        with replacing(directory.tables / "ledger.csv", durable=False) as file:
            file.writelines(run.ledger.csv_pieces())
    for path, content in contents.items():
        replace_file(path, content, durable=False)


def _check_free(
    directory: RunDirectory, tables: list[Path], contents: Mapping[Path, bytes], has_ledger: bool
) -> None:
    """A run without a report left these names to the user. One cut short left what is due now."""
    if directory.read_manifest()["experiment"].get("report", {}).get("html", True):
        return
    if directory.report.is_file() and _TITLE in directory.report.read_bytes():
        return
    for path in filter(Path.is_file, (directory.report, *tables)):
        content = path.read_bytes()
        is_ledger = has_ledger and path.name == "ledger.csv"
        if content != contents.get(path) and not (is_ledger and content.startswith(b"round,")):
            raise InputError(f"{path} is not from a report, which would replace it. Move it.")
