"""How a command ends: with its results, or with a message and a status."""

import json
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from unalike.core.errors import printable


def show(found: Any, as_json: bool, in_words: Callable[[Any], None]) -> None:
    if as_json:
        print(json.dumps(found, indent=1))
    else:
        in_words(found)


def finish(results: dict[str, Any], directory: Path | None) -> None:
    from unalike.cli.results import print_results

    print_results(results)
    if directory is not None and (page := directory.expanduser() / "report.html").exists():
        print(printable(f"The report is {page}."))
    if (gate := results.get("gate")) and not gate["passed"]:
        reasons = " ".join(failure["text"] for failure in gate["failures"])
        fail(f"The admission gate failed. {reasons}", 3)


@contextmanager
def training(directory: Path | None) -> Iterator[None]:
    """Whatever stops a run from outside, say how to go on."""

    def hint() -> str:
        if directory is None or not os.path.exists(directory / "run.json"):  # noqa: PTH110
            return ""
        return f" Go on with: unalike resume {shlex.quote(str(directory))}"

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from unalike.engine.system import keep_freed_memory

        keep_freed_memory()
        yield
    except KeyboardInterrupt:
        fail(f"Stopped.{hint()}", 1)
    except BrokenPipeError:
        raise
    except OSError as error:
        fail(f"Error: {str(error).rstrip('.')}.{hint()}", 1)
    finally:
        signal.signal(signal.SIGTERM, before)


def fail(message: str, status: int) -> NoReturn:
    print(printable(message), file=sys.stderr)
    sys.exit(status)
