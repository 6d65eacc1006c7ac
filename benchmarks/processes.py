"""Run a command, and follow the memory of its whole process tree. Linux only."""

import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_SHORTEST_PAUSE = 0.2
# Reading PSS walks the page tables. Pausing 50 times as long holds that to 2% of one core.
_PAUSE_OVER_COST = 50


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_bytes: int


def measure(
    command: Sequence[str | Path], log: Path, watch: Callable[[int], None] | None = None
) -> Usage:
    """Run `command` to its end, and exit with its output if it fails. `watch` sees each sample.

    Memory is the tree's summed PSS, which counts a shared page once. Samples can miss a spike, so
    the peak is never less than the largest process's peak RSS, which the kernel records.
    """
    samples, ended = [0], threading.Event()

    def sample(root: psutil.Process) -> None:
        pause = _SHORTEST_PAUSE
        while not ended.wait(pause):
            before = time.thread_time()
            samples.append(_tree_bytes(root))
            if watch:
                watch(samples[-1])
            pause = max(_SHORTEST_PAUSE, _PAUSE_OVER_COST * (time.thread_time() - before))

    start = time.perf_counter()
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as child:
        sampler = threading.Thread(target=sample, args=[psutil.Process(child.pid)])
        sampler.start()
        try:
            _, status, resources = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - start
        finally:
            ended.set()
            sampler.join()
    if status:
        tail = log.read_text(errors="replace")[-4000:]
        code = os.waitstatus_to_exitcode(status)
        sys.exit(f"{tail}\n{shlex.join(map(str, command))} ended with status {code}.")
    return Usage(seconds, max(*samples, resources.ru_maxrss * 1024))


def _tree_bytes(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total
