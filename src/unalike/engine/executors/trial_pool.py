"""Whole trainings side by side, each on one core. For small models that beats dividing a round."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Protocol

from unalike.config.experiment import Experiment
from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.executors.processes import ProcessPool, WorkerProcess
from unalike.engine.server.rounds import StoppingRule, Training
from unalike.engine.simulation.backend import SimulationBackend
from unalike.engine.transport import Backend


@dataclass(frozen=True)
class TrialJob:
    """A training to take to its horizon. All that comes of it is in `folder` and `log`."""

    experiment: Experiment
    folder: Path
    log: Path
    horizon: StoppingRule

    def training(self, backend: Backend) -> Training:
        return Training.open(self.experiment, backend, self.folder, self.log)


class TrialPool(Protocol):
    @property
    def count(self) -> int: ...

    def start(self, job: TrialJob) -> Future[None]: ...


@dataclass(frozen=True)
class InlinePool:
    """Each job runs at once, with its rounds divided as `backend` divides them."""

    backend: Backend
    count: int = 1

    def start(self, job: TrialJob) -> Future[None]:
        job.training(self.backend).run(job.horizon)
        done: Future[None] = Future()
        done.set_result(None)
        return done


class _ParallelPool:
    """A thread for each worker hands it a job, and waits for the end."""

    def __init__(self, workers: list[WorkerProcess]) -> None:
        self.count = len(workers)
        self.threads = ThreadPoolExecutor(self.count)
        self._idle: SimpleQueue[WorkerProcess] = SimpleQueue()
        for worker in workers:
            self._idle.put(worker)

    def start(self, job: TrialJob) -> Future[None]:
        return self.threads.submit(self._run, job)

    def _run(self, job: TrialJob) -> None:
        worker = self._idle.get()
        try:
            worker.send(_train, job)
            worker.receive()
        finally:
            self._idle.put(worker)


@contextmanager
def parallel_pool(runtime: ClientRuntime, count: int) -> Iterator[TrialPool]:
    """`count` worker processes, each of which runs one job at a time."""
    with ProcessPool(runtime, count) as processes:
        pool = _ParallelPool(processes.workers)
        try:
            yield pool
        finally:
            pool.threads.shutdown(wait=False, cancel_futures=True)


def _train(runtime: ClientRuntime, job: TrialJob) -> None:
    InlinePool(SimulationBackend(runtime, runtime)).start(job)
