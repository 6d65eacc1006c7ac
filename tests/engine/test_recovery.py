"""A damaged checkpoint is noticed, and the run ends as it would have."""

import json
import shutil

import pytest

import unalike
from unalike import InputError

WIDE = {"method": "fedper", "model": {"name": "mlp", "hidden": [800]}}
LATE = {"schedule": {"kind": "async", "buffer": 2}, "clock": {"speed": {"low": 10, "high": 900}}}
PRIVATE = {
    "uplink": {"privacy": {"level": "client", "epsilon": 4}},
    "data": {"schema": {"classes": ["0", "1", "2"], "shape": [6]}},
}


def zero(path):
    content = bytearray(path.read_bytes())
    start = len(content) // 2
    content[start : start + 4096] = bytes(len(content[start : start + 4096]))
    path.write_bytes(content)


def change_a_digit(path):
    path.write_bytes(path.read_bytes().replace(b'"round": 2', b'"round": 1'))


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("checkpoints/method/server.2.*", zero),
        ("checkpoints/method/clients/1.*", zero),
        ("checkpoints/method/clients/1.*", lambda path: path.unlink()),
        ("checkpoints/method/checkpoint.json", change_a_digit),
        ("rounds.jsonl", change_a_digit),
    ],
    ids=["server", "client", "client-gone", "checkpoint", "log"],
)
def test_a_damaged_training_starts_again(go, unfinished, opened, clouds, caplog, pattern, damage):
    whole, out = go(clouds(), **WIDE), unfinished(clouds(), at=3, **WIDE)
    damage(max(out.glob(pattern)))
    assert unalike.resume(out, clouds(), workers=1) == whole.results
    assert [line["round"] for line in opened(out).lines()] == [1, 2, 3]
    assert "missing or damaged" in caplog.text


def test_an_empty_state_from_before_checksums_is_sound(unfinished, clouds, caplog):
    out = unfinished(clouds(), at=3, method="alone")
    at = json.loads((file := out / "checkpoints/method/checkpoint.json").read_text())
    file.write_text(
        json.dumps({k: v for k, v in at.items() if k not in ("crc32", "log", "log_crc")})
    )
    file.with_name("server.2.safetensors").write_bytes(b"")
    unalike.resume(out, clouds(), workers=1)
    assert "damaged" not in caplog.text


def test_a_sound_checkpoint_is_kept_beside_a_torn_file_of_the_next(unfinished, clouds, caplog):
    out = unfinished(clouds(), at=3, **WIDE)
    (out / "checkpoints/method/server.3.safetensors").write_bytes(b"torn")
    before = (out / "rounds.jsonl").read_bytes()
    unalike.resume(out, clouds(), workers=1)
    assert (out / "rounds.jsonl").read_bytes().startswith(before) and "damaged" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        LATE,
        {"downlink": {"compress": {"bits": 4}}, "uplink": {"compress": {"top_k": 0.2}}},
        {"method": "scaffold", "baselines": ["alone"], "train": {"lr": None}},
    ],
    ids=["async", "compressed", "searched"],
)
def test_no_one_damaged_file_changes_the_results(go, unfinished, clouds, tmp_path, settings):
    settings = WIDE | settings
    whole, out = go(clouds(), **settings), unfinished(clouds(), at=3, **settings)
    files = [path for path in out.rglob("*") if path.is_file() and path.stat().st_size]
    for number, file in enumerate(files):
        if file.name not in ("run.json", "experiment.toml"):
            copy = shutil.copytree(out, tmp_path / f"copy-{number}")
            zero(copy / file.relative_to(out))
            assert unalike.resume(copy, clouds(), workers=1) == whole.results, file
            assert not any(b"\0" in own.read_bytes() for own in copy.rglob("*.jsonl")), file


def test_under_privacy_the_lost_rounds_stay_paid_for(unfinished, clouds):
    out = unfinished(clouds(), at=3, rounds=6, **PRIVATE)
    zero(out / "checkpoints/method/server.2.safetensors")
    found = unalike.resume(out, clouds(), workers=1)
    assert found["training"]["rounds"] == 4 and found["privacy"]["releases"][0]["count"] == 6


def test_nothing_is_dropped_where_the_budget_cannot_pay_again(unfinished, clouds):
    out = unfinished(clouds(), at=3, **PRIVATE)
    sound = (file := out / "checkpoints/method/server.2.safetensors").read_bytes()
    zero(file)
    with pytest.raises(InputError, match="privacy budget"):
        unalike.resume(out, clouds(), workers=1)
    file.write_bytes(sound)
    assert unalike.resume(out, clouds(), workers=1)["training"]["rounds"] == 3
