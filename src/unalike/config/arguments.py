"""Python arguments as settings. Modules and builders are set aside, and named in their place."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from unalike.config.experiment import Experiment
from unalike.config.reading import anchored, experiment_from, merged, read_file, spelled_out
from unalike.core.errors import InputError
from unalike.models.factory import GIVEN


class PythonObjects:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.objects: dict[str, Any] = {}
        spelled = spelled_out({k: v for k, v in settings.items() if v is not None})
        # In one order, so that the same objects get the same names when a run is resumed.
        self.settings = anchored(self._plain(dict(sorted(spelled.items()))), Path.cwd())

    @property
    def doubles(self) -> bool:
        """Whether a module was given in float64, which the run should then not round away."""
        modules = [own for own in self.objects.values() if isinstance(own, nn.Module)]
        return any(p.dtype == torch.float64 for module in modules for p in module.parameters())

    def _plain(self, value: Any) -> Any:
        if callable(value):
            return self._name(value)
        if isinstance(value, Mapping):
            return {str(key): self._plain(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(inner) for inner in value]
        if isinstance(value, np.generic):
            return value.item()
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def _name(self, own: Any) -> str:
        for name, known in self.objects.items():
            if known is own:
                return name
        stem = GIVEN + getattr(own, "__name__", type(own).__name__).strip("<>")
        taken = sum(name.partition("#")[0] == stem for name in self.objects)
        name = f"{stem}#{taken + 1}" if taken else stem
        self.objects[name] = own
        return name


def experiment_for(
    source: Any, target: str | None, client: str | None, settings: Mapping[str, Any]
) -> tuple[Experiment, Any, PythonObjects]:
    """A command's settings, its data where that is in memory, and the objects among them."""
    named = (("target", target), ("client", client))
    columns = {key: name for key, name in named if name is not None}
    given = PythonObjects(merged(settings, {"data": columns}) if columns else settings)
    file, base = None, {}
    if isinstance(source, str | os.PathLike):
        if Path(source).suffix.lower() == ".toml":
            file, base = Path(source), read_file(Path(source).expanduser())
        else:
            base = PythonObjects({"data": {"source": source}}).settings
        source = None
    values = merged(base, given.settings)
    if given.doubles:
        values = merged({"train": {"dtype": "float64"}}, values)
    try:
        return experiment_from(values), source, given
    except InputError as error:
        raise InputError(f"{_blame(file, base, error)}: {error}") from None


def _blame(file: Path | None, own: dict[str, Any], error: InputError) -> str:
    """The file, if it has this fault without the overrides."""
    try:
        experiment_from(own)
    except InputError as alone:
        if file is not None and str(alone) == str(error):
            return str(file)
    return "In the settings"
