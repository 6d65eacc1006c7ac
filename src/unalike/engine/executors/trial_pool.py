"""Whole trainings side by side, each on one core. For small models that beats dividing a round."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Self

from unalike.config.experiment import Experiment
from unalike.core.messages import Message, Tensors
from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.executors.processes import ProcessPool
from unalike.engine.server.rounds import StoppingRule, Training
from unalike.engine.simulation.backend import SimulationBackend
from unalike.engine.transport import Backend


@dataclass(frozen=True)
class TrialJob:
    """A training to take to its horizon. All that comes of it is in `folder` and `log`.

    A refit trains on `all_rows`, and may have a server's state to `start` from. An update may
    have `weights` for the shared model to start from.
    """

    experiment: Experiment
    folder: Path
    log: Path
    horizon: StoppingRule
    all_rows: bool = False
    start: Message = field(default_factory=dict)
    weights: Tensors = field(default_factory=dict)

    def training(self, backend: Backend) -> Training:
        training = Training.open(self.experiment, backend, self.folder, self.log, self.all_rows)
        training.start, training.weights = self.start, self.weights
        return training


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


class ParallelPool(ProcessPool):
    """Each worker runs one job at a time. A thread hands it the job, and waits for the end."""

    def __enter__(self) -> Self:
        super().__enter__()
        self._threads, self._idle = ThreadPoolExecutor(self.count), list(self.workers)
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        super().__exit__()

    def start(self, job: TrialJob) -> Future[None]:
        return self._threads.submit(self._run, job)

    def _run(self, job: TrialJob) -> None:
        # There are as many workers as threads, so one is idle.
        worker = self._idle.pop()
        try:
            worker.send(_train, job)
            worker.receive()
        finally:
            self._idle.append(worker)


def _train(runtime: ClientRuntime, job: TrialJob) -> None:
    InlinePool(SimulationBackend(runtime, runtime)).start(job)
