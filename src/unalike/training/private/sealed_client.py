"""What a method's client half holds under record-level privacy: no rows, and a strict trainer."""

from abc import ABC, abstractmethod
from dataclasses import fields
from functools import cached_property
from typing import Any, NoReturn, Self, cast

from torch import Tensor

from unalike.core.client import Client, LocalTrainer
from unalike.core.messages import Tensors
from unalike.core.phase import FitResult, Phase
from unalike.training.fit_job import TrainContext
from unalike.training.optimizer import Optimizer, to_cpu
from unalike.training.private.gradients import RowGradients
from unalike.training.trainer import StackingTrainer


class Unaccounted(Exception):
    """The client half would use its rows in a way that nothing pays for. The text is a clause."""


def _refuse(*_: object, **__: object) -> NoReturn:
    raise Unaccounted("it reads its training rows outside a noised step")


class _Sealed:
    """It holds nothing, so a use that is not listed here fails too, only less clearly."""

    __getattr__ = __len__ = __bool__ = __iter__ = __contains__ = __getitem__ = _refuse
    __setitem__ = __array__ = __int__ = __float__ = __index__ = __neg__ = __abs__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __invert__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __matmul__ = __rmatmul__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        _refuse()

    def __repr__(self) -> str:
        return "sealed()"


def sealed() -> Any:
    """A stand-in for `Client.x` or `Client.y` that raises Unaccounted on any use."""
    return _Sealed()


class SealedTrainer(ABC):
    """It allows anything on public rows, and on the client's own only what DP-SGD can serve."""

    def __init__(self, context: TrainContext) -> None:
        self._context, self._plain = context, StackingTrainer(context, stacking=False)

    @cached_property
    def label_counts(self) -> Tensor:
        classes = self._context.functional_model.task.classes
        return self._count_labels(classes) if classes else _refuse()

    def compute(self, client: Client, phase: Phase, weights: Tensors) -> Tensor:
        return _refuse() if phase.rows is None else self._plain.compute(client, phase, weights)

    def fit(self, client: Client, phase: Phase) -> FitResult:
        if phase.step is not None:
            raise Unaccounted("it takes steps of its own, which are not clipped and noised")
        if phase.rows is not None:
            return self._plain.fit(client, phase)
        if phase.extra is not None:
            raise Unaccounted("it holds a value for each training row, outside a noised step")
        gradients = RowGradients(self._context, client, phase)
        optimizer = Optimizer(self._context.train, phase, gradients.parameters, stacked=False)
        steps = self._train(gradients, optimizer) if gradients.parameters else 0
        if steps:
            self._context.functional_model.lend(client.weights, self._context.device)
            client.load(to_cpu(gradients.parameters))
        return optimizer.report(steps, phase.given)

    @abstractmethod
    def _count_labels(self, classes: int) -> Tensor:
        """A count for each class that may be shown."""

    @abstractmethod
    def _train(self, gradients: RowGradients, optimizer: Optimizer) -> int:
        """Step `optimizer`, and return how often."""


class SealedClient(Client):
    """A client with `sealed()` rows. It does without them where `Client` itself would read them."""

    @classmethod
    def of(cls, client: Client, trainer: LocalTrainer) -> Self:
        """`client`, as it was before its half ran, with `trainer` in place of its rows."""
        own: dict[str, Any] = {field.name: getattr(client, field.name) for field in fields(client)}
        own.update(x=sealed(), y=sealed(), trainer=trainer)
        return cls(**own)

    @property
    def log_counts(self) -> Tensor:
        """From noised counts, which the trainer pays for."""
        return cast(SealedTrainer, self.trainer).label_counts.log().to(self.layout.dtype)
