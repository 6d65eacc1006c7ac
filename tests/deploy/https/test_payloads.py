import hashlib

import pytest

from unalike.deploy.https.payloads import PIECE, Body, Payload


@pytest.mark.parametrize(("count", "files"), [(1, 0), (PIECE, 1)])
def test_a_body_counts_bytes_and_takes_its_file_with_it(tmp_path, count, files):
    numbers = memoryview(b"12345678" * count).cast("f", (count, 2))
    body, whole = Body.of([b"a", numbers, bytearray(b"z")], tmp_path), b"a" + bytes(numbers) + b"z"
    assert (body.size, body.sha256) == (len(whole), hashlib.sha256(whole).hexdigest())
    assert body.read() == whole and b"".join(Payload.of({}, body).pieces()) == b"{}" + whole
    assert len(list(tmp_path.iterdir())) == files
    del body
    assert list(tmp_path.iterdir()) == []


def test_a_body_that_fails_halfway_leaves_no_file(tmp_path):
    with pytest.raises(ZeroDivisionError):
        Body.of((bytes(2 * PIECE // n) for n in (1, 0)), tmp_path)
    assert list(tmp_path.iterdir()) == []
