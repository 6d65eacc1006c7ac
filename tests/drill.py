"""The engine alone on a model of one number, whose course can be worked out on paper.

A client's step takes that number from w to w + lr * (its target - w).
"""

import itertools
import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn

from unalike.config.reading import experiment_for, merged
from unalike.engine.server.rounds import StoppingRule, Training
from unalike.engine.simulation.backend import SimulationBackend
from unalike.engine.storage import state_store
from unalike.study.context import LocalContext, load_context

NAMES = "abcdefghijklmnop"


class Constant(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def forward(self, x):
        return self.w + 0 * x[:, :1]


@dataclass
class Drill:
    context: LocalContext
    experiment: object
    folder: object

    def run(self, until):
        """It opens the folder anew, so a second call is a resume."""
        runtime = self.context.runtime
        self.training = Training.open(
            self.experiment, SimulationBackend(runtime, runtime), self.folder, self.folder / "log"
        )
        self.training.run(StoppingRule(until))
        self.lines = list(map(json.loads, (self.folder / "log").read_text().splitlines()))
        self.server = self.training.state(until)
        return self

    def again(self, name):
        return replace(self, folder=self.folder.with_name(self.folder.name + name))

    @property
    def w(self):
        return float(self.server["model"]["w"])

    def figures(self, key, round=1):
        ledger = self.lines[round - 1]["ledger"]
        return {name: own[key] for name, own in ledger.items() if key in own}

    def state(self, name):
        kept, number = self.training.coordinator.store, NAMES.index(name)
        return state_store.read(kept.folder, number, kept.version(number))


@pytest.fixture
def drill(tmp_path):
    """Clients "a", "b" and so on, of 10 rows unless `sizes` say otherwise. `trace` is CSV text."""
    counter = itertools.count()

    def drill(targets, sizes=None, trace=None, **settings):
        folder, draw = tmp_path / str(next(counter)), np.random.default_rng(0)
        data = {
            name: {"train": (draw.normal(size=(size, 4)), np.full(size, float(target)))}
            for name, target, size in zip(NAMES, targets, sizes or itertools.repeat(10))
        }
        # This range leaves the targets as they are, and links so fast take no time.
        usual = {
            "data": {"schema": {"range": [-2, 2], "shape": [4]}},
            "model": {"name": Constant},
            "method": {"name": "fedavg"},
            "train": {"lr": 0.5, "batch_size": 10, "dtype": "float64"},
            "engine": {"stack": False, "device": "cpu"},
            "clock": {"speed": 10, "bandwidth": 1e15},
        }
        if trace:
            usual["clock"]["trace"] = folder.with_suffix(".csv")
            usual["clock"]["trace"].write_text(trace)
        experiment, _, given = experiment_for(None, None, None, merged(usual, settings))
        context = load_context(experiment, data, given.objects)
        context.vet(experiment)
        return Drill(context, experiment, folder)

    return drill


def taking(*seconds):
    """A trace under which 10 rows take each client that long."""
    return "client,speed\n" + "".join(f"{n},{10 / s!r}\n" for n, s in zip(NAMES, seconds))
