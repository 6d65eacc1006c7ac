import numpy as np
import pytest
import safetensors.numpy
import torch

from unalike import InputError
from unalike.core import tensor_files
from unalike.core.messages import decode_checked, digest, encode

ARRAYS = {"b": np.arange(6.0).reshape(2, 3).T.copy(), "a": np.array(7), "c": np.zeros((0, 2), "f")}


def test_arrays_give_the_bytes_and_the_digest_of_tensors():
    arrays = ARRAYS | {"b": np.asfortranarray(ARRAYS["b"])}
    tensors = {name: torch.tensor(array) for name, array in ARRAYS.items()}
    assert encode({"m": arrays}) == encode({"m": tensors}) and digest(arrays) == digest(tensors)
    np.testing.assert_equal(safetensors.numpy.load(b"".join(tensor_files.pieces(arrays))), ARRAYS)


@pytest.mark.parametrize("arrays", [ARRAYS, {}])
@pytest.mark.parametrize("checksum", [False, True])
def test_saved_arrays_load(tmp_path, arrays, checksum):
    tensor_files.save_arrays(tmp_path / "file", arrays, checksum)
    loaded = tensor_files.load_arrays(tmp_path / "file")
    np.testing.assert_equal(loaded, arrays)
    assert all(array.flags.writeable for array in loaded.values())


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_another_machines_tensors_keep_their_order_which_decides_how_sums_round(
    tmp_path, framework
):
    names = list("qwertyuiopasdfgh")
    content = encode({"update": dict.fromkeys(names, np.ones(2))})
    (tmp_path / "file").write_bytes(content)
    for source in (content, tmp_path / "file"):
        assert list(decode_checked(source, framework)["update"]) == names


def test_a_file_cut_short_is_not_read():
    with pytest.raises(ValueError, match="deserializing"):
        tensor_files.read_forms(encode({"m": ARRAYS})[:-1])


def test_a_type_that_cannot_be_stored_is_named():
    with pytest.raises(InputError, match='"w" is complex128'):
        tensor_files.pieces({"w": np.ones(2, complex)})
