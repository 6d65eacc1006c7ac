"""The losses take raw scores. A user's model may end in a sigmoid, a softmax or a ReLU instead.

What it ends in is judged by the outputs that it can reach, however its `forward` is written.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unalike.core.errors import InputError, quoted
from unalike.core.task import Task
from unalike.models.probe import Probe, call_with

_PUSH, _MOST_PUSHED, _SLACK = 1e3, 8, 1e-2


def give_raw_scores(name: str, model: nn.Module, found: Probe, x: Tensor, task: Task) -> None:
    """Turn a model's probabilities back into logits, and refuse any other limit on its outputs."""
    seen, single = [], found.output[0].numel() == 1
    for output in _reachable(model, found, x):
        seen.append(output)
        every = torch.cat(seen)
        if (every.abs() > 1 + _SLACK).any() and (not single or every.min() < 0 < every.max()):
            return
    if len(seen) == 1 or not len(every):
        return
    if task.classes and every.min() >= 0 and every.max() <= 1 + _SLACK:
        # A softmax over one output, or over the rows, is in range too, but its total never moves.
        if single and torch.stack([output.sum() for output in seen]).std() > _SLACK:
            _undo(model, _logit, x)
            return
        if not single and ((every.sum(1) - 1).abs() < _SLACK).all():
            _undo(model, _log, x)
            return
    needed = (
        "raw scores, or probabilities of classes that exclude each other"
        if task.classes
        else "any number, since the target is standardised"
    )
    raise InputError(
        f"The model {quoted(name)} gives only outputs from {every.min():.2g} to {every.max():.2g}, "
        f"even with extreme weights, and it must give {needed}. Remove the activation after its "
        'last layer, or if its outputs are scores as they are, set model.outputs = "scores".'
    )


def _undo(model: nn.Module, inverse: Callable[[nn.Module, Any, Tensor], Tensor], x: Tensor) -> None:
    """Some models give probabilities only when they are evaluated, and raw scores in training."""
    buffers = {key: buffer.clone() for key, buffer in model.named_buffers()}
    outputs = []
    for rows in (x, _PUSH * x, -_PUSH * x):
        with torch.no_grad(), suppress(Exception):
            outputs.append(call_with(model.train(), buffers, rows.clone()))
    model.eval()
    raw = any(((own < 0) | (own > 1 + _SLACK)).any() for own in outputs)
    model.register_forward_hook(partial(_unless_training, inverse) if raw else inverse)


def _unless_training(
    inverse: Callable[[nn.Module, Any, Tensor], Tensor], model: nn.Module, x: Any, output: Tensor
) -> Tensor:
    return output if model.training else inverse(model, x, output)


def _reachable(model: nn.Module, found: Probe, x: Tensor) -> Iterator[Tensor]:
    """Its finite rows of output: as it is, and with each of its last tensors pushed both ways."""
    yield _finite(found.output)
    keys = {id(parameter): key for key, parameter in model.named_parameters()}
    for parameter in found.feeding[:_MOST_PUSHED]:
        key = keys[id(parameter)]
        # Unevenly, since a softmax ignores what all its inputs have in common.
        push = _PUSH * torch.arange(parameter.numel()).cos().view(parameter.shape).to(parameter)
        for pushed in (parameter.detach() + push, parameter.detach() - push):
            output = None
            with torch.no_grad(), suppress(Exception):
                output = call_with(model.eval(), {key: pushed}, x.clone())
            if output is not None:
                yield _finite(output)


def _finite(output: Tensor) -> Tensor:
    rows = output.reshape(len(output), -1)
    return rows[rows.isfinite().all(1)]


def _logit(model: nn.Module, inputs: object, chance: Tensor) -> Tensor:
    return chance.logit(torch.finfo(chance.dtype).eps)


def _log(model: nn.Module, inputs: object, chances: Tensor) -> Tensor:
    return chances.clamp(min=1e-30).log()
