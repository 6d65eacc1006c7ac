"""A model that is no module, such as a forest."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from unalike.core.messages import Tensors


class Model(ABC):
    """Scores from plain tensors and rows. `Method.build` may return one in place of a module.

    Nothing trains it but its method, which sets `client.weights`. Those have the names of
    `initial`, which hold no dot, and may have any shapes.
    """

    @property
    @abstractmethod
    def initial(self) -> Tensors:
        """Its tensors before it has learnt anything."""

    @abstractmethod
    def scores(self, tensors: Tensors, x: Tensor) -> Tensor:
        """Logits or standardised numbers, as a module's `forward` gives them."""

    @abstractmethod
    def accepts(self, tensors: Tensors) -> bool:
        """Whether stored tensors are a model of this kind, for this task."""

    @abstractmethod
    def traceable(self, tensors: Tensors) -> nn.Module:
        """A module with the same scores, in operators that ONNX has."""
