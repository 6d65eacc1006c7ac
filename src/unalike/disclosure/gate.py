"""The one way out of a site, with PyTorch or without, and under Flower."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from unalike.core.errors import InputError, listed, quoted
from unalike.disclosure.declarations import SECURE_CHANNEL, Scope, list_declarations

Shapes = Iterable[tuple[str, Sequence[int]]]
"""The channel and the shape of each tensor in a reply's body."""


class DisclosureGate:
    def __init__(self, scope: Scope) -> None:
        self._declared = {(own.kind, op): own for own in list_declarations(scope) for op in own.ops}

    def release(
        self, task: Mapping[str, Any], head: Mapping[str, Any], shapes: Shapes = ()
    ) -> dict[str, Any]:
        """The head as it leaves, with what both logs say of the reply. Raises InputError."""
        kind, op = str(task.get("kind")), str(task.get("op", ""))
        if (declared := self._declared.get((kind, op))) is None:
            raise not_agreed(f"a reply to {quoted(f'{kind} {op}'.strip())}")
        sends: dict[str, dict[str, int]] = {}
        for channel, shape in shapes:
            own = sends.setdefault(channel, {"tensors": 0, "numbers": 0})
            own["tensors"], own["numbers"] = own["tensors"] + 1, own["numbers"] + math.prod(shape)
        channels = [SECURE_CHANNEL] if declared.masked else declared.channels
        given = {key: value for key, value in head.items() if value is not None}
        undeclared = [key for key in given if key not in declared.fields]
        if undeclared := undeclared + [name for name in sends if name not in channels]:
            raise not_agreed(listed(undeclared) + " without a mask" * declared.masked)
        if kind == "hello":
            sends["rows"] = {"tensors": 0, "numbers": 3}
        if shared := given.get("shared"):
            scores = 1 + len(shared.get("methods", ())) + len(shared.get("cases", ()))
            points = len((shared.get("calibration") or {}).get("curve", ()))
            sends["scores"] = {"tensors": 0, "numbers": 3 * (scores + points)}
        echo = {key: task[key] for key in ("kind", "op", "round") if key in task}
        return given | echo | {"sends": sends}


def not_agreed(what: str) -> InputError:
    return InputError(
        f"The coordinator asks for {what}, which is no part of the run that this site agreed to. "
        "Nothing was sent. Check that both run the same version of unalike."
    )
