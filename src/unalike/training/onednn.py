"""Large linear layers on oneDNN, through an operator that torch does not make public.

On some of AMD's processors it is twice as fast as torch's default product. On an EPYC without
AVX-512 it is up to a fifth slower. The two round differently, so a change of path changes digests.
"""

import platform
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

# Below this many weights, calling oneDNN costs more than it saves.
_FEWEST_WEIGHTS = 60_000


def suits(weight: Tensor) -> bool:
    plain = weight.dtype == torch.float32 and weight.is_cpu
    return plain and weight.numel() >= _FEWEST_WEIGHTS and works()


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T + bias, with no gradient."""
    return torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")


def linear(layer: Any, input: Tensor) -> Tensor:
    """Stands in for `nn.Linear.forward`."""
    plain = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if plain and input.dim() == 2 and input.is_cpu:
        return _Linear.apply(input, layer.weight, layer.bias)
    return nn.functional.linear(input, layer.weight, layer.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        # A second derivative needs products that have gradients of their own.
        times = nn.functional.linear if torch.is_grad_enabled() else product
        return (
            times(gradient, weight.t()) if needs[0] else None,
            times(gradient.t(), x.contiguous().t()) if needs[1] else None,
            gradient.sum(0) if needs[2] else None,
        )


@cache
def works() -> bool:
    """The operator is not part of torch's public interface, so it is tried out first."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    left, right = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(3, 4)
    try:
        return torch.equal(product(left, right.t()), left @ right)
    except (AttributeError, RuntimeError):
        return False
