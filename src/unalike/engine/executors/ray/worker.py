"""The actor: a runtime on some node, which sees none of the driver's files."""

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
from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.executors.ray import scratch
from unalike.engine.executors.ray.cache import StateTransfer
from unalike.engine.executors.ray.code import unpack
from unalike.engine.requests import KNOWN_ERRORS, Batch, ClientReply
from unalike.engine.storage.state_store import state_file


@dataclass
class WorkerResult:
    """Outcomes, and what the runtime wrote: states by client, and model files by name."""

    replies: list[ClientReply]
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
        self._runtime = ClientRuntime(replace(Rows(**arrays), x=x, y=y), encoding, {})
        self._scratch = scratch.claim(f"{run}-{self.node()}")

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def run(
        self,
        batch: Batch,
        parcel: StateTransfer,
        code: bytes | None,
        delivered: Collection[str],
        indices: list[int],
        *messages: bytes,
    ) -> WorkerResult | Exception:
        """An error is returned, so that whatever Ray raises means that the worker is lost.

        `code` comes with the first batch of new settings. The driver has the `delivered` files.
        """
        try:
            if code is not None:
                self._runtime = ClientRuntime(
                    self._runtime.rows, self._runtime.encoding, unpack(code)
                )
            self._scratch.mkdir(mode=0o700, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._scratch) as desk:
                self._unpack(batch, parcel, Path(desk))
                batch = [replace(own, message=messages[i]) for own, i in zip(batch, indices)]
                return self._answer(batch, parcel, Path(desk), delivered)
        except Exception as error:
            # As the plain type: the driver may be unable to load a subclass.
            for kind in (CopyMissing, *KNOWN_ERRORS):
                if isinstance(error, kind):
                    return kind(str(error))
            return RuntimeError(f"A worker raised:\n{traceback.format_exc()}")

    def _unpack(self, batch: Batch, parcel: StateTransfer, desk: Path) -> None:
        for name in parcel.outdated:
            (self._scratch / name).unlink(missing_ok=True)
        for name, content in parcel.files.items():
            (self._scratch / name).write_bytes(content)
        for number, version in ((own.number, own.version) for own in batch):
            if version:
                try:
                    link = desk / state_file(number, version)
                    link.hardlink_to(self._scratch / parcel.reads[number])
                except FileNotFoundError as error:
                    raise CopyMissing(error) from None

    def _answer(
        self, batch: Batch, parcel: StateTransfer, desk: Path, delivered: Collection[str]
    ) -> WorkerResult:
        models = desk / "models"
        models.mkdir()
        stores = batch[0].models_folder and str(models)
        here = [replace(own, folder=str(desk), models_folder=stores) for own in batch]
        try:
            replies = self._runtime.handle_batch(here)
        except InputError as error:
            # A damaged copy is a copy of a damaged original, which is the one to restore.
            raise InputError(str(error).replace(str(desk), batch[0].folder)) from None
        states = {}
        for request, reply in zip(batch, replies):
            reply.content = bytes(reply.content)
            if reply.wrote_state:
                file = desk / state_file(request.number, request.tick)
                states[request.number] = file.read_bytes()
                file.replace(self._scratch / parcel.writes[request.number])
        new = (file for file in models.glob("*") if file.name not in delivered)
        return WorkerResult(replies, states, {file.name: file.read_bytes() for file in new})
