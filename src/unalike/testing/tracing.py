"""Find where two runs differ, and which private tensors are in a message."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from unalike.core.errors import quoted
from unalike.core.messages import Message, Tensors
from unalike.core.method import Method
from unalike.methods.base.averaging import Averaging
from unalike.testing.observed_run import RecordedCall

# Fewer distinct values than this could be in a message by chance, and so could mere rounding.
_TELLING, _ROUNDING = 3, 1e-5


def difference(
    ours: Mapping[str, Message], theirs: Mapping[str, Message], tolerance: float = 0.0
) -> str | None:
    """In words, the first tensor in which two sets of states or models differ."""
    for whose in ours:
        one, other = _spelled(ours[whose]), _spelled(theirs[whose])
        for name in one | other:
            if not (name in one and name in other and _close(one[name], other[name], tolerance)):
                return f"{quoted(name)} in {whose}"
    return None


def leaks(method: Method, exchange: RecordedCall) -> Iterator[str]:
    """In words, each personal or frozen tensor that travels, under whatever name or shape."""
    layout = exchange.layout
    frozen = layout.initial.keys() - layout.parameters - layout.buffers
    personal: tuple[str, ...] = ()
    if isinstance(method, Averaging):
        frozen, personal = frozen | set(layout.names(method.frozen)), layout.names(method.personal)
    secrets = {f"The frozen {quoted(name)}": layout.initial[name] for name in sorted(frozen)}
    yield from _found(secrets, exchange.down, "the server's message")
    before, after = (
        layout.initial | {name: t for own in state.values() for name, t in own.items()}
        for state in (exchange.before, exchange.after)
    )
    for name in personal:
        if after[name].is_floating_point() and after[name].shape == before[name].shape:
            secrets[f"The personal {quoted(name)}"] = after[name]
            secrets[f"The update of the personal {quoted(name)}"] = after[name] - before[name]
    yield from _found(secrets, exchange.up, "a reply")
    for channel, tensors in exchange.up.items():
        for name in tensors.keys() & {*frozen, *personal}:
            kind = "frozen" if name in frozen else "personal"
            yield f"The {kind} {quoted(name)} is on channel {quoted(channel)} of a reply"


def _found(secrets: Tensors, message: Message, where: str) -> Iterator[str]:
    for channel, tensors in message.items():
        sent = set(torch.cat([t.flatten().float() for t in tensors.values()]).tolist())
        for words, secret in secrets.items():
            values = set(secret[secret.float().abs() > _ROUNDING].float().tolist())
            if secret.is_floating_point() and len(values) >= _TELLING and values <= sent:
                yield f"{words} is on channel {quoted(channel)} of {where}"


def _spelled(message: Message) -> Tensors:
    return {f"{c}/{name}".lstrip("/"): t for c, own in message.items() for name, t in own.items()}


def _close(one: Tensor, other: Tensor, tolerance: float) -> bool:
    return one.shape == other.shape and torch.allclose(
        one.double(), other.double(), rtol=tolerance, atol=tolerance, equal_nan=True
    )
