"""Train one client, batch after batch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from unalike.core.messages import Tensors
from unalike.core.phase import Batch, FitResult, Step
from unalike.core.seeds import derive
from unalike.training.chain import LayerChain
from unalike.training.fit_job import FitJob, TrainContext
from unalike.training.optimizer import Optimizer, to_cpu

_VALUES_A_GATHER = 1 << 18


def fit(job: FitJob, context: TrainContext) -> FitResult:
    client, phase, model, device = job.client, job.phase, context.functional_model, context.device
    parameters = {n: model.placed(client.weights[n], device, True) for n in job.trained}
    optimizer = Optimizer(context.train, phase, parameters, stacked=False)
    if not parameters or not job.batches.size:
        return optimizer.report(0, phase.given)
    model.lend(client.weights, device)
    context.seed(derive(*client.key, len(client.fits)))
    given = {name: tensor.to(device) for name, tensor in phase.given.items()}
    gradients: Callable[..., Any]
    if layers := context.chain(phase):
        model.bind(parameters)
        gradients = LayerChain(layers, list(parameters.values()), client.task).gradients
    else:
        gradients = _by_autograd(job, context, parameters, given, optimizer.lr)
    with torch.set_grad_enabled(phase.step is not None):
        for batch in _gather_batches(job, device):
            optimizer.step(gradients(*batch))
    model.bind({name: parameter.detach() for name, parameter in parameters.items()})
    client.load(to_cpu({name: model.bound(name).detach() for name in job.moving}))
    return optimizer.report(len(job.batches), given)


def _by_autograd(
    job: FitJob, context: TrainContext, parameters: Tensors, given: Tensors, lr: float
) -> Callable[..., Any]:
    model, phase, moving = context.functional_model, job.phase, job.moving

    def bound(leaves: Tensors) -> list[Tensor]:
        model.bind(leaves)
        return [leaf.requires_grad_() for leaf in leaves.values()]

    def slopes(leaves: list[Tensor], batch: Batch) -> Sequence[Tensor]:
        # One row has no spread, so norm layers then use their running statistics.
        model.train(moving if batch.y.shape[0] > 1 else ())
        with torch.enable_grad(), context.forward():
            mean = phase.loss(model.module, batch).mean()
        return torch.autograd.grad(mean, leaves, materialize_grads=True)

    def gradient_at(weights: Tensors, batch: Batch) -> Tensors:
        leaves = bound({name: weights[name].detach() for name in parameters})
        return dict(zip(parameters, slopes(leaves, batch)))

    # The very tensors that are stepped, since a module may move them to other memory: cuDNN's
    # recurrent layers do, and so does a constraint that assigns to `weight.data`.
    own = bound(parameters) if phase.step is None else []

    def gradients(x: Tensor, y: Tensor, *extra: Tensor) -> Sequence[Tensor]:
        batch = Batch(x, y, given, model.task, *extra)
        if phase.step is None:
            return slopes(own, batch)
        found = phase.step(Step(parameters, batch, lr, gradient_at))
        return [found[name] for name in parameters]

    return gradients


def _gather_batches(job: FitJob, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
    """Gathered many at a time: between large products, even a small call misses every cache."""
    columns = job.columns
    count = max(_VALUES_A_GATHER // (job.batches.shape[1] * columns[0][0].numel()), 1)
    for start in range(0, len(job.batches), count):
        lines = job.batches[start : start + count]
        rows, sizes = torch.from_numpy(lines[lines >= 0]), (lines >= 0).sum(1).tolist()
        yield from zip(*(v.index_select(0, rows).to(device).split(sizes) for v in columns))
