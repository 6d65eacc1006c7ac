"""The formats of files of tables. To add one, write its reader and give it a line in `FORMATS`."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from unalike.core.errors import InputError
from unalike.data.config.settings import DataSettings
from unalike.data.io.content import ZIP, TableFile, read_content
from unalike.data.io.delimited import read_delimited
from unalike.data.io.excel import read_workbook
from unalike.data.io.frames import from_arrays, from_frame, is_array_file, is_frame, load_arrays
from unalike.data.io.json_records import read_json
from unalike.data.io.parquet import is_parquet, read_parquet
from unalike.data.io.statistical import find_program_format, read_statistical
from unalike.data.table.table import Table

_WORKBOOKS = (ZIP, b"\xd0\xcf\x11\xe0")
_MARKUP = re.compile(rb"\s*(<(\?xml|!doctype|html|table|meta)\b|MIME-Version:)", re.IGNORECASE)
_JSON = re.compile(rb'\s*(\[\s*)?\{\s*["}]')


class FileFormat(NamedTuple):
    """The `endings` only say which files of a folder are tables. `matches` picks the reader."""

    endings: str
    matches: Callable[[TableFile], object]
    read: Callable[[TableFile], Table]


def _read_npz(file: TableFile) -> Table:
    if file.content.startswith(b"\x93NUMPY"):
        raise InputError(f"{file.name} is one array. Use numpy.savez(file, x=x, y=y), or a table.")
    return from_arrays(load_arrays(file.path), file.name)


def _refuse_markup(file: TableFile) -> NoReturn:
    raise InputError(
        f"{file.name} is a web page or XML, whatever its name ends in. Open it in a spreadsheet, "
        "and save it as .xlsx or CSV."
    )


FORMATS = (
    FileFormat(".npz", lambda f: is_array_file(f.path) or f.content[:6] == b"\x93NUMPY", _read_npz),
    FileFormat(".xlsx .xlsm .xlsb .xls .ods", lambda f: f.content[:4] in _WORKBOOKS, read_workbook),
    FileFormat(".parquet .pq", lambda f: is_parquet(f.content), read_parquet),
    FileFormat(
        ".dta .sav .zsav .por .sas7bdat .xpt",
        lambda f: find_program_format(f.content),
        read_statistical,
    ),
    FileFormat("", lambda f: _MARKUP.match(f.utf8), _refuse_markup),
    FileFormat(".jsonl .ndjson", lambda f: _JSON.match(f.utf8), read_json),
    FileFormat(".csv .tsv .txt .tab .psv .dat .data", lambda f: True, read_delimited),
)
"""The first that matches reads the file. Binary formats go first, as `utf8` refuses them."""


def read_table(
    path: Path, settings: DataSettings, wanted: Sequence[str] = (), numbered: bool = False
) -> Table:
    """The file's table. `wanted` and `numbered` help to find its header: see `TableFile`."""
    file = TableFile(path, read_content(path), settings, wanted, numbered)
    table = next(own for own in FORMATS if own.matches(file)).read(file)
    return table.with_notices(*dict.fromkeys(file.notices))


def open_table(
    given: object,
    settings: DataSettings,
    wanted: Sequence[str],
    notices: list[str],
    refusal: str = "This model was trained on a table. Give a file of one, or a data frame.",
) -> Table:
    """A file or a frame of rows to predict. Anything else gets the `refusal`."""
    if isinstance(given, Path):
        table = read_table(given, settings, wanted)
    elif is_frame(given):
        table = from_frame(given, "the frame")
    else:
        raise InputError(refusal)
    notices += table.notices
    return table
