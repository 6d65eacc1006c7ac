"""The models that are made for one form of data. Their libraries load only when they are named."""

import importlib
from collections.abc import Sequence
from typing import Protocol

from torch import nn

from unalike.core.task import Task

HOMES = {
    "hf": "text",
    "cnn-1d": "sequences",
    "gru": "sequences",
    "transformer": "sequences",
    "fusion": "modalities",
    "mf": "recommenders",
    "ncf": "recommenders",
    "gcn": "graphs",
    "sage": "graphs",
}
"""By what stands before any colon in a model's name."""


class Family(Protocol):
    def build(
        self,
        name: str,
        task: Task,
        shape: tuple[int, ...],
        outputs: int,
        hidden: Sequence[int] | None,
    ) -> nn.Module:
        """As `catalogue.build`. A method may ask for another `shape` than the task's."""


def family_of(name: str) -> Family | None:
    home = HOMES.get(name.partition(":")[0].casefold())
    return importlib.import_module(f"unalike.models.architectures.{home}") if home else None
