"""One training at a light site. Each question starts from the stored state that it names."""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from unalike.core import tensor_files
from unalike.core.checksums import is_sound
from unalike.core.errors import InputError, listed, quoted
from unalike.deploy.https.bodies import Body
from unalike.deploy.light.trainer import Array, Brief, Mapped, Trainer, inward, outward

_MODEL = "model/"


class NotFinite(Exception):
    def __str__(self) -> str:
        # The coordinator knows a diverged site by these words.
        return "its numbers became NaN or infinite"


def seed_of(*key: object) -> int:
    """Small enough for any framework."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4]) >> 1


class LightTraining:
    def __init__(self, trainer: Trainer, brief: Brief, folder: Path) -> None:
        self._trainer, self._brief, self._folder = trainer, brief, folder
        self._shared: dict[str, Mapped] = {}
        folder.mkdir(parents=True, exist_ok=True)

    def has_lost(self, version: int) -> bool:
        """Whether that state is missing or damaged. The first is never made again."""
        return version > 0 and not is_sound(self._state(version))

    def begin(self, task: Mapping[str, Any], message: Body) -> None:
        """Give the trainer the task's version of the private weights, and the shared ones."""
        self._shared, weights = self._mapping(message), self.weights()
        # First, so that a wrong map stores nothing and can be mended.
        shared = {
            self._shared[key].name: inward(key, tensor, self._shared[key], weights)
            for key, tensor in self._received(message)
        }
        # A reply that never counts must be undone, and so must the very first.
        if not self._state(0).exists():
            tensor_files.save_arrays(self._state(0), self._private(weights), checksum=True)
        for path in self._folder.glob("[1-9]*.safetensors"):
            if int(path.stem) not in task["keep"]:
                path.unlink()
        given = tensor_files.load_arrays(self._state(task["version"]))
        forms = {name: own.shape for name, own in self._private(weights).items()}
        if forms != {name: own.shape for name, own in given.items()}:
            raise InputError(
                f"The trainer's private weights are not those stored in {self._folder}. Build the "
                "model that this site began with, with the same names."
            )
        self._trainer.set(given | shared)

    def train(
        self, task: Mapping[str, Any], message: Body, x: Array, y: Array, spool: Path
    ) -> tuple[bool, Body]:
        """Whether there is a new state, and the reply. Raises NotFinite."""
        self._trainer.train(x, y, seed_of(self._brief.seed, task["round"], task["tick"]))
        weights = self.weights()
        sent = tensor_files.read_forms(message.path or message.read())
        forms = tuple(
            (f"{'buffers' if mapped.buffer else 'update'}/{key}", *sent[_MODEL + key])
            for key, mapped in self._shared.items()
        )
        # One at a time, so that a large model is not held twice.
        changes = map(tensor_files.raw_bytes, self._changes(message, weights))
        reply = Body.of(chain([tensor_files.write_header(forms)], changes), spool)
        if private := {name: finite(own) for name, own in self._private(weights).items()}:
            tensor_files.save_arrays(self._state(task["tick"]), private, checksum=True)
        return bool(private), reply

    def outputs(self, x: Array) -> Array:
        wanted = (len(x), self._brief.classes or 1)
        found = np.asarray(self._trainer.predict(x), np.float64) if len(x) else np.zeros(wanted)
        if found.shape != wanted:
            raise InputError(f"The trainer's predict() gave {found.shape}. Let it give {wanted}.")
        return found

    def weights(self) -> dict[str, Array]:
        return {name: np.asarray(own) for name, own in self._trainer.get().items()}

    def _changes(self, message: Body, weights: Mapping[str, Array]) -> Iterator[Array]:
        """The message is read again, since the trainer may have changed what it was given."""
        for key, old in self._received(message):
            mapped = self._shared[key]
            new = outward(weights[mapped.name], old, mapped)
            yield finite(new if mapped.buffer else np.subtract(new, old, out=old))

    def _mapping(self, message: Body) -> dict[str, Mapped]:
        try:
            forms = tensor_files.read_forms(message.path or message.read())
        except ValueError as error:
            raise InputError(
                f"The coordinator's message is not safetensors: {error}. Check that both sides "
                "run the same version of unalike."
            ) from None
        shapes = {key.removeprefix(_MODEL): shape for key, (_, shape) in forms.items()}
        names = self._trainer.names if shapes else {}
        if lacking := [key for key in shapes if key not in names or _MODEL + key not in forms]:
            words = ", ".join(f"{quoted(key, 200)} {shapes[key]}" for key in lacking[:40])
            raise InputError(
                f"The run shares {len(lacking)} tensors that the trainer's names lack: {words}. "
                "Map each to one of its weights."
            )
        places = {key: own for key in shapes if (own := names[key]) is not None}
        found = {key: Mapped(own) if isinstance(own, str) else own for key, own in places.items()}
        taken = [mapped.name for mapped in found.values()]
        if len(set(taken)) < len(taken):
            twice = sorted({name for name in taken if taken.count(name) > 1})
            raise InputError(f"The trainer's names map two tensors to {listed(twice)}. Mend them.")
        return found

    def _received(self, message: Body) -> Iterator[tuple[str, Array]]:
        for key, tensor in tensor_files.read(message.path or message.read()):
            if (name := key.removeprefix(_MODEL)) in self._shared:
                yield name, tensor

    def _private(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        shared = {mapped.name for mapped in self._shared.values()}
        return {name: own for name, own in weights.items() if name not in shared}

    def _state(self, version: int) -> Path:
        return self._folder / f"{int(version)}.safetensors"


def finite(array: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        if not np.isfinite(array.sum(dtype=np.float64)):
            raise NotFinite
    return array
