import pytest
import torch
from safetensors.torch import load

from unalike.core.messages import decode, encode, pieces
from unalike.core.tensor_files import is_sound, verified, with_checksum

MESSAGES = [{"model": {"w": torch.arange(3.0)}}, {}]


@pytest.mark.parametrize("message", MESSAGES)
def test_a_file_with_a_checksum_is_still_safetensors(message):
    content = b"".join(with_checksum(pieces(message)))
    assert [own.tolist() for own in load(content).values()] == [[0, 1, 2]] * len(message)
    assert encode(decode(verified(bytearray(content)))) == encode(message)


@pytest.mark.parametrize("message", MESSAGES)
def test_a_change_to_any_byte_and_any_cut_are_noticed(tmp_path, message):
    content, file = b"".join(with_checksum(pieces(message))), tmp_path / "state"
    file.write_bytes(content)
    assert is_sound(file)
    for place in range(len(content)):
        changed = bytearray(content)
        changed[place] ^= 1
        for damaged in (changed, content[:place]):
            file.write_bytes(damaged)
            assert not is_sound(file), place


def test_a_file_without_a_checksum_is_taken_as_it_is(tmp_path):
    (file := tmp_path / "state").write_bytes(content := encode(MESSAGES[0]))
    assert is_sound(file) and verified(bytearray(content)) == content
