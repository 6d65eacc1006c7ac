"""Channels-last and oneDNN against torch's defaults."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from unalike.config.reading import experiment_from
from unalike.core.task import Task
from unalike.engine.plan import make_plan
from unalike.training import kernels


class Tutorial(nn.Module):
    """As users write them: `view` after a convolution, and a weight that is used twice."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 8, 3)
        self.wide, self.out = nn.Linear(200, 400), nn.Linear(200, 3)

    def forward(self, x):
        x = functional.max_pool2d(self.conv(x).tanh(), 2).view(-1, 200)
        return self.out(functional.linear(self.wide(x).relu_(), self.wide.weight.t()))


class Strided(nn.Module):
    """It reads memory by position, so channels-last would change its answer."""

    def __init__(self):
        super().__init__()
        self.conv, self.out = nn.Conv2d(2, 2, 3), nn.Linear(200, 3)

    def forward(self, x):
        return self.out(self.conv(x).as_strided((len(x), 200), (200, 1)))


@pytest.mark.parametrize(
    ("model", "channels_last"), [("cnn-5", True), (Tutorial, True), (Strided, False)]
)
@pytest.mark.parametrize(
    ("method", "clip"),
    [("scaffold", None), ("fedavg", None), ({"name": "pfedes", "form": "enhance"}, 0.2)],
)
def test_tuned_modules_train_as_plain_ones(
    go, clouds, monkeypatch, model, channels_last, method, clip
):
    data, tuned, tune = clouds((21, 9), (2, 12, 12)), [], kernels.tune
    settings = {"model": model, "method": method}
    settings["train"] = {"lr": 0.02, "batch_size": 10, "clip": clip}
    monkeypatch.setattr(
        kernels,
        "tune",
        lambda functional_model: (tune(functional_model), tuned.append(functional_model)),
    )
    fast = go(data, **settings)
    assert tuned[0].channels_last == channels_last
    monkeypatch.setattr(kernels, "tune", lambda functional_model: None)
    torch.testing.assert_close(fast.weights("c0"), go(data, **settings).weights("c0"))


@pytest.mark.skipif(not kernels.has_onednn(), reason="this processor has no oneDNN product")
def test_onednn_layers_have_first_and_second_derivatives():
    experiment = experiment_from({"model": {"name": "mlp-300"}, "method": {"name": "fedavg"}})
    x, found = torch.randn(5, 300).requires_grad_(), []
    for tuned in (True, False):
        net = make_plan(experiment, Task((300,), 2), {}, tuned).functional_model("mlp-300").module
        assert ("forward" in vars(net.body.fc1)) == tuned
        (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
        found.append([slope, *torch.autograd.grad(slope.square().sum(), list(net.parameters()))])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("model", ["mlp", "cnn-5"])
def test_mixed_precision_is_close_to_float32_and_stores_float32(go, clouds, model):
    data = clouds(shape=(1, 8, 8), held_out=0)
    mixed, full = (go(data, model=model, engine={"mixed_precision": on}) for on in (True, False))
    assert mixed.digests != full.digests
    torch.testing.assert_close(mixed.weights("c0"), full.weights("c0"), atol=5e-3, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("model", ["mlp", "lenet"])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_gpu_trains_as_the_processor_does(go, clouds, model, workers):
    data, method = clouds(shape=(1, 8, 8)), {"name": "ditto", "correction": "spc"}
    settings = {"model": model, "method": method, "train": {"dtype": "float64", "clip": 1.0}}
    gpu, cpu = (
        go(data, engine={"device": d}, workers=workers, **settings) for d in ("cuda", "cpu")
    )
    torch.testing.assert_close(gpu.weights("c0"), cpu.weights("c0"))


class Flat(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(len(x), -1))


def test_a_dense_model_may_view_what_a_convolution_gives_it(go, clouds):
    method = {"name": "pfedes", "form": "enhance"}
    run = go(clouds(shape=(3, 4, 4)), model=Flat(48, 3), method=method)
    assert run.summary["weighted"] > 0.9
