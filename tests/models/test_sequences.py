"""The models of windows and of modalities, and federations of them."""

import numpy as np
import polars as pl
import pytest
import torch

import unalike
from unalike.core.errors import InputError
from unalike.core.forms.form import DataForm
from unalike.core.task import Task
from unalike.models.architectures import sequences
from unalike.models.architectures.dense import ModelRequest

MODELS = ["cnn-1d", "gru", "transformer"]
WINDOWS = {"target": "fast", "time": "t", "windows": {"length": 8}}
SENSORS = {"modalities": {"channels": {"first": ["p"], "second": ["q"]}}}


def waves(seed, rows=640):
    """Only the order of the values tells the classes apart."""
    draw, t = np.random.default_rng(seed), np.arange(rows)
    fast = t // 16 % 2
    p, q = (np.sin(t * (0.6 + 1.8 * fast) + draw.uniform(0, 7)) for _ in "pq")
    return pl.DataFrame({"t": t, "p": p, "q": 300 + 20 * q, "fast": fast})


def fusion(shape):
    task = Task(shape, 3, form=DataForm(kind="modalities", facts={"sizes": [2, 1]}))
    return sequences.build_fusion(ModelRequest("fusion", task, shape, 3, None))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("steps", "hidden"), [(2, None), (37, [6, 5]), (64, None)])
def test_every_step_of_a_window_reaches_the_output(name, steps, hidden):
    torch.manual_seed(0)
    x = torch.randn(4, 3, steps, requires_grad=True)
    output = sequences.build(ModelRequest(name, Task((3, steps), 5), (3, steps), 5, hidden))(x)
    assert output.shape == (4, 5)
    output.square().sum().backward()
    assert x.grad.abs().sum((0, 1)).all()


@pytest.mark.parametrize("steps", [(), (8,)])
def test_fusion_is_the_mean_of_the_modalities_held_and_trains_no_other(steps):
    torch.manual_seed(0)
    model, values = fusion((5, *steps)), torch.randn(4, 3, *steps)

    def output(*marks):
        held = torch.stack([torch.full((4, *steps), float(mark)) for mark in marks], dim=1)
        return model(torch.cat([values, held], dim=1))

    torch.testing.assert_close(output(1, 1), (output(1, 0) + output(0, 1)) / 2)
    torch.testing.assert_close(output(0, 0), model.head.bias.expand(4, 3))
    output(1, 0).square().sum().backward()
    moved = [any(p.grad.any() for p in own.parameters()) for own in model.body.fusion.extractors]
    assert moved == [True, False]


@pytest.mark.parametrize(
    ("model", "message"), [("gru", "Set data.windows"), ("fusion", "Set data.modalities")]
)
def test_a_model_refuses_rows_of_another_form(go, clouds, model, message):
    with pytest.raises(InputError, match=message):
        go(clouds(), model=model)


def test_three_architectures_learn_in_one_federation_and_send_only_the_extractor(go, traffic):
    frames = {name: waves(seed) for seed, name in enumerate("abc")}
    train, engine = {"lr": 0.01, "optimizer": "adam", "batch_size": 8}, {"executor": "inline"}
    run = go(frames, data=WINDOWS, model=MODELS, method="pfedes", train=train, engine=engine)
    assert [client["model"] for client in run.clients.values()] == MODELS
    assert run.summary["worst"] > 0.95
    sent = {name for *_, up in traffic for name in up["update"]}
    assert {name.split(".")[0] for name in sent} == {"extractor", "aligner"}
    assert "extractor.0.body.conv1.weight" in sent
    predicted = unalike.predict(run.path, waves(9, 64), "b")["prediction"].cast(int)
    assert (predicted[7::8] == waves(9, 64)["fast"][7::8]).all()


def test_a_clients_head_reads_a_modality_that_it_never_held(go):
    frames = {"a": waves(0).drop("q"), "b": waves(1).drop("p"), "c": waves(2)}
    train = {"lr": 0.01, "optimizer": "adam", "batch_size": 8}
    run = go(frames, data=WINDOWS | SENSORS, model="fusion", method="fedper", train=train, rounds=6)
    new = waves(9, 320)
    predicted = unalike.predict(run.path, new.drop("p"), "a")["prediction"].cast(int)
    assert (predicted[7::8] == new["fast"][7::8]).mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_learns_a_rhythm_alone(go, name):
    train = {"lr": 0.01, "optimizer": "adam", "batch_size": 8}
    frames = {"a": waves(0), "b": waves(1)}
    run = go(frames, data=WINDOWS, model=name, method="alone", train=train, rounds=12)
    assert run.summary["worst"] > 0.9
