import json
from pathlib import Path

import pytest

from unalike.core.errors import InputError
from unalike.deploy.https.audit_log import AuditLog
from unalike.deploy.https.invites import Invite, Roster, check_names


def opened(folder):
    (folder / "wire").mkdir(exist_ok=True)
    log = AuditLog.open(folder / "log.jsonl")
    roster = Roster(folder, Invite("", "https://localhost", None, ""), log, lambda _: None)
    roster.load()
    return roster


@pytest.mark.parametrize("step", range(6))
def test_a_kill_at_any_step_of_inviting_leaves_only_invites_that_work(tmp_path, monkeypatch, step):
    roster, steps, rename = opened(tmp_path), iter(range(99)), Path.replace

    def mortal(*paths):
        if next(steps) == step:
            raise KeyboardInterrupt
        return rename(*paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", mortal)
        roster.ensure(["a", "b"])
    early = [Invite.read(path) for path in tmp_path.glob("invites/*.json")]
    roster = opened(tmp_path)
    roster.ensure(["a", "b"])
    late = [Invite.read(path) for path in tmp_path.glob("invites/*")]
    assert len(late) == 2 and all(roster.admits(one.name, one.secret) for one in early + late)


def test_an_invite_that_was_handed_over_and_deleted_stays_good(tmp_path):
    path = opened(tmp_path).invite("a")
    invite = Invite.read(path)
    path.unlink()
    roster = opened(tmp_path)
    roster.ensure(["a"])
    assert roster.admits("a", invite.secret) and not path.exists()
    with pytest.raises(InputError, match='Did you mean "a"'):
        roster.drop("A")


def test_names_that_cannot_have_a_file_of_their_own_are_refused():
    check_names(["St Mary's", "Zürich 2", "console", "東京"])
    for name in ("", "..", "../a", "a\\b", "a\n", "a.", " a", "NUL", "com1.x", "é" * 101, "\udc80"):
        with pytest.raises(InputError, match="cannot name a site"):
            check_names([name])
    for pair in (["Bern", "BERN"], ["\u00e9", "e\u0301"]):
        with pytest.raises(InputError, match="share one file"):
            check_names(pair)


def test_an_invite_survives_notepad_and_a_bad_one_never_shows_its_secret(tmp_path):
    path = opened(tmp_path).invite("é")
    invite, text = Invite.read(path), path.read_text()
    assert invite.secret not in repr(invite)
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        assert Invite.read(path) == invite
    changes = [
        {"url": "http://x"},
        {"certificate": "é"},
        {"secret": "a\nb"},
        {"name": 1},
        {"format": 2},
    ]
    for bad in [
        "",
        "[]",
        "{}",
        text[:-4],
        *(json.dumps(json.loads(text) | one) for one in changes),
    ]:
        path.write_text(bad)
        with pytest.raises(InputError, match=r"é\.json") as caught:
            Invite.read(path)
        assert invite.secret not in str(caught.value)
    path.write_text(json.dumps(json.loads(text) | {"format": "1"}))
    with pytest.raises(InputError, match='"format" is damaged'):
        Invite.read(path)
    with pytest.raises(InputError, match="cannot be read"):
        Invite.read(tmp_path)
