"""Whole trainings side by side, each on one core. For small models that beats dividing a round."""

from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from unalike.engine import processes
from unalike.engine.host import Host
from unalike.engine.rounds import Training
from unalike.engine.simulation import Simulated
from unalike.engine.stopping import Horizon
from unalike.engine.trips import Venue
from unalike.experiment.schema import Experiment


@dataclass(frozen=True)
class Job:
    """A training to take to its horizon. All that comes of it is in `folder` and `log`."""

    experiment: Experiment
    folder: Path
    log: Path
    horizon: Horizon

    def training(self, venue: Venue) -> Training:
        return Training(self.experiment, venue, self.folder, self.log)


class Lanes(Protocol):
    @property
    def count(self) -> int: ...

    def start(self, job: Job) -> Future[None]: ...


@dataclass(frozen=True)
class OneLane:
    """Each job runs at once, with its rounds divided as `venue` divides them."""

    venue: Venue
    count: int = 1

    def start(self, job: Job) -> Future[None]:
        job.training(self.venue).run(job.horizon)
        done: Future[None] = Future()
        done.set_result(None)
        return done


@dataclass(frozen=True)
class _Pool:
    pool: ProcessPoolExecutor
    count: int

    def start(self, job: Job) -> Future[None]:
        return self.pool.submit(_train, job)


@contextmanager
def lanes(host: Host, count: int) -> Iterator[Lanes]:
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


_hosts: list[Host] = []


def _settle(*arguments: Any) -> None:
    _hosts.append(processes.settle(*arguments))


def _train(job: Job) -> None:
    OneLane(Simulated(_hosts[-1], _hosts[-1])).start(job)
