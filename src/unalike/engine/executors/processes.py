"""Worker processes of one thread each, which share the parent's rows."""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import traceback
from collections.abc import Iterable, Iterator
from multiprocessing.connection import wait
from typing import Any

import cloudpickle
import torch

from unalike.data.encoding.encoding import Encoding
from unalike.data.rows import Rows
from unalike.engine import system
from unalike.engine.batches import KNOWN_ERRORS, ClientBatch, ClientOutcome
from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.executors import frames

_KNOWN_ERRORS = {kind.__name__: kind for kind in KNOWN_ERRORS}

LOST = "A worker process ended early, perhaps for lack of memory. Try fewer --workers."


class WorkerLost(ChildProcessError):
    """A worker process ended in the middle of a run."""


class ProcessExecutor:
    def __init__(self, host: ClientRuntime, workers: int) -> None:
        self._host = host
        self._links: list[socket.socket] = []
        self._processes = []
        context, shared = launch(host)
        for place in range(workers):
            ours, theirs = socket.socketpair()
            self._links.append(ours)
            inherited = self._links if context.get_start_method() == "fork" else []
            arguments = (theirs, inherited, place, *shared)
            process = context.Process(target=_work, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)

    def map(
        self, orders: Iterable[ClientBatch], count: int
    ) -> Iterator[tuple[ClientBatch, list[ClientOutcome]]]:
        if count == 1:
            yield from self._host.map(orders, count)
            return
        waiting = iter(orders)
        busy: dict[Any, ClientBatch] = {}

        def engage(link: socket.socket) -> None:
            if (order := next(waiting, None)) is not None:
                frames.send(link, *frames.of_order(order))
                busy[link] = order

        try:
            for link in self._links:
                engage(link)
            while busy:
                ready: Any = wait(list(busy))[0]
                order, (head, blobs) = busy.pop(ready), frames.receive(ready)
                if "error" in head:
                    raise _KNOWN_ERRORS.get(head["error"], RuntimeError)(head["text"])
                engage(ready)
                yield order, frames.to_outcomes(head, blobs)
        except (EOFError, ConnectionError):
            raise WorkerLost(LOST) from None

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process, link in zip(self._processes, self._links):
            process.join()
            link.close()


def launch(host: ClientRuntime) -> tuple[Any, tuple[Any, ...]]:
    """The multiprocessing context to start workers in, and the arguments for their `settle`."""
    # Forked workers share the rows and the user's classes for free. macOS forbids it. So does any
    # GPU in sight, used or not: a backward pass starts threads for it, which a fork would lack.
    forks = sys.platform == "linux" and not (torch.cuda.device_count() or torch.xpu.device_count())
    forks = forks and multiprocessing.get_start_method(allow_none=True) in (None, "fork")
    objects = host.objects if forks else cloudpickle.dumps(host.objects)
    context = torch.multiprocessing.get_context("fork" if forks else "spawn")
    return context, (host.rows, host.encoding, objects)


def settle(rows: Rows, encoding: Encoding, objects: Any) -> ClientRuntime:
    """Make this new process a worker."""
    # Ctrl-C reaches the whole process group, and is the parent's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    system.die_with_parent()
    system.keep_freed_memory()
    # Collecting the objects inherited from the parent would copy every page that holds one.
    gc.freeze()
    torch.set_num_threads(1)
    return ClientRuntime(
        rows, encoding, cloudpickle.loads(objects) if type(objects) is bytes else objects
    )


def _work(link: socket.socket, inherited: list[socket.socket], place: int, *shared: Any) -> None:
    host = settle(*shared)
    for other in inherited:
        other.close()
    host.place = place
    try:
        while True:
            frames.send(link, *_serve(host, frames.to_order(*frames.receive(link))))
    except (EOFError, ConnectionError):
        os._exit(0)


def _serve(host: ClientRuntime, order: ClientBatch) -> frames.Frame:
    try:
        return frames.of_outcomes(host.run(order))
    except Exception as error:
        for name, kind in _KNOWN_ERRORS.items():
            if isinstance(error, kind):
                return {"error": name, "text": str(error)}, []
        return {"error": "", "text": f"A worker raised:\n{traceback.format_exc()}"}, []
