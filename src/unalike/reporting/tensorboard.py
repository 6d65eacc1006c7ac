"""The curves as TensorBoard's event files: a folder for each method."""

import re
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from unalike.core.errors import InputError
from unalike.core.files import replace_file
from unalike.engine.storage.directory import RunDirectory
from unalike.reporting.run import FinishedRun, TrainingLog

_FILE = "events.out.tfevents"


def write_events(run: FinishedRun, directory: RunDirectory) -> None:
    now = time.time()
    try:
        contents = [_encode(log, run.metric.name, now) for log in run.logs]
    except ImportError:
        raise InputError(
            "Curves for TensorBoard need an extra. Run: pip install 'unalike[tensorboard]', and "
            f"then `unalike report --tensorboard` on {directory.path}, whose results are whole."
        ) from None
    earlier, taken = set(directory.tensorboard.glob(f"*/{_FILE}.*.unalike")), set()
    for log, content in zip(run.logs, contents):
        name = re.sub(r"[^a-z0-9_-]+", "-", log.name.lower())[:60].strip("-") or "method"
        while name in taken:
            name += "_"
        taken.add(name)
        path = directory.tensorboard / name / f"{_FILE}.{int(now)}.unalike"
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, content, durable=False)
        earlier.discard(path)
    for path in earlier:
        path.unlink()


def _encode(log: TrainingLog, metric: str, start: float) -> bytes:
    """Logs have durations and no dates, so only TensorBoard's relative time means anything."""
    from torch.utils.tensorboard import SummaryWriter

    tags = {"score": f"validation/{metric}", "test": f"test/{metric}", "loss": "train/loss"}
    tags |= {"validation_loss": "validation/loss", "bytes": "cost/bytes", "seconds": "cost/seconds"}
    # The writer names its file after this computer, which a report should not give away.
    with TemporaryDirectory() as folder:
        with SummaryWriter(folder, max_queue=1000) as writer:
            for key, tag in tags.items():
                for own in log.having(key):
                    writer.add_scalar(tag, getattr(own, key), own.number, start + own.seconds)
        return next(Path(folder).iterdir()).read_bytes()
