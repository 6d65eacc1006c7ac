"""Progress and notices, on standard error: a bar on a terminal, and elsewhere a line at times."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from unalike.core.errors import printable, without_cells

_SECONDS_A_FRAME, _SECONDS_A_LINE = 0.1, 5.0


class Progress:
    def __init__(self, shown: bool) -> None:
        self.notices: list[str] = []
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
        # Refreshed by hand: a drawing thread would compete with training for the interpreter.
        self._bar = Bar(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=14),
            TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not (shown and self._console.is_terminal),
        )
        self._label, self._drawn = "", time.monotonic()
        self._start: tuple[float, int] | None = None

    def fresh(self) -> "Progress":
        """For another run, with notices of its own."""
        return Progress(not self._console.quiet)

    def notice(self, text: str) -> None:
        """Say `text` once, and keep it for the results, without the cells that it quotes."""
        if (stored := without_cells(text)) not in self.notices:
            self.notices.append(stored)
            self.say(f"Note: {text}")

    def hint(self, text: str) -> None:
        """Say `text`, unless something was said just now."""
        if (now := time.monotonic()) - self._drawn > _SECONDS_A_LINE:
            self._drawn = now
            self.say(text)

    def say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True, emoji=False)

    @contextmanager
    def stage(self, label: str) -> Iterator[None]:
        self._label, self._start = printable(label), None
        task = self._bar.add_task(self._label, status="")
        if not self._bar.disable:
            self._bar.start()
        try:
            yield
        finally:
            self._bar.remove_task(task)
            if not self._bar.disable:
                self._bar.stop()

    def advance(self, done: int, total: int, note: str, unit: str = "round") -> None:
        """Of the open stage, if there is one."""
        if not self._bar.task_ids:
            return
        now = time.monotonic()
        self._start = since, before = self._start or (now, done)
        pause = _SECONDS_A_LINE if self._bar.disable else _SECONDS_A_FRAME
        if done == before or now - self._drawn < pause:
            return
        self._drawn = now
        left = timedelta(seconds=round((now - since) / (done - before) * (total - done)))
        status = f"{unit} {done}/{total}, {left} left"
        if self._bar.disable:
            self.say(f"{self._label}: {status}{note}")
        else:
            task = self._bar.task_ids[0]
            self._bar.update(task, completed=done, total=total, status=status, refresh=True)
