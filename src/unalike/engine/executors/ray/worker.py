"""The actor: a host on some node, which sees none of the driver's files."""

import os
import tempfile
import traceback
import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
import torch

from unalike.core.errors import InputError
from unalike.data.encoding.encoding import Encoding
from unalike.data.rows import Rows
from unalike.engine import system
from unalike.engine.batches import KNOWN_ERRORS, ClientBatch, ClientOutcome
from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.executors.ray import scratch
from unalike.engine.executors.ray.cache import StateTransfer
from unalike.engine.executors.ray.code import unpack
from unalike.engine.storage.state_store import state_file


@dataclass
class WorkerResult:
    """Outcomes, and what the host wrote: states by client, and model files by name."""

    outcomes: list[ClientOutcome]
    states: dict[int, bytes]
    models: dict[str, bytes]


class CopyMissing(Exception):
    """Something has cleared the node's scratch folder. The driver sends the state again."""


def as_arrays(rows: Rows) -> dict[str, Any]:
    """Ray maps NumPy's arrays from shared memory, where it would copy a tensor for each worker."""
    return vars(rows) | {"x": rows.x.numpy(), "y": rows.y.numpy()}


class Worker:
    def __init__(self, arrays: dict[str, Any], encoding: Encoding, run: str, cuda: bool) -> None:
        if not cuda:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        system.keep_freed_memory()
        torch.set_num_threads(1)
        # The arrays are read-only, and nothing writes to rows.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            x, y = torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])
        self._host = ClientRuntime(replace(Rows(**arrays), x=x, y=y), encoding, {})
        self._scratch = scratch.claim(f"{run}-{self.node()}")

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def run(
        self,
        order: ClientBatch,
        parcel: StateTransfer,
        code: bytes | None,
        delivered: Collection[str],
        *messages: bytes,
    ) -> WorkerResult | Exception:
        """An error is returned, so that whatever Ray raises means that the worker is lost.

        `code` comes with the first order of new settings. The driver has the `delivered` files.
        """
        try:
            if code is not None:
                self._host = ClientRuntime(self._host.rows, self._host.encoding, unpack(code))
            self._scratch.mkdir(mode=0o700, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._scratch) as desk:
                self._unpack(order, parcel, Path(desk))
                order = replace(order, messages=list(messages))
                return self._answer(order, parcel, Path(desk), delivered)
        except Exception as error:
            # As the plain type: the driver may be unable to load a subclass.
            for kind in (CopyMissing, *KNOWN_ERRORS):
                if isinstance(error, kind):
                    return kind(str(error))
            return RuntimeError(f"A worker raised:\n{traceback.format_exc()}")

    def _unpack(self, order: ClientBatch, parcel: StateTransfer, desk: Path) -> None:
        for name in parcel.outdated:
            (self._scratch / name).unlink(missing_ok=True)
        for name, content in parcel.files.items():
            (self._scratch / name).write_bytes(content)
        for number, _, version, _ in order.seats:
            if version:
                try:
                    link = desk / state_file(number, version)
                    link.hardlink_to(self._scratch / parcel.reads[number])
                except FileNotFoundError as error:
                    raise CopyMissing(error) from None

    def _answer(
        self, order: ClientBatch, parcel: StateTransfer, desk: Path, delivered: Collection[str]
    ) -> WorkerResult:
        models, here = desk / "models", replace(order, folder=str(desk))
        if order.models_folder is not None:
            models.mkdir()
            here.models_folder = str(models)
        try:
            outcomes = self._host.run(here)
        except InputError as error:
            # A damaged copy is a copy of a damaged original, which is the one to restore.
            raise InputError(str(error).replace(here.folder, order.folder)) from None
        states = {}
        for seat, outcome in zip(order.seats, outcomes):
            outcome.reply = bytes(outcome.reply)
            if outcome.wrote_state:
                file = desk / state_file(seat.number, order.tick)
                states[seat.number] = file.read_bytes()
                file.replace(self._scratch / parcel.writes[seat.number])
        new = (file for file in models.glob("*") if file.name not in delivered)
        return WorkerResult(outcomes, states, {file.name: file.read_bytes() for file in new})
