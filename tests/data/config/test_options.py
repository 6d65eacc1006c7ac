"""`data.pixels` and `data.public`."""

import numpy as np
import pytest
import torch
from new_inputs import inputs_of

from unalike.core.errors import InputError
from unalike.data.encoding.encoding import Encoding

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 1, 3, 3), dtype=np.uint8)
IMAGES = {"a": (PIXELS, np.arange(40) % 2)}


def test_pixels_are_scaled_to_the_range_in_training_and_after(ready):
    prepared = ready(IMAGES, pixels=[0, 2])
    np.testing.assert_allclose(prepared.rows.x, PIXELS[prepared.rows.origin] / 127.5, atol=1e-6)
    stored = Encoding.from_json(prepared.encoding.to_json())
    assert torch.equal(inputs_of(stored, PIXELS[prepared.rows.origin]), prepared.rows.x)
    assert ready(source="digits", pixels=[0, 1]).rows.x.aminmax() == (0, 1)


def test_the_usual_range_is_not_stored(ready):
    usual = {"kind": "array", "shape": [1, 3, 3], "pixel_max": 255}
    assert ready(IMAGES).encoding.to_json()["features"] == usual
    assert ready(IMAGES, pixels=[-1, 1]).fingerprint == ready(IMAGES).fingerprint


def test_a_range_without_pixels_is_refused(ready, people, keys):
    floats = {"a": (PIXELS / 255, IMAGES["a"][1])}
    for given, more in ((people, keys), (floats, {}), (None, {"source": "synthetic"})):
        with pytest.raises(InputError, match=r"data\.pixels"):
            ready(given, pixels=[0, 1], **more)


def test_public_rows_are_encoded_as_training_rows_and_fingerprinted(ready, people, keys, tmp_path):
    file, plain = tmp_path / "public.csv", ready(people, **keys)
    people.write_csv(file)
    labelled = ready(people, public=file, **keys)
    assert torch.equal(labelled.rows.public[plain.rows.origin], plain.rows.x)
    people.drop("ill", "site", "part").write_csv(file)
    assert ready(people, public=file, **keys).fingerprint == labelled.fingerprint
    people[1:].write_csv(file)
    fingerprints = {ready(people, public=file, **keys).fingerprint, labelled.fingerprint}
    assert len(fingerprints | {plain.fingerprint}) == 3
    assert ready(people, public=0.1, **keys).rows.public is None


def test_a_fault_in_public_rows_names_the_key(ready, people, keys, tmp_path):
    people.drop("age").write_csv(tmp_path / "short.csv")
    for name in ("short.csv", "absent.csv"):
        with pytest.raises(InputError, match=rf"data\.public: .*{name}"):
            ready(people, public=tmp_path / name, **keys)
