"""Faster ways to compute the same layers. Each is chosen by a rule, and checked on the module."""

from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unalike.models.functional import FunctionalModel
from unalike.models.probe import made_up
from unalike.training import chain, onednn


def tune(functional_model: FunctionalModel) -> None:
    """Give `functional_model` whichever of the faster ways leave its output as it is."""
    functional_model.chain = chain.layers(functional_model)
    linear = _each_token if functional_model.has_base else onednn.linear
    for layer in functional_model.module.modules():
        if type(layer) is nn.Linear and onednn.suits(layer.weight):
            vars(layer).setdefault("forward", partial(linear, layer))
    if any(isinstance(layer, nn.Conv2d) for layer in functional_model.module.modules()):
        expected = _output(functional_model)
        functional_model.channels_last = True
        if functional_model.own_code and functional_model.chain is None:
            functional_model.scope = _ViewsMayCopy
        with suppress(RuntimeError):
            if torch.allclose(_output(functional_model), expected, rtol=1e-3, atol=1e-4):
                return
        functional_model.channels_last, functional_model.scope = False, nullcontext


def _each_token(layer: nn.Linear, input: Tensor) -> Tensor:
    return onednn.linear(layer, input.flatten(0, -2)).unflatten(0, input.shape[:-1])


def _output(functional_model: FunctionalModel) -> Tensor:
    functional_model.lend(functional_model.layout.initial, torch.device("cpu"))
    functional_model.evaluate()
    with torch.no_grad(), functional_model.scope():
        return functional_model.module(made_up(functional_model.task.shape, functional_model.dtype))


class _ViewsMayCopy(TorchFunctionMode):
    """The common `x.view(len(x), -1)` fails on channels-last tensors, where `reshape` copies."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape
        return func(*args, **kwargs or {})
