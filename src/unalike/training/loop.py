"""Train one client, batch after batch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from unalike.core.messages import Tensors
from unalike.core.phase import Batch, Fitted
from unalike.core.seeds import derive
from unalike.experiment.schema import TrainSettings
from unalike.models.blueprint import Blueprint
from unalike.training.descent import Descent
from unalike.training.lesson import Lesson


def fit(lesson: Lesson, blueprint: Blueprint, train: TrainSettings, device: torch.device) -> Fitted:
    client, phase = lesson.client, lesson.phase
    parameters = {n: blueprint.placed(client.weights[n], device, True) for n in lesson.trained}
    descent = Descent(train, phase, parameters, stacked=False)
    if not parameters or not lesson.order.size:
        return Fitted(0, descent.lr, {}, {})
    # The leaves share memory with `parameters`, which Descent can then change with autograd on.
    leaves = {name: parameter.detach().requires_grad_() for name, parameter in parameters.items()}
    blueprint.lend(client.weights, device)
    blueprint.bind(leaves)
    if len(client.y) == 1 and blueprint.normalises_batches:
        blueprint.evaluate()
    else:
        blueprint.train(lesson.moving)
    _seed(device, derive(*client.key, len(client.fits)))
    x, y = client.x.to(device), client.y.to(device)
    given = {name: tensor.to(device) for name, tensor in phase.given.items()}
    inputs, steps = list(leaves.values()), 0
    with torch.enable_grad():
        for rows in _batches(lesson, train.batch_size, blueprint.normalises_batches, device):
            batch = Batch(x.index_select(0, rows), y.index_select(0, rows), given, client.task)
            with blueprint.scope():
                loss = phase.loss(blueprint.module, batch).mean()
            descent.step(torch.autograd.grad(loss, inputs, materialize_grads=True))
            steps += 1
    client.load(_home({name: blueprint.bound(name).detach() for name in lesson.moving}))
    return Fitted(steps, descent.lr, _home(descent.raw), _home(descent.steered))


def _batches(lesson: Lesson, size: int, in_pairs: bool, device: torch.device) -> Iterator[Tensor]:
    for order in torch.from_numpy(lesson.order).to(device):
        batches = order.split(size)
        # BatchNorm cannot normalise one row, so a lone last row joins the batch before it.
        if in_pairs and len(batches) > 1 and len(batches[-1]) == 1:
            batches = (*batches[:-2], order[-size - 1 :])
        yield from batches


def _seed(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)


def _home(tensors: Tensors) -> Tensors:
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
