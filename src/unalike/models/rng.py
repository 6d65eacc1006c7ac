"""The global random generators that modules draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from unalike.core.seeds import derive


def seed(value: int, own_code: bool) -> None:
    """Seed torch on the CPU. A user's `own_code` may draw from Python's and NumPy's too."""
    torch.default_generator.manual_seed(value)
    if own_code:
        random.seed(value)
        np.random.seed(value % 2**32)


def others() -> object:
    """A value that changes whenever something draws from Python's generator or NumPy's."""
    return random.getstate(), repr(np.random.get_state())


@contextmanager
def preserved(*key: int | str) -> Iterator[None]:
    """Put the caller's generators back afterwards. Meanwhile a `key`, if given, seeds them all."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            if key:
                seed(derive(*key), own_code=True)
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
