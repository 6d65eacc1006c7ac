"""Train small, like-shaped clients as one batch: as a chain, or else under `vmap`.

Clients are ordered by their number of steps, so those still training are always the first few.
A short batch is filled up with rows of weight zero.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from unalike.core.messages import Tensors
from unalike.core.phase import Batch, FitResult, Phase, Steer
from unalike.models import rng
from unalike.models.functional import FunctionalModel
from unalike.training.fit_job import FitJob, TrainContext
from unalike.training.kernels import LayerChain, can_stack
from unalike.training.optimizer import Optimizer, to_cpu

# Past these sizes arithmetic outweighs overhead, and the loop is as fast. The choice is a rule,
# and never a timing, so that results repeat.
MOST_WEIGHTS = 50_000
MOST_ROWS = 8192
FEWEST_CLIENTS = 3


def suits(model: FunctionalModel) -> bool:
    """Whether the module is small, has no moving buffers, and treats each row on its own."""
    layout = model.layout
    convolves = any(not isinstance(layer, nn.Linear) for layer in model.probe.layers)
    if model.model or convolves or model.normalises_batches or layout.buffers:
        return False
    if sum(tensor.numel() for tensor in layout.initial.values()) > MOST_WEIGHTS:
        return False
    if any(map(_defeats_vmap, model.module.modules())):
        return False
    drawn = rng.others()
    try:
        # vmap refuses torch's randomness, which a stack could not draw as the loop does.
        return _agrees_with_the_loop(model) and rng.others() == drawn
    except Exception:
        return False


def _defeats_vmap(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        # Under vmap, these options hold for the first client's table alone.
        return bool(layer.padding_idx is not None or layer.max_norm or layer.scale_grad_by_freq)
    # vmap has no rule for recurrent layers or attention, and would loop over them slowly.
    return isinstance(layer, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention)


def _agrees_with_the_loop(model: FunctionalModel) -> bool:
    """Whether the second of two clients gets the gradient of one row, whatever rows are with it."""
    layout, rows = model.layout, model.probe.x

    def first_row(weights: Tensors, x: Tensor) -> Tensor:
        model.bind(weights)
        return model.module(x)[0].sin().sum()

    model.lend(layout.initial, torch.device("cpu"))
    model.train(())
    one = {name: layout.initial[name].clone().requires_grad_() for name in layout.parameters}
    two = {name: torch.stack([tensor.detach(), tensor]) for name, tensor in one.items()}
    with torch.enable_grad():
        looped = first_row(one, rows[[0, 0]])
        stacked = torch.vmap(first_row)(two, torch.stack([rows, rows]))[1]
    leaves = list(one.values())
    found = [torch.autograd.grad(v, leaves, materialize_grads=True) for v in (looped, stacked)]
    return all(torch.allclose(a, b, rtol=1e-3, atol=1e-5) for a, b in zip(*found))


def kind(job: FitJob) -> Hashable:
    """Equal for jobs that can stack."""
    phase = job.phase
    steers = tuple((tuple(s.shift), tuple(s.anchor), s.pull) for s in phase.steers)
    given = tuple((name, tensor.shape) for name, tensor in phase.given.items())
    sized = (*job.moving, *job.client.layout.context)
    shapes = tuple(job.client.weights[name].shape for name in sized)
    columns = tuple(column.shape[1:] for column in job.columns)
    stepping = (steers, phase.raw, phase.steered, phase.clip)
    return (job.moving, shapes, columns, phase.loss, given, stepping)


def fit(jobs: Sequence[FitJob], context: TrainContext) -> list[FitResult]:
    """Train jobs of one kind. If this raises, no client has changed."""
    model, device = context.functional_model, context.device
    steps = [len(job.batches) for job in jobs]
    ranked = sorted(range(len(jobs)), key=lambda i: -steps[i])
    ordered = [jobs[i] for i in ranked]
    first, trained = ordered[0], ordered[0].trained
    weights = _stack([job.client.weights for job in ordered], device)
    parameters = {name: _copy_for_steps(weights[name]) for name in trained}
    phase = _stack_phases([job.phase for job in ordered], device)
    optimizer = Optimizer(context.train, phase, parameters, stacked=True)
    columns = [torch.cat(own).to(device) for own in zip(*(job.columns for job in ordered))]
    rows, shares = _align_batches(ordered)
    rows, shares = rows.to(device), shares.to(device, model.dtype)

    model.lend(first.client.weights, device)
    model.train(first.moving)
    done = 0
    for until in sorted(set(steps)):
        active = sum(count >= until for count in steps)
        optimizer.narrow(active)
        bound = {name: tensor[:active] for name, tensor in (weights | parameters).items()}
        gradients = _prepare_gradients(context, phase, bound, trained, active)
        for batch, share in zip(rows[done:until, :active], shares[done:until, :active]):
            picked = (c.index_select(0, batch.flatten()).unflatten(0, batch.shape) for c in columns)
            optimizer.step(gradients(*picked, shares=share))
        done = until

    fits = {}
    apart = (_unstack(t, len(ordered)) for t in (parameters, optimizer.raw, optimizer.steered))
    for i, own, raw, steered in zip(ranked, *apart):
        jobs[i].client.load(own)
        given = jobs[i].phase.given
        fits[i] = FitResult(steps[i], optimizer.lr, context.train.momentum, raw, steered, given)
    return [fits[i] for i in range(len(jobs))]


def _prepare_gradients(
    context: TrainContext, phase: Phase, weights: Tensors, trained: Sequence[str], active: int
) -> Callable[..., Sequence[Tensor]]:
    """From the active clients' rows, labels and shares, the gradients of the `trained` weights."""
    model = context.functional_model
    if (layers := context.chain(phase)) and can_stack(layers):
        model.bind(weights)
        return LayerChain(layers, [weights[n] for n in trained], model.task, stacked=True).gradients
    leaves = {name: weights[name].detach().requires_grad_() for name in trained}
    given = {name: tensor[:active] for name, tensor in phase.given.items()}

    @torch.vmap
    def losses(weights: Tensors, given: Tensors, x: Tensor, y: Tensor, *extra: Tensor) -> Tensor:
        model.bind(weights)
        return phase.loss(model.module, Batch(x, y, given, model.task, *extra))

    def gradients(*columns: Tensor, shares: Tensor) -> Sequence[Tensor]:
        with torch.enable_grad():
            with model.scope(), context.autocast():
                loss = losses(weights | leaves, given, *columns)
            if loss.shape != shares.shape:
                raise ValueError("a stack needs one loss for each row")
            total = (loss * shares).sum()
        return torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)

    return gradients


def outputs(context: TrainContext, weights: Sequence[Tensors], rows: Sequence[Tensor]) -> Tensor:
    """Each client's scores for its `rows`, one client after another."""
    model, device = context.functional_model, context.device

    def scores(weights: Tensors, x: Tensor) -> Tensor:
        model.bind(weights)
        return model.task.scores(model.module(x).reshape(len(x), -1))

    model.lend(weights[0], device)
    model.evaluate()
    padded = pad_sequence(list(rows), batch_first=True)
    real = torch.arange(padded.shape[1]) < torch.tensor([[len(own)] for own in rows])
    with torch.no_grad():
        return torch.vmap(scores)(_stack(weights, device), padded.to(device)).cpu()[real]


def _align_batches(jobs: Sequence[FitJob]) -> tuple[Tensor, Tensor]:
    """By step, client and place in the batch: which row it is, and its share of the mean loss."""
    steps, size = np.max([job.batches.shape for job in jobs], axis=0)
    rows = np.full((steps, len(jobs), size), -1)
    for i, job in enumerate(jobs):
        rows[: len(job.batches), i, : job.batches.shape[1]] = job.batches
    starts = np.cumsum([0, *(len(job.columns[0]) for job in jobs[:-1])])
    real = rows >= 0
    shares = real / np.maximum(real.sum(2, keepdims=True), 1)
    picked = np.where(real, rows, rows[:, :, :1].clip(0)) + starts[:, None]
    return torch.from_numpy(picked), torch.from_numpy(shares)


def _copy_for_steps(stacked: Tensor) -> Tensor:
    """Matrices are held transposed, as their gradients arrive, so that a step is a plain pass."""
    if stacked.dim() == 3:
        return stacked.mT.clone(memory_format=torch.contiguous_format).mT
    return stacked.clone(memory_format=torch.contiguous_format)


def _stack_phases(phases: Sequence[Phase], device: torch.device) -> Phase:
    steers = []
    for alike in zip(*(phase.steers for phase in phases)):
        shifts, anchors = [own.shift for own in alike], [own.anchor for own in alike]
        steers.append(Steer(_stack(shifts, device), _stack(anchors, device), alike[0].pull))
    return replace(phases[0], given=_stack([p.given for p in phases], device), steers=tuple(steers))


def _stack(each: Sequence[Tensors], device: torch.device) -> Tensors:
    stacked = {}
    for name, first in each[0].items():
        tensors = [own[name] for own in each]
        if all(tensor is first for tensor in tensors):
            stacked[name] = first.to(device).expand(len(each), *first.shape)
        else:
            stacked[name] = torch.stack(tensors).to(device)
    return stacked


def _unstack(stacked: Tensors, clients: int) -> list[Tensors]:
    columns = {name: tensor.unbind() for name, tensor in to_cpu(stacked).items()}
    return [{name: column[i] for name, column in columns.items()} for i in range(clients)]
