"""Large linear layers on oneDNN, which on AMD's processors is twice as fast as torch's default.

At a small batch, writing a weight's gradient and reading it back costs more than computing it. So
where the step is plain SGD, the gradient stays as its two factors, and goes straight into the weight.
"""

import platform
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Outer(NamedTuple):
    """The gradient `outputs.T @ inputs`, not multiplied out."""

    outputs: Tensor
    inputs: Tensor

    def dense(self) -> Tensor:
        return _product(self.outputs.t(), self.inputs.contiguous().t())

    def squared_norm(self) -> Tensor:
        return ((self.outputs @ self.outputs.t()) * (self.inputs @ self.inputs.t())).sum().abs()

    def add_to(self, weight: Tensor, factor: float) -> None:
        """As a 1x1 convolution, since that is the one product that oneDNN adds in place."""
        rows, (height, width) = len(self.inputs), weight.shape
        image = (self.outputs * factor).t().contiguous().view(1, height, 1, rows)
        torch.ops.mkldnn._convolution_pointwise_.binary(
            weight.view(1, height, 1, width).permute(0, 3, 1, 2),
            image.permute(0, 3, 1, 2),
            self.inputs.t().contiguous().view(width, rows, 1, 1),
            *(None, [0, 0], [1, 1], [1, 1], 1, "add", 1.0, None, [], None),
        )


def linear(layer: Any, input: Tensor) -> Tensor:
    """Stands in for `nn.Linear.forward`."""
    plain = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (plain and input.dim() == 2 and input.is_cpu):
        return nn.functional.linear(input, layer.weight, layer.bias)
    return _Linear.apply(input, layer.weight, layer.bias)


def gradients(loss: Tensor, leaves: list[Tensor], factored: set[int]) -> list[Tensor | Outer]:
    """The gradient of each leaf. One whose id is in `factored` may come as an `Outer`."""
    _set_aside.update({key: [] for key in factored})
    try:
        found = torch.autograd.grad(loss, leaves, allow_unused=True)
        return [
            _joined(leaf, dense, _set_aside.get(id(leaf))) for leaf, dense in zip(leaves, found)
        ]
    finally:
        for key in factored:
            del _set_aside[key]


_set_aside: dict[int, list[Outer]] = {}


def _joined(leaf: Tensor, dense: Tensor | None, outers: list[Outer] | None) -> Tensor | Outer:
    if not outers:
        return torch.zeros_like(leaf) if dense is None else dense
    outer = outers[0] if len(outers) == 1 else Outer(*map(torch.cat, zip(*outers)))
    return outer if dense is None else dense + outer.dense()


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T + bias"""
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.key = id(weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        # oneDNN's product has no gradient of its own, which a second derivative would need.
        product = nn.functional.linear if torch.is_grad_enabled() else _product
        of_weight = None
        if ctx.key in _set_aside and weight.is_contiguous():
            # A copy, since `x` might be a parameter that steps before this one.
            _set_aside[ctx.key].append(Outer(gradient, x.clone()))
        elif needs[1]:
            of_weight = product(gradient.t(), x.contiguous().t())
        return (
            product(gradient, weight.t()) if needs[0] else None,
            of_weight,
            gradient.sum(0) if needs[2] else None,
        )


@cache
def works() -> bool:
    """These operators are not part of torch's public interface, so they have to prove themselves."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    outer = Outer(torch.arange(6.0).view(3, 2), torch.arange(12.0).view(3, 4))
    weight, expected = torch.ones(2, 4), outer.outputs.t() @ outer.inputs
    try:
        outer.add_to(weight, 2.0)
        return torch.equal(outer.dense(), expected) and torch.equal(weight, 1 + 2 * expected)
    except (AttributeError, RuntimeError):
        return False
