"""The system refuses each of these writes in the middle, as it does on a full disk."""

import errno

import pytest
import torch

from unalike.core import files
from unalike.deploy.https.audit_log import AuditLog
from unalike.deploy.https.payloads import PIECE, BodyWriter
from unalike.deploy.site.handler import HeldReplies
from unalike.engine.storage import state_store
from unalike.engine.storage.journal import Journal

resource = pytest.importorskip("resource")

LIMIT = 1 << 22
LARGE = LIMIT + PIECE


def spool(path):
    with BodyWriter(path) as body:
        body.add(bytes(LARGE))


WRITERS = {
    "result": lambda path: files.replace_file(path, bytes(LARGE)),
    "record": lambda path: files.write_record(path, {"note": "x" * LARGE}),
    "state": lambda path: state_store.write_file(path, {"own": {"w": torch.zeros(LARGE // 4)}}),
    "journal": lambda path: Journal.open(path).append({"note": "x" * LARGE}),
    "log": lambda path: AuditLog.open(path).add("note", text="x" * LARGE),
    "held reply": lambda path: HeldReplies(path).hold({"op": "train"}, bytes(LARGE)),
    "body": spool,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_failed_write_names_its_file_and_leaves_no_draft(tmp_path, writer):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (LIMIT, before[1]))
    try:
        with pytest.raises(OSError) as caught:
            WRITERS[writer](tmp_path / "file")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert caught.value.errno == errno.EFBIG and str(tmp_path / "file") in str(caught.value)
    assert not list(tmp_path.glob("*.part"))


def test_a_name_that_cannot_be_taken_leaves_no_draft(tmp_path):
    (tmp_path / "file").mkdir()
    with pytest.raises(IsADirectoryError) as caught:
        files.write_json(tmp_path / "file", {})
    assert ".part" not in str(caught.value) and len(list(tmp_path.iterdir())) == 1
