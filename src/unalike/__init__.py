"""Federated learning among clients that are not alike.

The names in `__all__` are the public interface, with those in `unalike.kit` for writing a method.
They load on first use, since torch takes seconds.
"""

import importlib
from typing import TYPE_CHECKING, Any

from unalike.core import telemetry
from unalike.core.errors import InputError

if TYPE_CHECKING:
    from unalike.api.auditing import audit
    from unalike.api.demonstration import demo
    from unalike.api.exporting import export
    from unalike.api.inspecting import inspect
    from unalike.api.onboarding import onboard
    from unalike.api.operating import drop, invite, revoke, status
    from unalike.api.predicting import predict
    from unalike.api.reporting import report
    from unalike.api.running import compare, resume, run
    from unalike.api.sites import join, serve
    from unalike.methods import catalogue as methods

# Before any dependency is imported, since some report as they load.
telemetry.turn_off()

__all__ = [
    "InputError",
    "audit",
    "compare",
    "demo",
    "drop",
    "export",
    "inspect",
    "invite",
    "join",
    "methods",
    "onboard",
    "predict",
    "report",
    "resume",
    "revoke",
    "run",
    "serve",
    "status",
]

_HOMES = {
    "audit": "auditing",
    "compare": "running",
    "demo": "demonstration",
    "drop": "operating",
    "export": "exporting",
    "inspect": "inspecting",
    "invite": "operating",
    "join": "sites",
    "onboard": "onboarding",
    "predict": "predicting",
    "report": "reporting",
    "resume": "running",
    "revoke": "operating",
    "run": "running",
    "serve": "sites",
    "status": "operating",
}


def __getattr__(name: str) -> Any:
    if name == "methods":
        return importlib.import_module("unalike.methods")
    if name in _HOMES:
        return getattr(importlib.import_module(f"unalike.api.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'unalike' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
