"""The task loss's gradients for a plain chain of stock layers, without autograd.

It calls the operators that autograd would. At small batches, recording the graph and calling the
modules are a large part of a step: over half of it, for the default `mlp` on ten rows. Only
`torch.ops.aten` offers the single backward operators.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from unalike.core.task import Task
from unalike.models.functional import FunctionalModel
from unalike.training import onednn

_aten = torch.ops.aten
_LANES = 8

Backward = Callable[[Tensor, bool], Sequence[Tensor]]
"""From the output's gradient: the input's, if it is wanted, then the weight's and the bias's."""
Forward = Callable[[Tensor], tuple[Tensor, Backward]]


def layers(model: FunctionalModel) -> list[nn.Module] | None:
    """The module's layers in order, if it is nested `nn.Sequential`s of those known here."""
    modules = list(_flattened(model.module))
    tensors = [id(tensor) for module in modules for tensor in module.parameters(recurse=False)]
    if len(set(tensors)) < len(tensors) or model.probe.output.shape[1:] != (model.task.outputs,):
        return None
    found, axes = [], len(model.task.shape)
    for module in modules:
        # torch has no public way to ask whether a module has hooks, which a chain would skip.
        hooks = [value for name, value in vars(module).items() if name.endswith("_hooks")]
        if any(hooks) or "forward" in vars(module) or not _is_known(module, axes):
            return None
        axes = 1 if type(module) is nn.Flatten else axes
        found += [] if type(module) is nn.Sequential else [module]
    return found


class LayerChain:
    """It computes with the tensors that are bound now. `trained` are some of those.

    If `stacked`, the layers are dense, and every tensor's first axis is the clients.
    """

    def __init__(
        self, layers: Sequence[Any], trained: Sequence[Tensor], task: Task, stacked: bool = False
    ) -> None:
        links = _STACKED_LINKS if stacked else _LINKS
        places = {id(tensor): place for place, tensor in enumerate(trained)}
        self._task, self._count = task, len(trained)
        self._forwards = [links[type(layer)](layer) for layer in layers]
        for i in _widened(layers):
            self._forwards[i] = _convolution(layers[i], -len(layers[i].weight) % _LANES)
        self._places = [
            [places.get(id(getattr(layer, name, None))) for name in ("weight", "bias")]
            for layer in layers
        ]
        self._first = min(i for i, pair in enumerate(self._places) if pair != [None, None])

    @staticmethod
    def stacks(layers: Sequence[nn.Module]) -> bool:
        return all(type(layer) in _STACKED_LINKS for layer in layers)

    @torch.inference_mode()
    def gradients(self, x: Tensor, y: Tensor, shares: Tensor | None = None) -> list[Tensor]:
        """Of the rows' mean loss; or in a stack, of their losses weighted by `shares`."""
        backwards = []
        for forward in self._forwards:
            x, backward = forward(x)
            backwards.append(backward)
        if shares is None:
            gradient = self._task.slope(x, y).div_(y.shape[0])
        else:
            gradient = self._task.slope(x, y).mul_(shares.unsqueeze(-1))
        found = [x] * self._count
        for i in range(len(backwards) - 1, self._first - 1, -1):
            gradient, *own = backwards.pop()(gradient, i > self._first)
            for place, tensor in zip(self._places[i], own):
                if place is not None:
                    found[place] = tensor
        return found


def _flattened(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    if type(module) is nn.Sequential:
        for inner in module:
            yield from _flattened(inner)


def _is_known(layer: Any, axes: int) -> bool:
    kind, own = type(layer), dict(layer.named_parameters(recurse=False))
    if set(own) - {"weight", "bias"} or list(layer.buffers(recurse=False)):
        return False
    if kind is nn.Conv2d:
        return axes == 3 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    if kind is nn.Flatten:
        return (layer.start_dim, layer.end_dim) == (1, -1)
    needs = {nn.Linear: 1, nn.MaxPool2d: 3, nn.ReLU: axes}
    return axes == needs.get(kind) or (kind is nn.Sequential and not own)


def _linear(layer: Any) -> Forward:
    weight, bias = layer.weight, layer.bias
    transposed = weight.t()
    times: Any = onednn.product if onednn.suits(weight) else functional.linear

    def forward(x: Tensor) -> tuple[Tensor, Backward]:
        def backward(gradient: Tensor, further: bool) -> Sequence[Tensor]:
            of_input = times(gradient, transposed) if further else gradient
            return of_input, times(gradient.t(), x.contiguous().t()), gradient.sum(0)

        return times(x, weight, bias), backward

    return forward


def _stacked_linear(layer: Any) -> Forward:
    weight, transposed = layer.weight, layer.weight.mT
    bias = weight.new_zeros(()) if layer.bias is None else layer.bias.unsqueeze(1)

    def forward(x: Tensor) -> tuple[Tensor, Backward]:
        def backward(gradient: Tensor, further: bool) -> Sequence[Tensor]:
            of_input = gradient.bmm(weight) if further else gradient
            return of_input, x.mT.bmm(gradient).mT, gradient.sum(1)

        return torch.baddbmm(bias, x, transposed), backward

    return forward


def _widened(layers: Sequence[Any]) -> Iterator[int]:
    """The convolutions that feed another. Channels of zeros fill their vector registers.

    For LeNet's six channels, that saves about a fifth of a step.
    """
    found = [i for i, layer in enumerate(layers) if type(layer) is nn.Conv2d]
    return (i for i, j in pairwise(found) if layers[i].groups == layers[j].groups == 1)


def _convolution(layer: Any, spare: int = 0) -> Forward:
    groups, (outputs, inputs) = layer.groups, layer.weight.shape[:2]
    geometry = (layer.stride, layer.padding, layer.dilation)
    rest = ([outputs + spare], *geometry, False, [0, 0], groups)
    reverse = _aten.convolution_backward.default
    own_weight, own_bias = layer.weight, layer.bias

    def forward(x: Tensor) -> tuple[Tensor, Backward]:
        weight, bias, filled = own_weight, own_bias, x.shape[1] - inputs * groups
        if spare or filled:
            weight = functional.pad(weight, (0, 0, 0, 0, 0, filled, 0, spare))
            weight = torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight)
            bias = None if bias is None else functional.pad(bias, (0, spare))

        def backward(gradient: Tensor, further: bool) -> Sequence[Tensor]:
            found = reverse(gradient, x, weight, *rest, [further, True, True])
            if spare or filled:
                return found[0], found[1][:outputs, :inputs], found[2][:outputs]
            return found

        return torch.conv2d(x, weight, bias, *geometry, groups), backward

    return forward


def _pooling(layer: Any) -> Forward:
    sizes = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    geometry = (*([n, n] if isinstance(n, int) else n for n in sizes), layer.ceil_mode)
    pool = _aten.max_pool2d_with_indices.default
    reverse = _aten.max_pool2d_with_indices_backward.default

    def forward(x: Tensor) -> tuple[Tensor, Backward]:
        output, winners = pool(x, *geometry)
        return output, lambda gradient, _: [reverse(gradient, x, *geometry, winners)]

    return forward


def _relu(x: Tensor) -> tuple[Tensor, Backward]:
    output = x.relu()
    return output, lambda gradient, _: [_aten.threshold_backward.default(gradient, output, 0)]


def _flatten(start: int, x: Tensor) -> tuple[Tensor, Backward]:
    return x.flatten(start), lambda gradient, _: [gradient.view(x.shape)]


_LINKS: dict[type, Callable[[Any], Forward]] = {
    nn.Linear: _linear,
    nn.Conv2d: _convolution,
    nn.MaxPool2d: _pooling,
    nn.ReLU: lambda layer: _relu,
    nn.Flatten: lambda layer: partial(_flatten, 1),
}
_STACKED_LINKS: dict[type, Callable[[Any], Forward]] = {
    nn.Linear: _stacked_linear,
    nn.ReLU: lambda layer: _relu,
    nn.Flatten: lambda layer: partial(_flatten, 2),
}
