"""Train one client, batch after batch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from unalike.core.messages import Tensors
from unalike.core.phase import Batch, Fitted, Step
from unalike.core.seeds import derive
from unalike.models import generators
from unalike.training.chain import Chain
from unalike.training.descent import Descent
from unalike.training.lesson import Lesson
from unalike.training.rig import Rig

_VALUES_A_GATHER = 1 << 18


def fit(lesson: Lesson, rig: Rig) -> Fitted:
    client, phase, blueprint, device = lesson.client, lesson.phase, rig.blueprint, rig.device
    parameters = {n: blueprint.placed(client.weights[n], device, True) for n in lesson.trained}
    descent = Descent(rig.train, phase, parameters, stacked=False)
    if not parameters or not lesson.batches.size:
        return Fitted(0, descent.lr, rig.train.momentum, {}, {}, phase.given)
    blueprint.lend(client.weights, device)
    seed = derive(*client.key, len(client.fits))
    generators.seed(seed, blueprint.own_code)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
    given = {name: tensor.to(device) for name, tensor in phase.given.items()}
    gradients: Callable[..., Any]
    if layers := rig.chain(phase):
        blueprint.bind(parameters)
        gradients = Chain(layers, list(parameters.values()), client.task).gradients
    else:
        gradients = _by_autograd(lesson, rig, parameters, given, descent.lr)
    with torch.set_grad_enabled(phase.step is not None):
        for batch in _batches(lesson, device):
            descent.step(gradients(*batch))
    blueprint.bind({name: parameter.detach() for name, parameter in parameters.items()})
    client.load(_home({name: blueprint.bound(name).detach() for name in lesson.moving}))
    returned = map(_home, (descent.raw, descent.steered, given))
    return Fitted(len(lesson.batches), descent.lr, rig.train.momentum, *returned)


def _by_autograd(
    lesson: Lesson, rig: Rig, parameters: Tensors, given: Tensors, lr: float
) -> Callable[..., Any]:
    blueprint, phase, moving = rig.blueprint, lesson.phase, lesson.moving

    def bound(leaves: Tensors) -> list[Tensor]:
        blueprint.bind(leaves)
        return [leaf.requires_grad_() for leaf in leaves.values()]

    def slopes(leaves: list[Tensor], batch: Batch) -> Sequence[Tensor]:
        # One row has no spread, so norm layers then use their running statistics.
        blueprint.train(moving if batch.y.shape[0] > 1 else ())
        with torch.enable_grad(), rig.forward():
            mean = phase.loss(blueprint.module, batch).mean()
        return torch.autograd.grad(mean, leaves, materialize_grads=True)

    def gradient_at(weights: Tensors, batch: Batch) -> Tensors:
        leaves = bound({name: weights[name].detach() for name in parameters})
        return dict(zip(parameters, slopes(leaves, batch)))

    # The very tensors that Descent steps, since a module may move them to other memory: cuDNN's
    # recurrent layers do, and so does a constraint that assigns to `weight.data`.
    own = bound(parameters) if phase.step is None else []

    def gradients(x: Tensor, y: Tensor, *extra: Tensor) -> Sequence[Tensor]:
        batch = Batch(x, y, given, blueprint.task, *extra)
        if phase.step is None:
            return slopes(own, batch)
        found = phase.step(Step(parameters, batch, lr, gradient_at))
        return [found[name] for name in parameters]

    return gradients


def _batches(lesson: Lesson, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
    """Gathered many at a time: between large products, even a small call misses every cache."""
    columns = lesson.columns
    count = max(_VALUES_A_GATHER // (lesson.batches.shape[1] * columns[0][0].numel()), 1)
    for start in range(0, len(lesson.batches), count):
        lines = lesson.batches[start : start + count]
        rows, sizes = torch.from_numpy(lines[lines >= 0]), (lines >= 0).sum(1).tolist()
        yield from zip(*(v.index_select(0, rows).to(device).split(sizes) for v in columns))


def _home(tensors: Tensors) -> Tensors:
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
