"""Train one client, batch after batch."""

import torch

from unalike.core.messages import Tensors
from unalike.core.phase import Batch, Fitted
from unalike.core.seeds import derive
from unalike.training import onednn
from unalike.training.descent import Descent
from unalike.training.lesson import Lesson
from unalike.training.rig import Rig

_MOST_ROWS_TO_FACTOR = 128


def fit(lesson: Lesson, rig: Rig) -> Fitted:
    client, phase, blueprint, device = lesson.client, lesson.phase, rig.blueprint, rig.device
    parameters = {n: blueprint.placed(client.weights[n], device, True) for n in lesson.trained}
    descent = Descent(rig.train, phase, parameters, stacked=False)
    if not parameters or not lesson.batches.size:
        return Fitted(0, descent.lr, {}, {})
    # The leaves share memory with `parameters`, which Descent can then change with autograd on.
    leaves = {name: parameter.detach().requires_grad_() for name, parameter in parameters.items()}
    blueprint.lend(client.weights, device)
    blueprint.bind(leaves)
    _seed(device, derive(*client.key, len(client.fits)))
    x, y = client.x.to(device), client.y.to(device)
    given = {name: tensor.to(device) for name, tensor in phase.given.items()}
    inputs, moving = list(leaves.values()), lesson.moving
    factored = {
        id(leaf)
        for leaf, plain in zip(inputs, descent.plain)
        if plain and leaf.dim() == 2 and lesson.batches.shape[1] <= _MOST_ROWS_TO_FACTOR
    }
    sizes = (lesson.batches >= 0).sum(1).tolist()
    with torch.enable_grad():
        for line, size in zip(torch.from_numpy(lesson.batches).to(device), sizes):
            # One row has no spread, so norm layers then use their running statistics.
            blueprint.train(moving if size > 1 else ())
            rows = line[:size]
            batch = Batch(x.index_select(0, rows), y.index_select(0, rows), given, client.task)
            with rig.forward():
                loss = phase.loss(blueprint.module, batch).mean()
            descent.step(onednn.gradients(loss, inputs, factored))
    client.load(_home({name: blueprint.bound(name).detach() for name in moving}))
    return Fitted(len(sizes), descent.lr, _home(descent.raw), _home(descent.steered))


def _seed(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)


def _home(tensors: Tensors) -> Tensors:
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
