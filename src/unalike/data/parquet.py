"""Parquet files."""

import contextlib
import io
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import polars as pl

from unalike.core.errors import InputError, printable
from unalike.data import limits
from unalike.data.frames import from_frame
from unalike.data.table import Table

_TRIAL = """
import json, sys, polars
files, limit = json.load(sys.stdin)
for file in files:
    print(flush=True)
    scan = polars.scan_parquet(open(file, "rb").read())
    if scan.select(polars.len()).collect().item() * len(scan.collect_schema()) <= limit:
        scan.collect()
"""


def is_parquet(start: bytes) -> bool:
    return start.startswith(b"PAR1") and b"\0" in start[:4096]


def read_parquet(content: bytes, source: str) -> Table:
    try:
        scan = pl.scan_parquet(io.BytesIO(content))
        limits.check_shape(
            source, scan.select(pl.len()).collect().item(), len(scan.collect_schema())
        )
        frame = scan.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        raise _damaged(source) from None
    return from_frame(frame, source, first=1)


def refuse_damaged(files: Iterable[Path]) -> None:
    """Try the Parquet files among these in one other process: a damaged page can abort polars."""
    tried = []
    for file in filter(os.path.isfile, files):
        with contextlib.suppress(OSError), file.open("rb") as stream:
            tried += [file] * is_parquet(stream.read(4096))
    if tried:
        task = json.dumps([list(map(str, tried)), limits.CELLS]).encode()
        trial = subprocess.run(
            [sys.executable, "-P", "-c", _TRIAL], input=task, capture_output=True, check=False
        )
        if trial.returncode and (begun := trial.stdout.count(b"\n")):
            raise _damaged(printable(tried[:begun][-1].name))


def _damaged(source: str) -> InputError:
    return InputError(f"{source} is a damaged Parquet file. Write it again.")
