"""Train one client, batch after batch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from unalike.core.messages import Tensors
from unalike.core.phase import Batch, Fitted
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
        return Fitted(0, descent.lr, {}, {})
    blueprint.lend(client.weights, device)
    seed = derive(*client.key, len(client.fits))
    generators.seed(seed, blueprint.own_code)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
    gradients: Callable[..., Any]
    if layers := rig.chain(phase):
        blueprint.bind(parameters)
        gradients = Chain(layers, list(parameters.values()), client.task).gradients
    else:
        gradients = _by_autograd(lesson, rig, parameters)
    for x, y in _batches(lesson, device):
        descent.step(gradients(x, y))
    client.load(_home({name: blueprint.bound(name).detach() for name in lesson.moving}))
    return Fitted(len(lesson.batches), descent.lr, _home(descent.raw), _home(descent.steered))


def _by_autograd(lesson: Lesson, rig: Rig, parameters: Tensors) -> Callable[..., Any]:
    blueprint, loss, moving = rig.blueprint, lesson.phase.loss, lesson.moving
    given = {name: tensor.to(rig.device) for name, tensor in lesson.phase.given.items()}
    # The leaves share memory with `parameters`, which Descent can then change with autograd on.
    leaves = [parameter.detach().requires_grad_() for parameter in parameters.values()]
    blueprint.bind(dict(zip(parameters, leaves)))

    def gradients(x: Tensor, y: Tensor) -> Sequence[Tensor]:
        # One row has no spread, so norm layers then use their running statistics.
        blueprint.train(moving if y.shape[0] > 1 else ())
        with torch.enable_grad(), rig.forward():
            mean = loss(blueprint.module, Batch(x, y, given, blueprint.task)).mean()
        return torch.autograd.grad(mean, leaves, materialize_grads=True)

    return gradients


def _batches(lesson: Lesson, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Gathered many at a time: between large products, even a small call misses every cache."""
    x, y = lesson.client.x, lesson.client.y
    count = max(_VALUES_A_GATHER // (lesson.batches.shape[1] * x[0].numel()), 1)
    for start in range(0, len(lesson.batches), count):
        lines = lesson.batches[start : start + count]
        rows, sizes = torch.from_numpy(lines[lines >= 0]), (lines >= 0).sum(1).tolist()
        yield from zip(*(v.index_select(0, rows).to(device).split(sizes) for v in (x, y)))


def _home(tensors: Tensors) -> Tensors:
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
