"""Which files a source names, and the client that each stands for."""

from pathlib import Path

from unalike.core.errors import InputError, listed, printable, quoted, suggestion
from unalike.data.names import natural
from unalike.data.settings import NAMED

_ENDINGS = (".csv", ".tsv", ".csv.gz", ".tsv.gz")


def find_files(source: str, notices: list[str]) -> list[Path]:
    """The file, the folder's tables, or the glob's matches, in the natural order of stems."""
    path = Path(source)
    try:
        if path.is_dir():
            found = _in_folder(path, notices)
        elif path.exists():
            found = [path]
        else:
            found = _matches(path)
    except (OSError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {printable(source)}: {reason}. Check data.source.") from None
    return sorted(found, key=lambda file: (natural(stem(file)), file))


def stem(file: Path) -> str:
    return (file.with_suffix("") if file.suffix.lower() == ".gz" else file).stem


def _in_folder(folder: Path, notices: list[str]) -> list[Path]:
    entries = sorted(entry for entry in folder.iterdir() if not _hidden(entry))
    tables = [entry for entry in entries if entry.name.lower().endswith(_ENDINGS)]
    if not tables:
        raise InputError(
            f"{printable(str(folder))} holds no .csv or .tsv file. Put one there for each client, "
            'or name the files with a glob such as "sites/*.txt".'
        )
    if others := [entry.name for entry in entries if entry not in tables]:
        notices.append(f"Not read, as they are not .csv or .tsv files: {listed(others)}.")
    return tables


def _matches(pattern: Path) -> list[Path]:
    # The folders that exist are taken literally: their names may hold brackets.
    root = next(parent for parent in pattern.parents if parent.is_dir())
    rest = pattern.relative_to(root)
    if found := [file for file in root.glob(str(rest)) if file.is_file() and not _hidden(file)]:
        return found
    nearby = sorted(entry.name for entry in root.iterdir() if not _hidden(entry))
    advice = suggestion(rest.parts[0], [*NAMED, *nearby])
    raise InputError(f"No file matches data.source, {quoted(pattern, 300)}. {advice}")


def _hidden(file: Path) -> bool:
    """Dot files, and the locks that spreadsheets leave."""
    return file.name.startswith((".", "~$"))
