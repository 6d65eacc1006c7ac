"""Time and memory from a large table to tensors: `big_table.py [--rows N] [--form FORM]`.

The table has 50 columns: a client, a target, 42 of decimals, 3 of whole numbers with gaps, and 3
categories. It is read at a tenth of its size and in full, each time by a fresh process.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FORMS = ("csv", "semicolons", "quoted", "parquet")


def write(path: Path, rows: int, form: str) -> None:
    import numpy as np
    import polars as pl

    draw = np.random.default_rng(0)
    columns = {f"x{i}": pl.Series(draw.normal(size=rows).round(4)) for i in range(42)}
    for i in range(3):
        whole = pl.Series(draw.integers(0, 50_000, rows))
        columns[f"n{i}"] = whole.scatter(np.flatnonzero(draw.random(rows) < 0.05), None)
        columns[f"c{i}"] = pl.Series(list("abcde")).gather(draw.integers(0, 5, rows))
    columns["site"] = "site-" + pl.Series(draw.integers(0, 20, rows)).cast(pl.String)
    columns["y"] = pl.Series(["no", "yes"]).gather(draw.integers(0, 2, rows))
    frame = pl.DataFrame(columns)
    if form == "parquet":
        frame.write_parquet(path)
    elif form == "semicolons":
        frame.write_csv(path, separator=";", decimal_comma=True)
    else:
        frame.write_csv(path, quote_style="non_numeric" if form == "quoted" else "necessary")


def measure(path: Path) -> None:
    """Imports are counted in memory, and timed apart."""
    start = time.perf_counter()
    from unalike.data.config.settings import DataSettings
    from unalike.data.prepare import prepare

    imported, cpu = time.perf_counter(), time.process_time()
    x = prepare(DataSettings(source=str(path), target="y", client="site"), 0).rows.x
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures = {
        "rows": len(x),
        "file_mb": round(path.stat().st_size / 1e6),
        "import_seconds": round(imported - start, 1),
        "seconds": round(time.perf_counter() - imported, 1),
        "cpu_seconds": round(time.process_time() - cpu, 1),
        "peak_gb": round(peak * (1 if sys.platform == "darwin" else 1024) / 1e9, 2),
    }
    print(json.dumps(figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--form", choices=FORMS, default="csv")
    parser.add_argument("--write", type=Path, help="only write the table, here")
    parser.add_argument("--measure", type=Path, help="only read this table")
    given = parser.parse_args()
    if given.write:
        write(given.write, given.rows, given.form)
    elif given.measure:
        measure(given.measure)
    else:
        # A child inherits its parent's peak memory, so this process holds no table.
        with tempfile.TemporaryDirectory() as folder:
            for rows in (given.rows // 10, given.rows):
                for step in ("--write", "--measure"):
                    options = ["--rows", str(rows), "--form", given.form, step, f"{folder}/table"]
                    subprocess.run([sys.executable, __file__, *options], check=True)


if __name__ == "__main__":
    main()
