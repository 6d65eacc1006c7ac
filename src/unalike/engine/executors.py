"""Choose where client halves run. Results are the same in every place."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from unalike.engine.host import Host
from unalike.engine.orders import Executor
from unalike.engine.plan import devices
from unalike.engine.processes import Processes
from unalike.engine.system import usable_cores
from unalike.experiment.schema import EngineSettings


@contextmanager
def executor_for(host: Host, settings: EngineSettings, workers: int | None) -> Iterator[Executor]:
    places = devices(settings)
    cuda = places[0].type == "cuda"
    workers = min(workers or (len(places) if cuda else usable_cores()), len(host.rows.names))
    inline = settings.executor == "inline" or workers == 1
    executor: Executor = host if inline else Processes(host, workers, cuda)
    with closing(executor):
        yield executor


@contextmanager
def repeatable() -> Iterator[None]:
    """One thread, since sums round by how they are divided. The caller's state is put back."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(threads)
