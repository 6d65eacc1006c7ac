"""Which files a source names, and the client that each stands for."""

from pathlib import Path

from unalike.core.errors import InputError, listed, printable, quoted, suggestion
from unalike.data.config.settings import NAMED
from unalike.data.io.content import reading, stem
from unalike.data.io.formats import FORMATS
from unalike.data.table.names import natural

_ENDINGS = tuple(ending for own in FORMATS for ending in own.endings.split())
_NOTES = ("readme", "license", "licence", "notes")


def find_files(source: str, notices: list[str]) -> list[Path]:
    """The file, the folder's tables, or the glob's matches, in the natural order of stems."""
    path = Path(source)
    with reading(path, "Check data.source."):
        if path.is_dir():
            found = _list_tables(path, notices)
        else:
            found = [path] if path.exists() else _glob(path)
    return sorted(found, key=lambda file: (natural(stem(file)), file))


def holds_tables(source: Path, target: str | None) -> bool:
    """Whether this is a folder of tables, though it may hold images too, such as charts."""
    with reading(source, "Check the path."):
        entries = list_visible(source) if source.is_dir() else []
    flat = not any(entry.is_dir() for entry in entries)
    return any(map(_is_table, entries)) and (flat or target is not None)


def list_visible(folder: Path) -> list[Path]:
    """A folder's entries, without those that systems and spreadsheets leave there."""
    with reading(folder, "Check the path."):
        entries = [entry for entry in folder.iterdir() if not _is_hidden(entry)]
    return sorted(entries, key=lambda entry: natural(entry.name))


def _is_table(file: Path) -> bool:
    name = file.name.lower().removesuffix(".gz")
    return name.endswith(_ENDINGS) and stem(file).lower() not in _NOTES


def _list_tables(folder: Path, notices: list[str]) -> list[Path]:
    entries = list_visible(folder)
    tables = [entry for entry in entries if entry.is_file() and _is_table(entry)]
    if not tables:
        raise InputError(
            f"{printable(str(folder))} holds no table and no folders of images. Put a table there "
            'for each client, or name the files with a glob such as "sites/*.out".'
        )
    # A SAS catalogue is read with its tables.
    if others := [e.name for e in entries if e not in tables and e.suffix != ".sas7bcat"]:
        notices.append(f"Not read, as they do not seem to be tables: {listed(others)}.")
    return tables


def _glob(pattern: Path) -> list[Path]:
    # The folders that exist are taken literally: their names may hold brackets.
    root = next(parent for parent in pattern.parents if parent.is_dir())
    rest = pattern.relative_to(root)
    if found := [file for file in root.glob(str(rest)) if file.is_file() and not _is_hidden(file)]:
        return found
    nearby = sorted(entry.name for entry in list_visible(root))
    advice = suggestion(rest.parts[0], [*NAMED, *nearby])
    raise InputError(f"No file matches data.source, {quoted(pattern, 300)}. {advice}")


def _is_hidden(file: Path) -> bool:
    return file.name.startswith((".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini"))
