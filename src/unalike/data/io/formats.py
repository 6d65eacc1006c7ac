"""The one way from a file to a table. The content decides the format, not the file's name."""

import re
from collections.abc import Sequence
from pathlib import Path

from unalike.core.errors import InputError, printable
from unalike.data.config.settings import DataSettings
from unalike.data.io.charsets import as_utf8
from unalike.data.io.content import ZIP, read_content
from unalike.data.io.delimited import read_delimited
from unalike.data.io.header import ExpectedHeader
from unalike.data.io.json_records import read_records
from unalike.data.io.parquet import is_parquet, read_parquet
from unalike.data.io.statistical import read_statistical, statistical_format
from unalike.data.table.table import Table

_WORKBOOKS = (ZIP, b"\xd0\xcf\x11\xe0")
_MARKUP = re.compile(rb"\s*(<(\?xml|!doctype|html|table|meta)\b|MIME-Version:)", re.IGNORECASE)
_JSON = re.compile(rb'\s*(\[\s*)?\{\s*["}]')


def read_table(
    path: Path, settings: DataSettings, wanted: Sequence[str] = (), numbered: bool = False
) -> Table:
    """The file's table. `wanted` and `numbered` help to find its header: see `ExpectedHeader`."""
    source, content = printable(path.name), read_content(path)
    expected = ExpectedHeader(wanted, settings.columns, numbered)
    if content.startswith(_WORKBOOKS):
        from unalike.data.io.excel import read_workbook

        return read_workbook(content, source, expected, settings.sheet)
    if is_parquet(content):
        return read_parquet(content, source)
    if kind := statistical_format(content):
        return read_statistical(content, kind, path, settings.charset)
    if content.startswith(b"\x93NUMPY"):
        raise InputError(f"{source} is one array. Use numpy.savez(file, x=x, y=y), or a table.")
    content, notices = as_utf8(content, source, settings.charset)
    if _MARKUP.match(content):
        raise InputError(
            f"{source} is a web page or XML, whatever its name ends in. Open it in a spreadsheet, "
            "and save it as .xlsx or CSV."
        )
    if _JSON.match(content):
        return read_records(content, source).noting(*notices)
    return read_delimited(content, source, expected).noting(*notices)
