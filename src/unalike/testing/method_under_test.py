"""One method under check, the made-up clients and models that it runs on, and its shared runs."""

import copy
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unalike.config.reading import experiment_for, merged
from unalike.core.errors import InputError
from unalike.core.seeds import stream
from unalike.data.prepare import prepare
from unalike.data.prepared import PreparedData
from unalike.engine.recipes import make_method
from unalike.testing.observed_run import NotApplicable, ObservedRun

BATCH, ROUNDS = 8, 3
_HELD_OUT, _WIDTH = 15, 16


@dataclass(frozen=True)
class Fixture:
    """A model, and clients "a", "b" and so on with `sizes` training rows.

    The usual sizes leave batches of unlike lengths, which a stack has to fill up.
    """

    model: Any
    shape: tuple[int, ...] = (6,)
    numbers: bool = False
    sizes: tuple[int, ...] = (23, 20, 17, 13)

    def clients(self) -> dict[str, dict[str, tuple[Any, Any]]]:
        """Three classes that lie well apart, or a linear target, with a shift for each client."""
        draw, size = stream("contract"), math.prod(self.shape)
        centres = 3 * np.eye(3)[:, np.arange(size) % 3] / math.sqrt(2)

        def rows(count: int, shift: Any) -> tuple[Any, Any]:
            labels = draw.permutation(count) % 3
            x = centres[labels] + shift + 0.7 * draw.normal(size=(count, size))
            y = x @ (centres[0] - centres[1]) if self.numbers else labels
            return x.reshape(count, *self.shape).astype(np.float32), y

        clients = {}
        for name, count in zip("abcdefgh", self.sizes):
            counts = {"train": count, "validation": _HELD_OUT, "test": _HELD_OUT}
            shift = 0.3 * draw.normal(size=size)
            clients[name] = {split: rows(n, shift) for split, n in counts.items() if n}
        return clients


class Awkward(nn.Module):
    """It has BatchNorm, a frozen layer, two layers with one weight, and integer buffers."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.columns = nn.Buffer(torch.arange(inputs).flip(0))
        self.frozen = nn.Linear(inputs, _WIDTH).requires_grad_(False)
        self.first, self.second = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.second.weight = self.first.weight
        self.norm, self.last = nn.BatchNorm1d(_WIDTH), nn.Linear(_WIDTH, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.frozen(x.flatten(1).index_select(1, self.columns))
        return self.last(self.norm(self.second(self.first(x).relu())).relu())


class AwkwardProbe(Awkward):
    """Only its last layer trains, for a method that needs a linear model."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.norm = nn.BatchNorm1d(_WIDTH, affine=False)
        self.requires_grad_(False).last.requires_grad_(True)


def normed(inputs: int, outputs: int) -> nn.Module:
    body = nn.Flatten(), nn.Linear(inputs, _WIDTH), nn.BatchNorm1d(_WIDTH), nn.ReLU()
    return nn.Sequential(*body, nn.Linear(_WIDTH, outputs))


PLAIN = (
    Fixture(f"mlp-{_WIDTH}"),
    Fixture(normed),
    Fixture("linear"),
    Fixture("lenet", (1, 8, 8)),
)
"""A method is checked on the first of these that it accepts."""

AWKWARD = (Awkward, AwkwardProbe)


class MethodUnderTest:
    """`table` is the `[method]` table. Making one refuses a bad name or option."""

    def __init__(self, table: Mapping[str, Any], folder: Path) -> None:
        self._table = table
        self._folders = (folder / str(number) for number in itertools.count())
        self._data: dict[Fixture, PreparedData] = {}
        experiment, _, given = experiment_for(None, None, None, {"method": table})
        self.method = make_method(experiment.method, given.objects)[0]

    def new_run(self, fixture: Fixture | None = None, **changes: Any) -> ObservedRun:
        """A run that has not begun. By default it is `plain` again."""
        fixture = fixture or self.fixture
        settings = {
            "method": self._table,
            "model": {"name": fixture.model},
            "data": {"task": "regression" if fixture.numbers else "classification"},
            "train": {"lr": 0.1, "batch_size": BATCH},
            "engine": {"stack": False, "device": "cpu"},
        }
        experiment, _, given = experiment_for(None, None, None, merged(settings, changes))
        if (rows := replace(fixture, model=None)) not in self._data:
            self._data[rows] = prepare(experiment.data, 0, fixture.clients())
        # A copy, in case the method changes its rows.
        data = copy.deepcopy(self._data[rows])
        return ObservedRun(experiment, data, given.objects, next(self._folders))

    @cached_property
    def fixture(self) -> Fixture:
        return self._accepted(PLAIN)

    @cached_property
    def plain(self) -> ObservedRun:
        """Looped, inline, unbroken, and evaluated after every round, for the report too."""
        return self.new_run().run(ROUNDS, diagnosed=True)

    @cached_property
    def awkward(self) -> ObservedRun:
        fixtures = [replace(self.fixture, model=model) for model in AWKWARD]
        try:
            fixture = self._accepted(fixtures)
        except InputError as error:
            raise NotApplicable(f"It refuses such a model. {error}") from None
        return self.new_run(fixture).run(ROUNDS - 1)

    def _accepted(self, fixtures: Iterable[Fixture]) -> Fixture:
        refusals = []
        for fixture in fixtures:
            try:
                self.new_run(fixture)
            except InputError as error:
                refusals.append(error)
            else:
                return fixture
        raise refusals[0]
