"""`audit`."""

import os
from pathlib import Path
from typing import Any

from unalike.auditing.audit import audit_run
from unalike.core.errors import InputError
from unalike.engine.executors.selection import repeatable
from unalike.engine.storage.directory import RunDirectory
from unalike.inference.stored import RunModels


def audit(
    directory: str | os.PathLike[str],
    /,
    source: Any = None,
    *,
    model: Any = None,
    method: Any = None,
    witness: str | os.PathLike[str] | None = None,
    attacks: bool = True,
    confidence: float = 0.95,
) -> dict[str, Any]:
    """Check a run's log, list what left each client, and measure what the run reveals.

    It writes nothing. Pass `source`, `model` and `method` as for `resume`. `witness` is the other
    side's directory or `log.jsonl`. Without `attacks`, it only checks and lists.

    Raises `InputError` if the log's chain is broken, or the data is not the run's.
    """
    if not 0.5 <= confidence < 1:
        raise InputError(f"confidence is {confidence}. Give 0.5 or more and under 1, such as 0.95.")
    models = RunModels(RunDirectory.locate(directory), model, method)
    other_side = None if witness is None else Path(witness).expanduser()
    with repeatable():
        return audit_run(models, source, other_side, attacks, confidence)
