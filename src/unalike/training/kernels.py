"""Faster ways to compute the same layers. Each is chosen by a rule, and checked on the module."""

from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unalike.models.functional import FunctionalModel
from unalike.training import chain, onednn


def tune(model: FunctionalModel) -> None:
    """Give `model` whichever of the faster ways leave its output as it is."""
    model.chain = chain.layers(model)
    linear = _each_token if model.has_base else onednn.linear
    for layer in model.module.modules():
        if type(layer) is nn.Linear and onednn.suits(layer.weight):
            vars(layer).setdefault("forward", partial(linear, layer))
    if any(isinstance(layer, nn.Conv2d) for layer in model.module.modules()):
        expected = model.run_probe({})
        model.channels_last = True
        if model.own_code and model.chain is None:
            model.scope = _ViewsMayCopy
        with suppress(RuntimeError):
            if torch.allclose(model.run_probe({}), expected, rtol=1e-3, atol=1e-4):
                return
        model.channels_last, model.scope = False, nullcontext


def _each_token(layer: nn.Linear, input: Tensor) -> Tensor:
    return onednn.linear(layer, input.flatten(0, -2)).unflatten(0, input.shape[:-1])


class _ViewsMayCopy(TorchFunctionMode):
    """The common `x.view(len(x), -1)` fails on channels-last tensors, where `reshape` copies."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape
        return func(*args, **kwargs or {})
