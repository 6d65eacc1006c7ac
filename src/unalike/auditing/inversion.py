"""From one row's update back to its input."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from unalike.core.messages import Tensors
from unalike.core.phase import Batch, Phase
from unalike.core.vectors import flat
from unalike.models.functional import FunctionalModel

_STEPS = 150


def first_linear(functional_model: FunctionalModel, update: Tensors) -> str | None:
    """The prefix of the first shared layer that has a weight for each input, and a bias."""
    inputs = math.prod(functional_model.task.shape)
    for name, weight in functional_model.layout.initial.items():
        prefix = name.removesuffix("weight")
        if weight.dim() > 1 and {name, prefix + "bias"} <= update.keys():
            return prefix if list(weight.shape[1:]) == [inputs] else None
    return None


def solved(update: Tensors, prefix: str) -> Tensor:
    """Each row of the weight's update is the input times the bias's (Phong et al., 2018)."""
    weight, bias = update[prefix + "weight"].double(), update[prefix + "bias"].double()
    return bias @ weight / (bias @ bias).clamp(min=1e-300)


def matched(
    functional_model: FunctionalModel,
    update: Tensors,
    phases: Sequence[tuple[Phase, Tensors]],
    start: Tensor,
    y: Tensor,
    span: tuple[float, float],
) -> Tensor | None:
    """The input whose gradient points most nearly against the update (Geiping et al., 2020).

    The label is taken as known. None where no phase trains what is shared on the row alone.
    """
    layout, sent = functional_model.layout, update.keys() & functional_model.layout.parameters
    fitting = [p for p in phases if p[0].rows is None and sent & set(layout.names(p[0].part))]
    if not fitting:
        return None
    phase, weights = fitting[0]
    names = [name for name in layout.names(phase.part) if name in sent]
    leaves = {name: weights[name].clone().requires_grad_() for name in names}
    functional_model.lend(weights, torch.device("cpu"))
    functional_model.bind(leaves)
    functional_model.evaluate()
    aim, x = flat({name: update[name] for name in names}), start.clone().requires_grad_()
    optimizer = torch.optim.Adam([x], 0.05 * (span[1] - span[0]))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    for _ in range(_STEPS):
        with torch.enable_grad(), functional_model.scope():
            batch = Batch(x.clone(), y, phase.given, functional_model.task, phase.extra)
            loss = phase.loss(functional_model.module, batch).sum()
            slopes = torch.autograd.grad(
                loss, list(leaves.values()), create_graph=True, materialize_grads=True
            )
            likeness = torch.cosine_similarity(flat(dict(zip(names, slopes))), aim, dim=0)
            (x.grad,) = torch.autograd.grad(likeness, x, materialize_grads=True)
        optimizer.step()
        schedule.step()
        x.data.clamp_(*span)
    return x.detach().flatten()
