"""The trainer that a user writes in their own framework, and one training of it at a light site.

Each question starts from the stored state that it names.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from unalike.core import tensor_files
from unalike.core.channels import Channel, Channels
from unalike.core.errors import InputError, listed, quoted
from unalike.core.files import write_record
from unalike.core.messages import Bytes, decode_checked, digest, pieces
from unalike.core.metrics import Array, Metric, validation_sums
from unalike.data.encoding.encoding import Target
from unalike.deploy.https.payloads import Body
from unalike.deploy.protocol.tasks import Done, Work
from unalike.deploy.site.handler import NotFinite, SiteTraining
from unalike.disclosure.declarations import Scope
from unalike.disclosure.gate import not_agreed
from unalike.disclosure.minimums import fewest_to_send
from unalike.engine.requests import DELIVER, VALIDATE

_MODEL = "model/"
_CHANNELS = {"update": Channel(None, kind="update"), "buffers": Channel(None)}
_CHANNELS |= dict.fromkeys(("validation", "improved"), Channel(None, "sum"))


@dataclass(frozen=True, kw_only=True)
class Brief:
    """One training, for which a trainer is built. `method` and `train` are the experiment's tables.

    `shape` is one encoded row's, and `classes` is None where the target is a number. `model` is
    the one that a PyTorch site would have. Under the method "alone", nothing is shared.
    """

    site: str
    shape: tuple[int, ...]
    classes: int | None
    model: str
    method: Mapping[str, Any]
    train: Mapping[str, Any]
    seed: int


@dataclass(frozen=True)
class Mapped:
    """The trainer's weight `name` is the shared tensor with its `axes` in another order.

    With a `shape`, the tensor is given that first, and the weight's own shape last. A `buffer`,
    such as a running mean, travels as its value and not as an update.
    """

    name: str
    axes: tuple[int, ...] | None = None
    _: KW_ONLY
    shape: tuple[int, ...] | None = None
    buffer: bool = False


class Trainer(Protocol):
    @property
    def names(self) -> Mapping[str, str | Mapped | None]:
        """For each tensor that the run shares, its weight here, or None to pass it over."""

    def get(self) -> Mapping[str, Array]:
        """Every weight. Those that the run does not share are the site's private state."""

    def set(self, weights: dict[str, Array]) -> None:
        """Replace these weights. The arrays are the trainer's to keep."""

    def train(self, x: Array, y: Array, seed: int) -> None:
        """One round, on class indices or scaled numbers. Only weights may outlast it."""

    def predict(self, x: Array) -> Array:
        """(rows, classes) logits, or (rows, 1) scaled numbers."""


def to_weight(key: str, tensor: Array, mapped: Mapped, weights: Mapping[str, Array]) -> Array:
    """The shared tensor `key` as the trainer's weight."""
    place = f"The trainer's names map {quoted(key)} to {quoted(mapped.name)}"
    if mapped.name not in weights:
        raise InputError(f"{place}, which its get() does not give. Mend the name.")
    own = weights[mapped.name]
    try:
        turned = _turned(tensor, mapped)
        turned = turned.reshape(own.shape) if mapped.shape else turned
    except ValueError:
        turned = None
    if turned is None or turned.shape != own.shape:
        raise InputError(
            f"{place}. The first is {tensor.shape} and the second {own.shape}, and the map does "
            "not turn one into the other. Mend the model, or the axes of light.Mapped."
        )
    return np.asarray(turned, own.dtype, order="C")


def to_shared(weight: Array, received: Array, mapped: Mapped) -> Array:
    """The inverse of `to_weight`."""
    back = np.reshape(weight, _turned(received, mapped).shape)
    back = back.transpose(np.argsort(mapped.axes)) if mapped.axes else back
    return back.reshape(received.shape).astype(received.dtype, copy=False)


def _turned(tensor: Array, mapped: Mapped) -> Array:
    tensor = tensor.reshape(mapped.shape) if mapped.shape else tensor
    return tensor.transpose(mapped.axes) if mapped.axes else tensor


@dataclass(frozen=True)
class Scorer:
    """`outputs` are logits, or one column of standardised numbers. `y` is encoded."""

    metric: Metric
    target: Target

    def score(self, outputs: Array, y: Array) -> float | None:
        return self.metric.score(*self._decode(outputs, y))

    def sums(self, outputs: Array, y: Array) -> Array:
        if self.target.classes:
            known, losses = y >= 0, -_log_softmax(outputs)[np.arange(len(y)), y]
        else:
            known, losses = np.ones(len(y), bool), 0.5 * (outputs[:, 0] - y) ** 2
        return validation_sums(self.metric, known, losses, *self._decode(outputs, y), all_rows=True)

    def _decode(self, outputs: Array, y: Array) -> tuple[Array, Array]:
        if self.target.classes:
            return np.exp(_log_softmax(outputs)).astype(np.float32), y
        return outputs[:, 0] * self.target.scale, y.astype(np.float64) * self.target.scale


def _log_softmax(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


class EncodedRows(NamedTuple):
    """By split: inputs and targets, and the number of each row's person."""

    splits: Mapping[str, tuple[Array, Array]]
    people: Mapping[str, Array]
    scorer: Scorer


def derive_seed(*key: object) -> int:
    """Small enough for any framework."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4]) >> 1


class LightTraining(SiteTraining):
    def __init__(
        self, trainer: Trainer, brief: Brief, rows: EncodedRows, scope: Scope, folder: Path
    ) -> None:
        self._trainer, self._brief, self._rows = trainer, brief, rows
        self.scope, self.masked = scope, any(own.masked for own in scope.methods)
        self.sign, self.folder, self.states = rows.scorer.metric.sign, folder, folder
        self._shared: dict[str, Mapped] = {}

    def run(self, task: Work, version: int, message: Body) -> tuple[Done, Iterable[Bytes] | None]:
        if task.op not in ("train", VALIDATE, DELIVER):
            raise not_agreed(f"the question {quoted(task.op)}")
        # A delivery that stores nothing would serve only a choice among methods.
        if task.op != DELIVER or task.store:
            self._load(version, message)
        if task.op == "train":
            return self._train(task, message)
        if task.op == VALIDATE:
            return Done(), pieces({"validation": {"sums": self._validate()}})
        if task.store:
            (x, y), weights = self._rows.splits["test"], self._weights()
            tensor_files.save_arrays(self.folder / "model.safetensors", weights)
            found = {"score": self._rows.scorer.score(self._predict(x), y)}
            write_record(self.folder / "delivered.json", found | {"digest": digest(weights)})
        return Done(), None

    def decode_reply(self, task: Work, content: Bytes) -> tuple[dict[str, Any], Channels]:
        reply = decode_checked(bytes(content), "numpy")
        return reply, {name: replace(_CHANNELS[name], like=own) for name, own in reply.items()}

    def _load(self, version: int, message: Body) -> None:
        """Give the trainer that version of the private weights, and the shared ones."""
        self._shared, weights = self._mapping(message), self._weights()
        # First, so that a wrong map stores nothing and can be mended.
        shared = {
            self._shared[key].name: to_weight(key, tensor, self._shared[key], weights)
            for key, tensor in self._received(message)
        }
        # A reply that never counts must be undone, and so must the very first.
        if not self.state_file(0).exists():
            tensor_files.save_arrays(self.state_file(0), self._private(weights), checksum=True)
        given = tensor_files.load_arrays(self.state_file(version))
        forms = {name: own.shape for name, own in self._private(weights).items()}
        if forms != {name: own.shape for name, own in given.items()}:
            raise InputError(
                f"The trainer's private weights are not those stored in {self.folder}. Build the "
                "model that this site began with, with the same names."
            )
        self._trainer.set(given | shared)

    def _train(self, task: Work, message: Body) -> tuple[Done, Iterable[Bytes]]:
        # Copies, since a trainer may shuffle them in place.
        x, y = (own.copy() for own in self._rows.splits["train"])
        self._trainer.train(x, y, derive_seed(self._brief.seed, task.round, task.tick))
        weights = self._weights()
        sent = tensor_files.read_forms(message.path or message.read())
        forms = tuple(
            (f"{'buffers' if mapped.buffer else 'update'}/{key}", *sent[_MODEL + key])
            for key, mapped in self._shared.items()
        )
        # One at a time, so that a large model is not held twice.
        changes = map(tensor_files.raw_bytes, self._changes(message, weights))
        if private := {name: _check_finite(own) for name, own in self._private(weights).items()}:
            tensor_files.save_arrays(self.state_file(task.tick), private, checksum=True)
        few = self._count_people("train") < fewest_to_send(self.scope.min_count)
        withheld = few and bool(forms) and not self.masked
        done = Done(wrote_state=bool(private), trained=True, withheld=withheld)
        return done, chain([tensor_files.write_header(forms)], changes)

    def _validate(self) -> Array:
        (x, y), scorer = self._rows.splits["validation"], self._rows.scorer
        known = y >= 0 if scorer.target.classes else ...
        if self._count_people("validation", known) < self.scope.min_count:
            return np.zeros(4)
        return _check_finite(scorer.sums(self._predict(x), y))

    def _count_people(self, split: str, among: Any = ...) -> int:
        return len(np.unique(self._rows.people[split][among]))

    def _predict(self, x: Array) -> Array:
        wanted = (len(x), self._brief.classes or 1)
        found = np.asarray(self._trainer.predict(x), np.float64) if len(x) else np.zeros(wanted)
        if found.shape != wanted:
            raise InputError(f"The trainer's predict() gave {found.shape}. Let it give {wanted}.")
        return found

    def _weights(self) -> dict[str, Array]:
        return {name: np.asarray(own) for name, own in self._trainer.get().items()}

    def _changes(self, message: Body, weights: Mapping[str, Array]) -> Iterator[Array]:
        """The message is read again, since the trainer may have changed what it was given."""
        for key, old in self._received(message):
            mapped = self._shared[key]
            new = to_shared(weights[mapped.name], old, mapped)
            yield _check_finite(new if mapped.buffer else np.subtract(new, old, out=old))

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


def _check_finite(array: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        if not np.isfinite(array.sum(dtype=np.float64)):
            raise NotFinite
    return array
