import pytest
import torch

from unalike.config.experiment import TrainSettings
from unalike.core.phase import Phase, Steer
from unalike.training.optimizer import Optimizer

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


@pytest.mark.parametrize("clip", [None, 1.5])
@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize(
    ("name", "options"), [("sgd", {}), ("sgd", {"momentum": 0.9}), ("adam", {}), ("adamw", {})]
)
def test_steps_equal_torchs_own(name, options, decay, clip):
    torch.manual_seed(0)
    ours = {"a": torch.randn(3, 2), "b": torch.randn(())}
    theirs = [torch.nn.Parameter(tensor.clone()) for tensor in ours.values()]
    train = TrainSettings(optimizer=name, lr=0.05, weight_decay=decay, clip=clip, **options)
    optimizer = Optimizer(train, Phase(), ours, stacked=False)
    torchs = OPTIMIZERS[name](theirs, lr=0.05, weight_decay=decay, **options)
    for step in range(8):
        gradients = [torch.randn_like(tensor) * step / 3 for tensor in ours.values()]
        optimizer.step(gradients)
        for parameter, gradient in zip(theirs, gradients):
            parameter.grad = gradient
        if clip:
            torch.nn.utils.clip_grad_norm_(theirs, clip)
        torchs.step()
    torch.testing.assert_close(list(ours.values()), theirs)


def test_steers_add_up_and_sums_are_taken_on_either_side_of_them():
    one, names = torch.ones(1), frozenset("w")
    steers = (
        Steer(shift={"w": 10 * one}, anchor={"w": 0 * one}, pull=1.0),
        Steer(shift={"w": 20 * one}, anchor={"w": 5 * one}, pull=3.0),
    )
    weights, phase = {"w": 2 * one}, Phase(steers=steers, raw=names, steered=names)
    optimizer = Optimizer(TrainSettings(lr=0.5), phase, weights, stacked=False)
    optimizer.step([7 * one])
    steered = 7 + 10 + 20 + 1 * (2 - 0) + 3 * (2 - 5)
    assert (optimizer.raw["w"], optimizer.steered["w"]) == (7, steered)
    assert weights["w"] == 2 - 0.5 * steered
