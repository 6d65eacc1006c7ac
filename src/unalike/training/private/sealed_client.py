"""What a method's client half holds in place of its rows, under record-level privacy."""

from dataclasses import fields
from typing import Any, NoReturn, Protocol, Self, cast

import torch
from torch import Tensor

from unalike.core.client import Client, LocalTrainer
from unalike.core.phase import Phase

READS_ROWS = "it reads its training rows outside a noised step"


class Unaccounted(Exception):
    """The client half would use its rows in a way that nothing pays for. The text is a clause."""


def _refuse(*_: object, **__: object) -> NoReturn:
    raise Unaccounted(READS_ROWS)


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


class _Counting(Protocol):
    @property
    def label_counts(self) -> Tensor: ...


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
        return cast(_Counting, self.trainer).label_counts.log().to(self.layout.dtype)

    @property
    def public_rows(self) -> tuple[Tensor, Tensor]:
        assert self.public is not None, "the method does not declare that it needs PUBLIC_ROWS"
        dtype = torch.int64 if self.task.classes else self.layout.dtype
        return self.public, torch.zeros(len(self.public), dtype=dtype)


def refuse_unaccounted(phase: Phase) -> None:
    """Raise Unaccounted unless this phase runs on public rows, or DP-SGD can stand in for it."""
    if phase.step is not None:
        raise Unaccounted("it takes steps of its own, which are not clipped and noised")
    if phase.extra is not None and phase.rows is None:
        raise Unaccounted("it holds a value for each training row, outside a noised step")
