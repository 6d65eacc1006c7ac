import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from unalike.config.reading import experiment_for, merged, spelled_out
from unalike.data.prepare import prepare
from unalike.testing.observed_run import ObservedRun


@pytest.fixture
def federate(tmp_path):
    """A run whose states can be read. By default, a step takes all of a client's rows."""
    counter = itertools.count()

    def federate(clients, method, rounds, **settings):
        usual = {"model": "linear", "method": method, "schedule": {"evaluate_every": 0}}
        usual["train"] = {"lr": 0.1, "batch_size": 1000, "dtype": "float64"}
        usual["data"] = {"disclosure_control": False}
        settings = merged(spelled_out(usual), spelled_out(settings))
        experiment, _, given = experiment_for(None, None, None, settings)
        data = prepare(experiment.data, 0, clients, getattr(torch, experiment.train.dtype))
        return ObservedRun(experiment, data, given.objects, tmp_path / str(next(counter))).run(
            rounds
        )

    return federate


@pytest.fixture
def planted():
    """Clients whose labels follow one rule, with the classes rotated by the client's group."""

    def planted(groups, sizes=40, seed=0):
        draw = np.random.default_rng(seed)
        centres, clients = draw.normal(size=(3, 8)), {}
        for i, (group, size) in enumerate(zip(groups, np.broadcast_to(sizes, len(groups)))):
            y = draw.permutation(size + 30) % 3
            x, y = centres[y] + draw.normal(size=(len(y), 8)), (y + group) % 3
            clients[f"c{i:02}"] = {"train": (x[:size], y[:size]), "test": (x[size:], y[size:])}
        return clients

    return planted


class Paper:
    """Room to work an algorithm by hand. A model is one vector: a tanh layer, then a head.

    Nothing but `run` and `agrees` touches the library.
    """

    ROUNDS, EPOCHS, LR = 3, 2, 0.3

    def __init__(self, federate):
        draw, self._federate, self.data = np.random.default_rng(0), federate, {}
        centres = draw.normal(size=(3, 6))
        # Label skew, with a class that the last client lacks, and a shift of features.
        for name, counts in {"a": (12, 5, 3), "b": (2, 9, 4), "c": (4, 0, 6)}.items():
            y = draw.permutation(np.repeat(range(3), counts))
            x = centres[y] + draw.normal(size=6) + draw.normal(size=(len(y), 6))
            self.data[name] = {"train": (x, y), "test": (x[:6] + 0.5, y[:6])}
        self.rows = [tuple(map(torch.as_tensor, own["train"])) for own in self.data.values()]
        self.net, self.start = self.model(4)
        self.head = (torch.arange(len(self.start)) >= 28).double()
        self.body = 1 - self.head

    @property
    def shares(self):
        sizes = torch.tensor([len(y) for _, y in self.rows]).double()
        return sizes / sizes.sum()

    @staticmethod
    def model(width):
        torch.manual_seed(width)
        net = nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 3)).double()
        return net, nn.utils.parameters_to_vector(net.parameters()).detach()

    @staticmethod
    def features(w, x):
        width = len(w) // 10
        return (x @ w[: 6 * width].view(width, 6).T + w[6 * width : 7 * width]).tanh()

    @staticmethod
    def answer(w, features):
        return features @ w[-3 - 3 * features.shape[1] : -3].view(3, -1).T + w[-3:]

    def scores(self, w, x):
        return self.answer(w, self.features(w, x))

    def loss(self, w, x, y):
        return cross_entropy(self.scores(w, x), y)

    @staticmethod
    def slope(loss, w, *arguments):
        w = w.detach().requires_grad_()
        return torch.autograd.grad(loss(w, *arguments), w)[0]

    def train(self, w, rows, loss=None, mask=1, epochs=EPOCHS):
        for _ in range(epochs):
            w = w - self.LR * mask * self.slope(loss or self.loss, w, *rows)
        return w

    def updates(self, w):
        return torch.stack([self.train(w, rows) - w for rows in self.rows])

    def mean(self, vectors):
        return self.shares @ torch.stack(list(vectors))

    def run(self, method, rounds=ROUNDS, **settings):
        usual = {"model": self.net, "train": {"lr": self.LR, "epochs": self.EPOCHS}}
        return self._federate(self.data, method, rounds, **usual | settings)

    def agrees(self, course, models):
        """`models` is one for all or a list, of vectors or of functions that give scores."""
        models = models if isinstance(models, list) else [models] * len(self.data)
        found = {own.member.name: own.predicted for own in course.final_models()}
        for (name, own), model in zip(self.data.items(), models, strict=True):
            x = torch.as_tensor(own["test"][0])
            scores = model(x) if callable(model) else self.scores(model, x)
            np.testing.assert_allclose(found[name], scores.softmax(1), atol=1e-6)


@pytest.fixture
def paper(federate):
    return Paper(federate)
