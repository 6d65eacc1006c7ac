"""`demo`."""

import os
import tempfile
from pathlib import Path
from typing import Any

from unalike.api.run import run


def demo(
    out: str | os.PathLike[str] | None = None,
    *,
    workers: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Run pFedES on scikit-learn's digits, among clients with four architectures, offline.

    Without `out`, the run directory is temporary. Returns `results.json`.
    """
    if out is None:
        with tempfile.TemporaryDirectory() as folder:
            return demo(folder, workers=workers, progress=progress)
    experiment = Path(__file__).with_name("demo.toml")
    return run(experiment, out, workers=workers, overwrite=overwrite, progress=progress)
