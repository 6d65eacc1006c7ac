"""What a federation learns: the shape of a row, what is predicted, and the loss.

PyTorch is imported only where a loss is worked out, since a NumPy site has a `Task` too.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from unalike.core.forms.form import DataForm

if TYPE_CHECKING:
    from torch import Tensor


class InputColumn(NamedTuple):
    """A table's column among a row's inputs, from `start` on.

    A category has an input for each of its `values`, and a number one. With `gaps`, the next input
    is 1 where the cell is missing. A `binary` number stands for yes and no.
    """

    name: str
    start: int
    values: int = 0
    gaps: bool = False
    binary: bool = False


@dataclass(frozen=True)
class Task:
    """`shape` is one encoded row's. `classes` is None where the target is a number.

    Targets are class indices (int64), or standardised numbers. Of two classes, index 1 is the
    positive one. Index -1 marks a held-out label that no training row has. `weights`, if given,
    scale the loss of each class's rows. Only a table has `columns`.
    """

    shape: tuple[int, ...]
    classes: int | None
    weights: tuple[float, ...] | None = None
    form: DataForm | None = field(default=None, hash=False)
    columns: tuple[InputColumn, ...] = field(default=(), repr=False, hash=False)

    @property
    def outputs(self) -> int:
        return self.classes or 1

    def scores(self, output: Tensor, rows: int | None = None) -> Tensor:
        """A module's output as (rows, outputs). One logit may stand for two classes."""
        if output.dim() < 2:
            # A module that ends in `squeeze()` drops the axis of a single row.
            output = output.reshape(rows or output.numel(), -1)
        if self.classes == 2 and output.shape[1] == 1:
            import torch

            return torch.cat([torch.zeros_like(output), output], dim=1)
        return output

    def unweighted(self, scores: Tensor) -> Tensor:
        """Logits of the true chances: a weighted loss multiplies each class's by its weight."""
        return scores if self.weights is None else scores - scores.new_tensor(self.weights).log()

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        """One loss for each row: cross-entropy, or half the squared error."""
        import torch

        scores = self.scores(output, y.shape[0])
        if self.classes is None:
            return 0.5 * (scores.squeeze(1) - y) ** 2
        weights = None if self.weights is None else scores.new_tensor(self.weights)
        return torch.nn.functional.cross_entropy(scores, y, weights, reduction="none")

    def divergence(self, scores: Tensor, teacher: Tensor, temperature: float = 1.0) -> Tensor:
        """For each row, how far `scores` are from a teacher's: KL, or half the squared gap."""
        if self.classes is None:
            return 0.5 * (scores - teacher).square().squeeze(1)
        ours, theirs = ((side / temperature).log_softmax(1) for side in (scores, teacher))
        return temperature**2 * (theirs.exp() * (theirs - ours)).sum(1)

    def slope(self, scores: Tensor, y: Tensor) -> Tensor:
        """The gradient of each row's loss with respect to its `scores`, the last axis."""
        y = y.unsqueeze(-1)
        if self.classes is None:
            return scores - y
        slope = scores.softmax(-1).scatter_(-1, y, -1.0, reduce="add")
        return slope if self.weights is None else slope * scores.new_tensor(self.weights)[y]
