import pytest

from unalike.core.errors import InputError
from unalike.deploy.https.audit_log import AuditLog, verify


def written(path, events="abcd"):
    log = AuditLog.open(path)
    for event in events:
        log.add(event, site="x")
    log.sync()
    return log


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda a, b, c, d: [a, b.replace(b'"x"', b'"y"'), c, d], "line 2 was changed"),
        (lambda a, b, c, d: [a, b, c, d.replace(b",", b", ", 1)], "line 4 was changed"),
        (lambda a, b, c, d: [b, c, d], "line 1 was removed"),
        (lambda a, b, c, d: [a, c, b, d], "line 2 was removed or moved"),
        (lambda a, b, c, d: [a, b, c], "line 4 was removed"),
        (lambda a, b, c, d: [a, b, c, d[:-9]], "line 4 was removed or cut"),
        (lambda a, b, c, d: [], "line 1 was removed"),
    ],
)
def test_the_first_line_at_fault_is_named_and_the_log_is_not_extended(tmp_path, edit, fault):
    path = written(tmp_path / "log.jsonl").path
    path.write_bytes(b"".join(edit(*path.read_bytes().splitlines(keepends=True))))
    for reader in (AuditLog.open, verify):
        with pytest.raises(InputError, match=fault):
            reader(path)


def test_a_line_from_another_log_does_not_fit(tmp_path):
    ours, theirs = written(tmp_path / "1.jsonl").path, written(tmp_path / "2.jsonl", "aXcd").path
    lines = ours.read_bytes().splitlines(keepends=True)
    lines[1] = theirs.read_bytes().splitlines(keepends=True)[1]
    ours.write_bytes(b"".join(lines))
    with pytest.raises(InputError, match=r"line [12] was replaced"):
        verify(ours)


@pytest.mark.parametrize("killed", [False, True])
def test_a_torn_last_line_is_no_tampering(tmp_path, killed):
    log = written(tmp_path / "log.jsonl", "ab")
    with log.path.open("ab") as file:
        file.write(b'{"n":3,"ti')
    assert len(verify(log.path)) == 2
    (AuditLog.open(log.path) if killed else log).add("c")
    assert [entry["event"] for entry in verify(log.path)] == ["a", "b", "c"]


def test_a_log_that_was_written_afresh_is_caught_by_the_other_side(tmp_path):
    ours, theirs = written(tmp_path / "1.jsonl"), AuditLog.open(tmp_path / "2.jsonl")
    theirs.add("seen", site="x", peer=ours.mark)
    theirs.add("seen", site="another", peer="9:" + "0" * 64)
    assert len(verify(ours.path, theirs.path)) == 4
    (tmp_path / "1.head").unlink()
    with pytest.raises(InputError, match=r"1\.head is missing"):
        verify(ours.path)
    ours.path.unlink()
    assert len(verify(written(ours.path, "abcX").path)) == 4
    with pytest.raises(InputError, match="line 4 is not the line"):
        verify(ours.path, theirs.path)
