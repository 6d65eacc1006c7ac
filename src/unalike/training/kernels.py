"""Faster ways to compute the same layers. Each is chosen by a rule, and checked on the module."""

import platform
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unalike.models.blueprint import Blueprint
from unalike.models.probe import made_up

# Below this many weights, calling oneDNN costs more than it saves.
_FEWEST_WEIGHTS = 60_000


def tune(blueprint: Blueprint) -> None:
    """Give `blueprint` whichever of the faster ways leave its output as it is."""
    if _has_onednn():
        for layer in blueprint.module.modules():
            if type(layer) is nn.Linear and layer.weight.numel() >= _FEWEST_WEIGHTS:
                vars(layer).setdefault("forward", partial(_linear, layer))
    if any(isinstance(layer, nn.Conv2d) for layer in blueprint.module.modules()):
        expected = _output(blueprint)
        for scope in (nullcontext, _ViewsMayCopy):
            blueprint.channels_last, blueprint.scope = True, scope
            try:
                if torch.allclose(_output(blueprint), expected, rtol=1e-3, atol=1e-4):
                    return
            except RuntimeError:
                pass
        blueprint.channels_last, blueprint.scope = False, nullcontext


def _output(blueprint: Blueprint) -> Tensor:
    blueprint.lend(blueprint.layout.initial, torch.device("cpu"))
    blueprint.evaluate()
    with torch.no_grad(), blueprint.scope():
        return blueprint.module(made_up(blueprint.task.shape, blueprint.dtype))


class _ViewsMayCopy(TorchFunctionMode):
    """The common `x.view(len(x), -1)` fails on channels-last tensors, where `reshape` copies."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape
        return func(*args, **kwargs or {})


def _linear(layer: Any, input: Tensor) -> Tensor:
    plain = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if plain and input.dim() == 2 and input.is_cpu:
        return _Linear.apply(input, layer.weight, layer.bias)
    return nn.functional.linear(input, layer.weight, layer.bias)


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T + bias. On AMD's processors, oneDNN is twice as fast as the default."""
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        # oneDNN's product has no gradient of its own, which a second derivative would need.
        product = nn.functional.linear if torch.is_grad_enabled() else _product
        return (
            product(gradient, weight.t()) if needs[0] else None,
            product(gradient.t(), x.contiguous().t()) if needs[1] else None,
            gradient.sum(0) if needs[2] else None,
        )


@cache
def _has_onednn() -> bool:
    """The operator is not part of torch's public interface, so it has to prove itself."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    left, right = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(3, 4)
    try:
        return torch.equal(_product(left, right.t()), left @ right)
    except (AttributeError, RuntimeError):
        return False
