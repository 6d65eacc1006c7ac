"""What each side refuses of the other, and what never travels."""

import json
from functools import partial

import polars as pl
import pytest
import torch
from deploy.hooks import recording, tampering

import unalike
from unalike.deploy.https.invites import Invite

pytestmark = pytest.mark.slow


NETS = """
import os, pathlib, torch
pathlib.Path(__file__).with_name(f"ran-{os.getpid()}").touch()
def build(shape, outputs):
    return torch.nn.Linear(shape[0], outputs)
"""


def test_join_stops_at_a_bad_secret_or_certificate_and_sends_nothing(
    federation, settings, files, tmp_path
):
    real, other = (federation().serve(settings(), "abc") for _ in range(2))
    good, theirs, revoked = (json.loads(real.invite(name).read_text()) for name in "abc")
    stranger = json.loads(other.invite("a").read_text())
    unalike.revoke(real.hub, "c")
    for case, (invite, words) in enumerate(
        [
            (good | {"secret": ""}, '"secret" is missing'),
            (good | {"secret": stranger["secret"]}, "does not accept the secret"),
            (good | {"secret": theirs["secret"]}, "does not accept the secret"),
            (revoked, "does not accept the secret"),
            (good | {"url": stranger["url"]}, "certificate"),
        ]
    ):
        (tmp_path / "invite.json").write_text(json.dumps(invite))
        with pytest.raises(unalike.InputError, match=words) as refusal:
            unalike.join(tmp_path / "invite.json", files["a"], tmp_path / str(case), yes=True)
        assert not invite["secret"] or invite["secret"] not in str(refusal.value)
    for hub in (real, other):
        assert {line["event"] for line in hub.lines(file="log.jsonl")} <= {"invited", "revoked"}


def test_bad_repeated_and_stale_uploads_change_nothing(federation, settings, simulated, files):
    own = settings(uplink={"secure": False})
    real = federation().serve(own, files)
    for name, file in files.items():
        real.join(name, file, before=tampering if name == "b" else None)
    expected = {name: client["digest"] for name, client in simulated(own)["clients"].items()}
    assert real.finish().digests() == expected
    refused = [line for line in real.lines("b", "log.jsonl") if line["event"] == "reply-refused"]
    assert len(refused) == 3 * 14


def test_no_rare_cell_or_personal_tensor_travels_and_no_log_has_a_secret(
    federation, settings, files, tmp_path, opened
):
    frame = pl.read_csv(files["a"]).with_columns(pl.col("dose").cast(pl.Float64))
    frame[[0, 1, 2], "job"], frame[[3, 4, 5], "dose"] = "zebra-keeper", 1.2345678
    frame.write_csv(files["a"])
    own = settings(method="fedper", baselines=["alone"], uplink={"secure": False})
    real = federation().serve(own, files)
    for name, file in files.items():
        real.join(name, file, before=partial(recording, tmp_path / f"{name}.sent"))
    real.finish()
    sent = (tmp_path / "a.sent").read_bytes()
    assert b"nurse" in sent
    assert b"update/" in sent
    planted = (torch.tensor([1.2345678], dtype=kind) for kind in (torch.float32, torch.float64))
    for cell in (b"zebra", b"1.2345678", b"head.", *(own.numpy().tobytes() for own in planted)):
        assert cell not in sent
    kept = opened(real.folder / "a").weights("a")
    for row in kept["head.weight"]:
        assert row[:2].numpy().tobytes() not in sent
    shared = sum(own.numel() for name, own in kept.items() if not name.startswith("head."))
    updates = [own["sends"].get("update") for own in real.lines(file="log.jsonl") if "sends" in own]
    assert {own["numbers"] for own in updates if own} == {shared}
    secrets = [Invite.read(real.invite(name)).secret.encode() for name in files]
    secrets.append(json.loads((real.hub / "operator.json").read_text())["secret"].encode())
    assert secrets[0] in sent
    for path in real.folder.rglob("*"):
        if path.is_file() and not {"invite.json", "operator.json", "invites"} & set(path.parts):
            assert not any(secret in path.read_bytes() for secret in secrets), path


def test_a_site_runs_only_its_own_copy_of_code_and_may_keep_a_private_model(
    federation, settings, files, tmp_path
):
    for folder in ("theirs", "ours"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "nets.py").write_text(NETS)
    own = settings(method="pfedes", model=f"{tmp_path}/theirs/nets.py:build")
    real = federation().serve(own, "abc")
    assert "theirs" not in real.invite("a").read_text()
    real.join("a", files["a"])
    assert real.ended("a") == 2
    assert "--code" in real.said("a")
    assert not (real.folder / "a").exists()
    for name in "ab":
        real.join(name, files[name], "--code", tmp_path / "ours/nets.py")
    real.join("c", files["c"], "--model", "mlp-8")
    real.finish()
    assert len(list(tmp_path.glob("theirs/ran-*"))) == 1
    assert real.results("c")["clients"]["c"]["model"] == "mlp-8"
    assert unalike.predict(real.folder / "c", files["c"], "c").height
