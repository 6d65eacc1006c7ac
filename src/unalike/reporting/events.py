"""The curves as TensorBoard's event files: a folder for each method."""

import io
import re
import time
from collections.abc import Sequence

from unalike.core.errors import InputError
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.files import replace_file
from unalike.reporting.logs import Log

_FILE = "events.out.tfevents"


def write_events(logs: Sequence[Log], metric: str, directory: RunDirectory) -> None:
    now = time.time()
    try:
        contents = [_events(log, metric, now) for log in logs]
    except ImportError:
        raise InputError(
            "Curves for TensorBoard need an extra. Run: pip install 'unalike[tensorboard]', and "
            f"then `unalike report --tensorboard` on {directory.path}, whose results are whole."
        ) from None
    earlier, taken = set(directory.tensorboard.glob(f"*/{_FILE}.*.unalike")), set()
    for log, content in zip(logs, contents):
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


def _events(log: Log, metric: str, start: float) -> bytes:
    """Logs have durations and no dates, so only TensorBoard's relative time means anything."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    file = io.BytesIO()
    writer = RecordWriter(file)
    writer.write(Event(wall_time=start, file_version="brain.Event:2").SerializeToString())
    for own in log.rounds:
        event = Event(wall_time=start + own.seconds, step=own.number)
        figures = {
            f"validation/{metric}": own.score,
            "validation/loss": own.validation_loss,
            f"test/{metric}": own.test,
            "train/loss": own.loss,
            "cost/bytes": own.bytes,
            "cost/seconds": own.seconds,
        }
        for tag, value in figures.items():
            if value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        writer.write(event.SerializeToString())
    return file.getvalue()
