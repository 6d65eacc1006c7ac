"""DP-SGD: its arithmetic, its noise, its bill, and what it refuses."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

from unalike.aggregation.privacy import BudgetExhausted, PrivacyBudget
from unalike.config.experiment import MethodSettings, TrainSettings
from unalike.core.client import Client
from unalike.core.errors import InputError
from unalike.core.parts import EVERYTHING, HEAD
from unalike.core.phase import Phase, Steer, task_loss
from unalike.core.task import Task
from unalike.engine.plan import make_method
from unalike.methods.base.averaging import Averaging
from unalike.models.factory import ModelFactory
from unalike.training import kernels
from unalike.training.fit_job import TrainContext
from unalike.training.private import dp_sgd as private
from unalike.training.private.dp_sgd import (
    PrivacyPlan,
    PrivateTrainer,
    SealedClient,
    Unaccounted,
    rehearse,
)
from unalike.training.private.gradients import RowGradients

TABLE, IMAGES = Task((6,), 3), Task((3, 8, 8), 3)
AVERAGING = Averaging()


def context_of(model="mlp", task=TABLE, method=AVERAGING, **train):
    name, objects = (model, {}) if isinstance(model, str) else ("own", {"own": model})
    functional_model = ModelFactory(name, task, 0, torch.float32, None, objects).functional_model(
        method
    )
    kernels.tune(functional_model)
    return TrainContext(
        functional_model, TrainSettings(**{"lr": 1.0} | train), torch.device("cpu"), False
    )


def rows_of(task, count):
    draw = torch.Generator().manual_seed(0)
    x = torch.randn(count, *task.shape, generator=draw)
    return x, torch.arange(count) % task.classes if task.classes else x.flatten(1)[:, 0]


@pytest.fixture
def seated(tmp_path):
    """A sealed client. With `told`, that is its noised row count."""
    numbers = itertools.count()

    def seated(context, x, y, told=None, clip=0.5, passes=(None,), path=None):
        budget = PrivacyBudget.open(path or tmp_path / f"{next(numbers)}.json", 1.0, 1e-5)
        if told is not None:
            budget.once("rows", private.Release(1, 1, 0), lambda: told)
        trainer = PrivateTrainer(context, x, y, budget, PrivacyPlan(1.0, 1e-5, clip, 2, passes))
        task, layout = context.functional_model.task, context.functional_model.layout
        return SealedClient.of(Client("a", task, layout, x, y, {}, (0,), None), trainer)

    return seated


@pytest.fixture
def quiet(monkeypatch):
    monkeypatch.setattr(private, "gaussian", lambda shape, std: torch.zeros(shape).double())


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).double()


def moved(client, phase=None):
    before = flat(client.weights.values())
    client.fit(phase or Phase())
    return before - flat(client.weights.values())


class Scaled(nn.Module):
    """Opacus has no formula for its own parameter."""

    def __init__(self):
        super().__init__()
        self.scale, self.out = nn.Parameter(torch.ones(6)), nn.Linear(6, 3)

    def forward(self, x):
        return self.out(x * self.scale)


def pictorial():
    convolutions = nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(inplace=True), nn.Conv2d(4, 2, 3)
    return nn.Sequential(*convolutions, nn.GroupNorm(1, 2), nn.Flatten(), nn.Linear(72, 3))


def repeated():
    layer = nn.Linear(6, 6)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(6, 3))


@pytest.mark.parametrize(
    ("build", "task"), [(pictorial, IMAGES), (repeated, TABLE), (Scaled, TABLE)]
)
def test_without_noise_a_step_is_the_mean_of_clipped_row_gradients(seated, quiet, build, task):
    torch.manual_seed(0)
    net, (x, y) = build(), rows_of(task, 7)
    context = context_of(copy.deepcopy(net), task)
    losses = (nn.functional.cross_entropy(net(x[[i]]), y[[i]]) for i in range(7))
    rows = torch.stack([flat(torch.autograd.grad(loss, net.parameters())) for loss in losses])
    clip = float(rows.norm(dim=1).median())
    expected = (rows * (clip / rows.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0) / 10
    client = seated(context, x, y, told=10, clip=clip)
    torch.testing.assert_close(moved(client), expected, atol=1e-5, rtol=1e-4)
    assert not any(layer._forward_hooks for layer in context.functional_model.module.modules())


class Touchy(nn.Module):
    def forward(self, x):
        assert not (x == 7).any()
        return x


@pytest.mark.parametrize(("value", "reach"), [(1e4, 0.5), (1e30, 0.5), (math.inf, 0), (7, 0)])
def test_one_extreme_row_moves_the_sum_by_the_clip_at_most(seated, value, reach):
    task = Task((6,), None)
    context, (x, y) = context_of(nn.Sequential(Touchy(), nn.Linear(6, 1)), task), rows_of(task, 6)
    x[2] = value
    gradients, others = RowGradients(context, seated(context, x, y, 6), Phase()), [0, 1, 3, 4, 5]
    added, without = (flat(gradients.clipped_sum(x[i], y[i], 0.5)) for i in (slice(6), others))
    assert without.norm() > 0.1
    assert (added - without).norm() <= reach + 1e-6


@pytest.mark.parametrize("count", [0, 5])
def test_the_noise_in_an_update_is_that_which_was_paid_for(seated, tmp_path, count):
    task = Task((4000,), 5)
    context, path = context_of("linear", task, steps=4, batch_size=8), tmp_path / "purse.json"
    update = moved(seated(context, *rows_of(task, count), told=80, path=path))
    ((noise, rate, steps),) = PrivacyBudget.open(path, 1, 1e-5).releases
    assert (rate, steps) == (0.1, 4)
    assert float(update.std()) == pytest.approx(noise * 0.5 * math.sqrt(steps) / 8, rel=0.04)


def test_batches_are_poisson_samples_at_the_rate_that_was_paid_for(seated):
    sizes = []

    def loss(net, batch):
        sizes.append(len(batch.y))
        return task_loss(net, batch)

    context = context_of("linear", steps=40, batch_size=20)
    seated(context, *rows_of(TABLE, 400), told=200).fit(Phase(loss=loss))
    assert abs(sum(sizes) - 1600) < 7 * 38 and len(set(sizes)) > 3


def test_steps_are_paid_for_before_they_run_and_the_plan_uses_the_budget(seated, tmp_path):
    context, path, seen = context_of("linear", batch_size=500), tmp_path / "purse.json", []

    def fresh():
        return seated(context, *rows_of(TABLE, 750), passes=(None, 2), path=path)

    def killed(net, batch):
        if len(batch.y) == 1:  # The made-up row, which is free.
            return task_loss(net, batch)
        seen.append(PrivacyBudget.open(path, 1, 1e-5).releases[-1].count)
        raise KeyboardInterrupt

    first = fresh()
    assert torch.equal(first.log_counts, fresh().log_counts)
    assert (first.log_counts.exp() - 275).abs().max() < 175
    with pytest.raises(KeyboardInterrupt):
        first.fit(Phase(loss=killed, epochs=3))
    assert seen == [6]
    second = fresh()
    assert second.trainer.rows == first.trainer.rows and second.trainer.affords_round()
    assert [second.fit(Phase(epochs=epochs)).steps for epochs in (None, 2)] == [2, 4]
    assert (
        0.99 < PrivacyBudget.open(path, 1, 1e-5).spent <= 1 and not fresh().trainer.affords_round()
    )
    with pytest.raises(BudgetExhausted):
        fresh().fit(Phase(loss=killed))


def test_the_row_count_is_noised(seated):
    context = context_of("linear")
    assert len({seated(context, *rows_of(TABLE, 300)).trainer.rows for _ in range(7)}) > 1
    assert seated(context, *rows_of(TABLE, 3), told=-9).trainer.rows == 1


def test_steers_sums_and_effort_work_as_ever(seated, quiet):
    client = seated(context_of(steps=5), *rows_of(TABLE, 9), told=9)
    client.effort, bias, old = 0.5, "head.bias", dict(client.weights)
    watched, steer = frozenset([bias]), Steer(shift={bias: torch.ones(3)})
    fitted = client.fit(Phase(HEAD, steers=(steer,), raw=watched, steered=watched))
    assert fitted.steps == 3
    torch.testing.assert_close(fitted.steered[bias], fitted.raw[bias] + 3)
    torch.testing.assert_close(old[bias] - client.weights[bias], fitted.steered[bias])
    assert {n for n in old if client.weights[n] is not old[n]} == {bias, "head.weight"}


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(()))

    def forward(self, x):
        self.last = x.detach().mean() + torch.rand(len(x)).sum()
        return x


def test_rows_leave_no_trace_in_buffers_given_tensors_or_generators(seated):
    def loss(net, batch):
        batch.given["note"] += batch.x.sum()
        return task_loss(net, batch)

    client = seated(
        context_of(nn.Sequential(Remembering(), nn.Linear(6, 3))), *rows_of(TABLE, 9), 9
    )
    last, state = client.weights["0.last"].clone(), torch.get_rng_state()
    assert client.fit(Phase(loss=loss, given={"note": torch.zeros(())})).given["note"] == 0
    assert client.weights["0.last"] == last and torch.equal(torch.get_rng_state(), state)


def test_public_rows_are_free(seated, tmp_path):
    client = seated(context_of(), *rows_of(TABLE, 9), told=9, path=tmp_path / "purse.json")
    client.public = torch.ones(4, 6)
    assert moved(client, Phase(rows=client.public_rows)).any()
    assert client.compute(rows=client.public_rows).shape == (4,)
    assert PrivacyBudget.open(tmp_path / "purse.json", 1, 1e-5).spent == 0


USES = [
    lambda c: len(c.y),
    lambda c: c.x[0],
    lambda c: c.x.shape,
    lambda c: c.y == 1,
    lambda c: torch.cat([c.x, c.x]),
    lambda c: torch.ones(3) * c.y,
    lambda c: np.asarray(c.x),
    lambda c: c.compute(),
    lambda c: c.compute(rows=(c.x, c.y)),
    lambda c: c.fit(Phase(rows=(c.x, c.y))),
    lambda c: c.fit(Phase(extra=torch.ones(9))),
    lambda c: c.fit(Phase(step=lambda step: step.weights)),
]


def rehearsed(context, method=AVERAGING):
    message = {"model": context.functional_model.layout.take(getattr(method, "shared", EVERYTHING))}
    return rehearse(method, context, lambda: [("train", message)], None)


@pytest.mark.parametrize("use", USES)
def test_any_other_use_of_the_rows_is_refused_even_if_it_waits_for_round_two(seated, use):
    class Peeking(Averaging):
        def client(self, op, client, message):
            if client.state:
                use(client)
            client.keep(HEAD)

    context = context_of("linear")
    with pytest.raises(Unaccounted):
        use(seated(context, *rows_of(TABLE, 9), told=9))
    with pytest.raises(InputError, match=r"^it .*noised.*Use a method"):
        rehearsed(context, Peeking())


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0) if self.training else x


def around(*layers):
    return nn.Sequential(nn.Linear(6, 6), *layers, nn.Linear(6, 3))


@pytest.mark.parametrize(
    ("model", "loss", "words"),
    [
        ("mlp-bn", task_loss, "BatchNorm1d"),
        (around(nn.BatchNorm1d(6, affine=False)), task_loss, "BatchNorm1d"),
        (around(Centred(), nn.Dropout()), task_loss, "has alone"),
        ("mlp", lambda net, batch: task_loss(net, batch) / len(batch.y), "has alone"),
        (Scaled, lambda net, batch: task_loss(net, batch).softmax(0) ** 2, "has alone"),
        ("mlp", lambda net, batch: task_loss(net, batch) + net.head.weight.norm(), "has alone"),
        ("mlp", lambda net, batch: net(batch.x.repeat(2, 1)).sum(1), "first axis"),
    ],
)
def test_models_and_losses_that_mix_rows_are_refused(model, loss, words):
    with pytest.raises(InputError, match=words):
        rehearsed(context_of(model), Averaging(phases=[Phase(loss=loss)]))


def test_dropout_is_allowed():
    assert rehearsed(context_of(around(nn.Dropout()))) == (None,)


PASSES = {"fedrep": (5, None), "ditto": (None, None)}


@pytest.mark.parametrize("name", ["fedavg", "fedprox", "fedper", "fedrep", "ditto", "pfedes"])
@pytest.mark.parametrize(
    ("model", "task"),
    [
        ("mlp", TABLE),
        ("mlp", Task((6,), None)),
        pytest.param("cnn", Task((3, 16, 16), 3), marks=pytest.mark.slow),
    ],
)
def test_the_usual_methods_run_as_rehearsed(seated, name, model, task):
    method, _ = make_method(MethodSettings(name=name), {})
    context = context_of(model, task, method, lr=0.01)
    passes = rehearsed(context, method)
    assert passes == PASSES.get(name, (None,))
    client = seated(context, *rows_of(task, 4), told=4, passes=passes)
    reply = method.client("train", client, {"model": client.layout.take(method.shared)})
    assert all(update.isfinite().all() and update.any() for update in reply["update"].values())
    assert [fit.steps for fit in client.fits] == [epochs or 1 for epochs in passes]


@pytest.mark.parametrize("sound_passes", [0, 2])
def test_a_fault_of_the_device_stops_training(seated, tmp_path, sound_passes):
    context, path = context_of(nn.Linear(6, 3), batch_size=1000, epochs=3), tmp_path / "purse.json"
    client, passes = seated(context, *rows_of(TABLE, 8), told=8, path=path), itertools.count()

    def fail(*_):
        if next(passes) >= sound_passes:
            raise RuntimeError("no kernel image is available")

    context.functional_model.module.register_forward_pre_hook(fail)
    before = path.read_bytes()
    with pytest.raises(InputError, match="no kernel image"):
        client.fit(Phase())
    assert (path.read_bytes() == before) == (sound_passes == 0)


def test_a_layer_that_moves_its_weights_gets_the_stepped_ones(seated, quiet):
    def move(layer, inputs):
        with torch.no_grad():
            layer.weight.set_(layer.weight.clone())

    found = []
    for moves in (False, True):
        context = context_of("linear", batch_size=1000, epochs=3)
        if moves:
            context.functional_model.module.head.register_forward_pre_hook(move)
        found.append(moved(seated(context, *rows_of(TABLE, 8), told=8)))
    torch.testing.assert_close(*found)
