"""The user's models and methods, packed for nodes that do not have the user's files."""

import json
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle

from unalike.core.errors import InputError, printable
from unalike.core.registry import METHODS, RegisteredMethod
from unalike.models import user_models

_ON_EVERY_NODE = ("unalike", "torch", "ray", "cloudpickle")
"""These go by name even where they are installed from a working copy."""


class CodePacker:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = dict(objects)

    def pack(self, settings: str) -> bytes:
        """All that a runtime needs for these settings, beyond installed packages."""
        experiment = json.loads(settings)
        for name in _find_strings([experiment["model"], experiment["method"]]):
            if ".py:" in name and name not in self._objects:
                self._objects[name] = user_models.from_file(name)
        name = experiment["method"]["name"]
        try:
            with _own_modules_by_value():
                return cloudpickle.dumps(
                    (self._objects, name, METHODS[name].recipe if name in METHODS else None)
                )
        except Exception as error:
            raise InputError(
                f"Your model or method cannot be sent to Ray's workers: {printable(str(error))}. "
                "Keep open files, locks and the like out of it, or install it on every node."
            ) from error


def unpack(packed: bytes) -> dict[str, Any]:
    """Register the method, and return a runtime's `objects`."""
    try:
        objects, name, recipe = cloudpickle.loads(packed)
    except ImportError as error:
        raise InputError(
            f"A Ray node cannot load your model or method: {printable(str(error))}. "
            "Install the same packages on every node."
        ) from error
    if recipe is not None:
        METHODS[name] = RegisteredMethod(name, recipe)
    return objects


def _find_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _find_strings(inner)


@contextmanager
def _own_modules_by_value() -> Iterator[None]:
    """By default only `__main__` travels whole, and any other module by its name."""
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    installed = tuple(f"{Path(folder)}/" for folder in folders)
    skipped = cloudpickle.list_registry_pickle_by_value()
    modules = []
    for name, module in list(sys.modules.items()):
        # Through the dictionary, since lazy modules import whatever they are asked for.
        fields = getattr(module, "__dict__", {})
        file = str(fields.get("__file__"))
        if (
            fields.get("__name__") == name
            and file.endswith(".py")
            and Path(file).is_absolute()
            and not file.startswith(installed)
            and name.partition(".")[0] not in _ON_EVERY_NODE
            and name not in skipped
        ):
            modules.append(module)
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
