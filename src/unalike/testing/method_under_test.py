"""One method under check, with the runs that several clauses share."""

import copy
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from unalike.api.arguments import experiment_for
from unalike.config.reading import merged
from unalike.core.errors import InputError
from unalike.data.prepare import PreparedData, prepare
from unalike.engine.recipes import make_method
from unalike.testing.fixtures import AWKWARD, BATCH, PLAIN, Fixture
from unalike.testing.observed_run import ObservedRun
from unalike.testing.violations import NotApplicable

ROUNDS = 3


class MethodUnderTest:
    """`table` is the `[method]` table. Making a bench refuses a bad name or option."""

    def __init__(self, table: Mapping[str, Any], folder: Path) -> None:
        self._table = table
        self._folders = (folder / str(number) for number in itertools.count())
        self._data: dict[Fixture, PreparedData] = {}
        experiment, _, given = experiment_for(None, None, None, {"method": table})
        self.method = make_method(experiment.method, given.objects)[0]

    def course(self, specimen: Fixture | None = None, **changes: Any) -> ObservedRun:
        """A run that has not begun. By default it is `plain` again."""
        specimen = specimen or self.specimen
        settings = {
            "method": self._table,
            "model": {"name": specimen.model},
            "data": {"task": "regression" if specimen.numbers else "classification"},
            "train": {"lr": 0.1, "batch_size": BATCH},
            "engine": {"stack": False, "device": "cpu"},
        }
        experiment, _, given = experiment_for(None, None, None, merged(settings, changes))
        if (rows := replace(specimen, model=None)) not in self._data:
            self._data[rows] = prepare(experiment.data, 0, specimen.clients())
        # A copy, in case the method changes its rows.
        data = copy.deepcopy(self._data[rows])
        return ObservedRun(experiment, data, given.objects, next(self._folders))

    @cached_property
    def specimen(self) -> Fixture:
        return self._accepted(PLAIN)

    @cached_property
    def plain(self) -> ObservedRun:
        """Looped, inline, unbroken, and evaluated after every round, for the report too."""
        return self.course().run(ROUNDS, glimpsed=True)

    @cached_property
    def awkward(self) -> ObservedRun:
        specimens = [replace(self.specimen, model=model) for model in AWKWARD]
        try:
            specimen = self._accepted(specimens)
        except InputError as error:
            raise NotApplicable(f"It refuses such a model. {error}") from None
        return self.course(specimen).run(ROUNDS - 1)

    def _accepted(self, specimens: Iterable[Fixture]) -> Fixture:
        refusals = []
        for specimen in specimens:
            try:
                self.course(specimen)
            except InputError as error:
                refusals.append(error)
            else:
                return specimen
        raise refusals[0]
