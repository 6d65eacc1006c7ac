"""Python arguments as settings. Modules and builders are set aside, and named in their place."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from unalike.experiment.reading import anchored, spelled_out
from unalike.models.workshop import GIVEN


class Given:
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
