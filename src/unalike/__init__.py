"""Federated learning among clients that are not alike.

The names in `__all__` are the public interface. They load on first use, since torch takes seconds.
"""

import importlib
from typing import TYPE_CHECKING, Any

from unalike.core.errors import InputError

if TYPE_CHECKING:
    from unalike.api.demonstration import demo
    from unalike.api.exporting import export
    from unalike.api.predicting import predict
    from unalike.api.running import resume, run
    from unalike.methods import catalogue as methods

__all__ = ["InputError", "demo", "export", "methods", "predict", "resume", "run"]

_HOMES = {
    "demo": "demonstration",
    "export": "exporting",
    "predict": "predicting",
    "resume": "running",
    "run": "running",
}


def __getattr__(name: str) -> Any:
    if name == "methods":
        return importlib.import_module("unalike.methods")
    if name in _HOMES:
        return getattr(importlib.import_module(f"unalike.api.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'unalike' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
