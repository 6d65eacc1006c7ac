"""Whole trainings side by side, each on one core. For small models that beats dividing a round."""

from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from unalike.config.experiment import Experiment
from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.executors import processes
from unalike.engine.requests import Backend
from unalike.engine.server.rounds import Training
from unalike.engine.server.stopping import StoppingRule
from unalike.engine.simulation.backend import SimulationBackend


@dataclass(frozen=True)
class TrialJob:
    """A training to take to its horizon. All that comes of it is in `folder` and `log`."""

    experiment: Experiment
    folder: Path
    log: Path
    horizon: StoppingRule

    def training(self, backend: Backend) -> Training:
        return Training(self.experiment, backend, self.folder, self.log)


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


@dataclass(frozen=True)
class _Pool:
    pool: ProcessPoolExecutor
    count: int

    def start(self, job: TrialJob) -> Future[None]:
        return self.pool.submit(_train, job)


@contextmanager
def lanes(host: ClientRuntime, count: int) -> Iterator[TrialPool]:
    context, arguments = processes.launch(host)
    pool = ProcessPoolExecutor(count, context, _settle, arguments)
    try:
        yield _Pool(pool, count)
    except BrokenProcessPool:
        raise processes.WorkerLost(processes.LOST) from None
    finally:
        # A job may have minutes to go, and it loses no more than a round.
        for process in list(pool._processes.values()):
            process.kill()
        pool.shutdown(cancel_futures=True)


_hosts: list[ClientRuntime] = []


def _settle(*arguments: Any) -> None:
    _hosts.append(processes.settle(*arguments))


def _train(job: TrialJob) -> None:
    InlinePool(SimulationBackend(_hosts[-1], _hosts[-1])).start(job)
