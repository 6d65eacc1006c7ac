"""A `Model` in the form that blueprints bind tensors to."""

from torch import Tensor, nn

from unalike.core.method import Model


class Wrapped(nn.Module):
    """Its tensors are frozen, so no part of a layout picks them."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        for name, tensor in model.initial.items():
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))

    def forward(self, x: Tensor) -> Tensor:
        tensors = {name: own.cpu() for name, own in self._parameters.items() if own is not None}
        return self.model.scores(tensors, x.cpu()).to(x)
