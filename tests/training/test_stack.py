"""The stack against the loop."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from unalike.training import stack

SIZES = (70, 33, 32, 17, 9, 1, 64, 5)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.inner = nn.Linear(6, 3), nn.Linear(6, 6)
        self.norm, self.gain = nn.LayerNorm(6), nn.Parameter(torch.tensor(1.0))
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        x = x.view(x.size(0), -1)
        return self.out(self.norm(x + self.gain * self.inner(x).relu_())).log_softmax(1)


class Centring(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.abs().max() < 4 else x / 2)


class Padded(nn.Linear):
    def forward(self, x):
        return nn.functional.embedding(x.abs().long() % 3, self.weight, padding_idx=0).sum(1)


class Jittering(nn.Linear):
    def forward(self, x):
        return super().forward(x + self.training * np.random.rand() * random.random())


@pytest.fixture
def stacked(monkeypatch):
    """The sizes of the stacks that trained, and that predicted."""
    sizes, fit, outputs = {"fit": [], "outputs": []}, stack.fit, stack.outputs

    def fitting(jobs, *rest):
        fits = fit(jobs, *rest)
        sizes["fit"].append(len(jobs))
        return fits

    def predicting(functional_model, weights, *rest):
        scores = outputs(functional_model, weights, *rest)
        sizes["outputs"].append(len(weights))
        return scores

    monkeypatch.setattr(stack, "fit", fitting)
    monkeypatch.setattr(stack, "outputs", predicting)
    return sizes


def assert_as_the_loop(go, data, **settings):
    settings["train"] = {"batch_size": 16, "epochs": 2, "dtype": "float64"} | settings.get(
        "train", {}
    )
    fast, plain = (go(data, engine={"stack": on}, **settings) for on in (True, False))
    for client in data:
        torch.testing.assert_close(fast.weights(client), plain.weights(client), atol=1e-8, rtol=0)
    for ours, theirs in zip(fast.lines(), plain.lines(), strict=True):
        assert ours["validation"] == pytest.approx(theirs["validation"])


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "alone", "train": {"clip": 0.3}},
        {"method": "fedprox", "train": {"momentum": 0.9, "weight_decay": 0.01}},
        {"method": {"name": "fedrep", "correction": "spc"}, "schedule": {"fraction": 0.7}},
        {
            "method": {"name": "ditto", "correction": "spc"},
            "train": {"optimizer": "adam", "lr": 0.01},
        },
        {"method": "fedbabu", "train": {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.1}},
        {"method": {"name": "pfedes", "correction": "spc"}, "model": ["linear", "mlp"]},
        {"method": {"name": "pfedes", "form": "enhance"}, "model": ["linear", "mlp"]},
        {"method": "fedper", "model": Residual},
    ],
)
def test_a_stack_trains_and_scores_as_the_loop_does(go, clouds, stacked, settings):
    assert_as_the_loop(go, clouds(SIZES), **settings)
    assert len(stacked["fit"]) >= 3 and min(stacked["fit"]) >= 4
    assert len(stacked["outputs"]) >= 3


@pytest.mark.parametrize(
    "model",
    [
        lambda: Centring(6, 3),
        lambda: Branching(6, 3),
        lambda: Padded(3, 3),
        lambda: Jittering(6, 3),
        lambda: nn.Sequential(nn.Dropout(0.5), nn.Linear(6, 3)),
        lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)),
        "mlp-300-300",
    ],
)
def test_what_cannot_stack_goes_to_the_loop(go, clouds, stacked, model):
    assert_as_the_loop(go, clouds(SIZES), model=model)
    assert stacked == {"fit": [], "outputs": []}
