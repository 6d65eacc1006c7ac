"""Gradients without autograd, against autograd's."""

import pytest
import torch
from torch import nn

from unalike.core.task import Task
from unalike.methods.base.averaging import Averaging
from unalike.models.factory import ModelFactory
from unalike.training import kernels

SHAPE = (2, 9, 8)


def functional_model(model, task):
    return ModelFactory("own", task, 0, torch.float32, None, {"own": model}).functional_model(
        Averaging()
    )


def varied(outputs):
    return nn.Sequential(
        nn.ReLU(inplace=True),
        nn.Conv2d(2, 6, (3, 2), stride=(1, 2), padding=2, dilation=2, groups=2, bias=False),
        nn.Sequential(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.ReLU(), nn.Conv2d(6, 20, 2)),
        nn.Flatten(),
        nn.Linear(160, 400, bias=False),
        nn.ReLU(),
        nn.Linear(400, outputs),
    )


@pytest.mark.parametrize("task", [Task(SHAPE, 3), Task(SHAPE, None), Task(SHAPE, 2, (0.5, 4.0))])
@pytest.mark.parametrize("picked", [slice(None), slice(-2, None), slice(0, 2), slice(2, 3)])
def test_gradients_equal_autograds(task, picked):
    torch.manual_seed(0)
    made, x = functional_model(varied, task), torch.randn(7, *SHAPE)
    y = torch.randint(task.classes, (7,)) if task.classes else torch.randn(7)
    trained = list(made.module.parameters())[picked]
    ours = kernels.LayerChain(kernels.find_chain(made), trained, task).gradients(x, y)
    torch.testing.assert_close(
        ours, torch.autograd.grad(task.loss(made.module(x), y).mean(), trained)
    )


def hooked():
    net = nn.Sequential(nn.Flatten(), nn.Linear(144, 2))
    net[1].register_forward_hook(lambda layer, inputs, output: 2 * output)
    return net


def repeated():
    layer = nn.Linear(2, 2)
    return nn.Sequential(nn.Flatten(), nn.Linear(144, 2), layer, layer)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "model",
    [
        hooked,
        repeated,
        nn.Sequential(nn.Flatten(), Doubled(144, 2)),
        nn.Sequential(nn.Flatten(), nn.Linear(144, 1)),
        nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(144, 2)),
        nn.Sequential(nn.Linear(8, 1), nn.Flatten(), nn.Linear(18, 2)),
        nn.Sequential(
            nn.Conv2d(2, 1, 3, 1, 1, padding_mode="reflect"), nn.Flatten(), nn.Linear(72, 2)
        ),
    ],
)
def test_anything_else_is_left_to_autograd(model):
    assert kernels.find_chain(functional_model(model, Task(SHAPE, 2))) is None
