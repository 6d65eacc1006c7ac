"""The actor: a client runtime on some node, which sees none of the driver's files."""

import os
import tempfile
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
from unalike.engine.executors.processes import make_portable
from unalike.engine.executors.ray.code import unpack
from unalike.engine.requests import Batch, ClientReply
from unalike.engine.storage.state_store import state_file

_LARGE = 100_000


@dataclass
class WorkerResult:
    """Replies, and what the runtime wrote: shared states by client, and model files by name."""

    replies: list[ClientReply]
    states: dict[int, Any]
    models: dict[str, bytes]


def share(content: bytes) -> Any:
    """A reference into this node's object store, or for small content the content itself."""
    return ray.put(content) if len(content) > _LARGE else content


def fetch(shared: Any) -> bytes:
    return ray.get(shared) if isinstance(shared, ray.ObjectRef) else shared


def share_rows(rows: Rows) -> Any:
    """Ray maps NumPy's arrays from shared memory, where it would copy a tensor for each worker."""
    return ray.put(vars(rows) | {"x": rows.x.numpy(), "y": rows.y.numpy()})


class Worker:
    def __init__(self, arrays: dict[str, Any], encoding: Encoding, cuda: bool) -> None:
        if not cuda:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        system.keep_freed_memory()
        torch.set_num_threads(1)
        # The arrays are read-only, and nothing writes to rows.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            x, y = torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])
        self._rows, self._encoding = replace(Rows(**arrays), x=x, y=y), encoding
        self._runtime = ClientRuntime(self._rows, encoding, {})

    def get_node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def run(
        self, batch: Batch, states: dict[int, Any], code: bytes | None, delivered: Collection[str]
    ) -> WorkerResult | Exception:
        """An error is returned, so that whatever Ray raises means that something was lost.

        `code` comes with the first batch of new settings. The driver has the `delivered` files.
        """
        messages = {shared: fetch(shared) for shared in {own.message for own in batch}}
        batch = [replace(own, message=messages[own.message]) for own in batch]
        states = {number: fetch(state) for number, state in states.items()}
        try:
            if code is not None:
                self._runtime = ClientRuntime(self._rows, self._encoding, unpack(code))
            with tempfile.TemporaryDirectory(prefix="unalike-ray-") as folder:
                return self._run_in(Path(folder), batch, states, delivered)
        except Exception as error:
            return make_portable(error)

    def _run_in(
        self, folder: Path, batch: Batch, states: dict[int, bytes], delivered: Collection[str]
    ) -> WorkerResult:
        """`folder` stands in for the run directory."""
        for own in batch:
            if own.version:
                (folder / state_file(own.number, own.version)).write_bytes(states[own.number])
        (models := folder / "models").mkdir()
        models_folder = batch[0].models_folder and str(models)
        here = [replace(own, folder=str(folder), models_folder=models_folder) for own in batch]
        try:
            replies = self._runtime.handle_batch(here)
        except InputError as error:
            # A damaged copy is a copy of a damaged original, which is the one to restore.
            raise InputError(str(error).replace(str(folder), batch[0].folder)) from None
        written = {
            own.number: share((folder / state_file(own.number, own.tick)).read_bytes())
            for own, reply in zip(batch, replies)
            if reply.wrote_state
        }
        return WorkerResult(
            [replace(reply, content=bytes(reply.content)) for reply in replies],
            written,
            {
                file.name: file.read_bytes()
                for file in models.iterdir()
                if file.name not in delivered
            },
        )
