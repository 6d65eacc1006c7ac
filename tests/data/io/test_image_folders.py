import struct
import zlib

import numpy as np
import pytest
import torch
from new_inputs import inputs_of
from PIL import Image

from unalike.core.errors import InputError
from unalike.data.io.image_folders import find_images


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


@pytest.fixture
def folder(tmp_path):
    """Two clients' images, whose every pixel is 51 for class "dark" and 204 for "light"."""
    for client in "ab":
        for label, grey in [("dark", 51), ("light", 204)]:
            plain = Image.new("L", (8, 6), grey)
            deep = Image.fromarray(np.full((6, 8), grey * 257, np.uint16))
            images = [plain.convert(mode) for mode in ("L", "RGB", "RGBA", "P", "LA")]
            for number, image in enumerate([*images, deep, plain.resize((30, 31))]):
                save(image, tmp_path / client / label / f"{number}.png")
            save(plain.convert("CMYK"), tmp_path / client / label / "cmyk.TIF")
    (tmp_path / "a/dark/.DS_Store").write_text("")
    (tmp_path / "labels.csv").write_text("")
    return tmp_path


def test_mixed_sizes_and_modes_come_out_alike(ready, folder):
    prepared = ready(source=str(folder))
    rows, encoding = prepared.rows, prepared.encoding
    assert (rows.names, encoding.classes) == (["a", "b"], ["dark", "light"])
    expected = (rows.y * 1.2 - 0.6).view(-1, 1, 1, 1).expand(32, 3, 6, 8)
    torch.testing.assert_close(rows.x, expected)
    assert torch.equal(inputs_of(encoding, folder)[rows.origin], rows.x)
    assert inputs_of(encoding, folder / "a/dark/6.png").shape == (1, 3, 6, 8)


def test_class_folders_need_a_partition(ready, folder):
    with pytest.raises(InputError, match=r"client/class/file.*data\.partition"):
        ready(source=str(folder / "a"))
    dealt = ready(source=str(folder / "a"), partition={"clients": 2}, image_size=[4, 5])
    assert dealt.rows.x.shape == (16, 3, 4, 5)


def test_folders_named_for_splits_are_splits_and_only_training_images_set_the_shape(ready, folder):
    (folder / "a").rename(folder / "train")
    (folder / "b").rename(folder / "test")
    for number in range(30):
        save(Image.new("L", (3, 3)), folder / f"test/dark/small-{number}.png")
    rows = ready(source=str(folder), partition={"kind": "iid", "clients": 1}).rows
    assert (np.diff(rows.bounds).ravel().tolist(), rows.x.shape[2:]) == ([16, 0, 46], (6, 8))


def test_a_photograph_is_turned_upright(ready, folder, tmp_path_factory):
    encoding, path = ready(source=str(folder)).encoding, tmp_path_factory.mktemp("new") / "a.jpg"
    upright, exif = np.repeat(np.array([[0], [255]], np.uint8), 32, 0).repeat(64, 1), Image.Exif()
    exif[0x0112] = 6
    save(Image.fromarray(np.rot90(upright)), path, exif=exif)
    x = inputs_of(encoding, path)[0, 0]
    assert x[0].max() < -0.9 and x[-1].min() > 0.9


def test_faulty_images_are_named(ready, folder, monkeypatch):
    save(Image.new("L", (2, 2)), folder / "a/stray.png")
    with pytest.raises(InputError, match=r"stray\.png.*Lay all images"):
        ready(source=str(folder))
    (folder / "a/stray.png").unlink()
    with monkeypatch.context() as patch:
        patch.setattr("unalike.data.table.limits.PIXELS", 900)
        with pytest.raises(InputError, match=r"6\.png has 930 pixels"):
            ready(source=str(folder))
    path = folder / "b/dark/1.png"
    path.write_bytes(path.read_bytes()[:45])
    with pytest.raises(InputError, match=r"1\.png is damaged"):
        ready(source=str(folder))


@pytest.mark.parametrize(
    ("ending", "options", "dtype"),
    [
        ("tif", {}, np.uint8),
        ("tif", {}, np.uint16),
        ("tif", {"compression": "tiff_lzw"}, np.uint8),
        ("png", {}, np.uint8),
    ],
)
def test_turned_images_train_upright(ready, tmp_path, ending, options, dtype):
    upright, exif = np.arange(12).reshape(3, 4) / 11, Image.Exif()
    exif[0x0112] = 6
    stored = Image.fromarray(np.rot90(upright * np.iinfo(dtype).max).astype(dtype))
    for number in range(20):
        save(stored, tmp_path / f"a/{number % 2}/{number}.{ending}", exif=exif, **options)
    x = ready(source=str(tmp_path)).rows.x
    np.testing.assert_allclose(x[0, 0], 2 * upright - 1, atol=0.01)


def test_one_image_has_no_say_in_the_levels(tmp_path):
    for number in range(6):
        ends = [[-1000, 3000]] if number else [[-30000, 30000]]
        save(Image.fromarray(np.array(ends, np.int32)), tmp_path / f"{number}.tif")
    pictures = find_images(tmp_path, [])
    assert pictures.usual_levels(np.arange(6), np.arange(6), 5) == [-1024, 4095]
    assert pictures.usual_levels(np.arange(4), np.arange(4), 5) is None
    pixels = pictures.pixels([1, 1, 2], [-1024, 4095]).reshape(6, 2)
    np.testing.assert_allclose(pixels[:2] / 255, [[-1, 2], [24 / 5119, 4024 / 5119]], rtol=1e-6)


@pytest.mark.parametrize("name", ["patient{}_slice{}", "sub-{:02}_T{}", "CT_PatientID{}-{}"])
def test_one_persons_many_images_have_no_say_in_the_levels_and_share_a_split(ready, tmp_path, name):
    for number in range(120):
        person, image = divmod(number, 6)
        ends = np.array([[0, 30000 if person < 3 else 3000]], np.uint16)
        save(Image.fromarray(ends), tmp_path / f"a/{person % 2}/{name.format(person, image)}.png")
    data = ready(source=str(tmp_path))
    assert data.encoding.features.levels == [0, 4095]
    assert [data.rows.count_people(data.rows.span(0, s)) for s in ("train", "test")] == [12, 4]


def test_colour_of_12_bits_is_refused(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    head = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    data = b"IDAT" + zlib.compress(struct.pack(">B3H", 0, 4095, 100, 0))
    chunks = b"".join(map(chunk, [head, data, b"IEND"]))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    with pytest.raises(InputError, match="colour images of 16 bits"):
        find_images(tmp_path, []).usual_levels(np.arange(1), np.arange(1), 1)


@pytest.mark.parametrize(
    ("ending", "dtype", "ends", "levels"),
    [("png", np.uint16, (0, 4095), [0, 4095]), ("tif", np.int32, (-1000, 3000), [-1024, 4095])],
)
def test_deep_images_keep_every_level_on_one_scale(ready, tmp_path, ending, dtype, ends, levels):
    ramp = np.linspace(*ends, 1024).astype(dtype).reshape(32, 32)
    values = {"a": ramp, "b": ramp // 4}
    for client, own in values.items():
        for number in range(20):
            save(Image.fromarray(own), tmp_path / f"{client}/{number % 2}/{number}.{ending}")
    facts = {"classes": ["0", "1"], "shape": [1, 32, 32], "pixel_max": 255}
    with pytest.raises(InputError, match=r"data\.schema\.levels"):
        ready(source=str(tmp_path), schema=facts)
    for keys in ({}, {"schema": facts | {"levels": levels}}):
        prepared = ready(source=str(tmp_path), **keys)
        x = inputs_of(prepared.encoding, tmp_path)
        assert torch.equal(x[prepared.rows.origin], prepared.rows.x)
        for found, own in zip(x[[0, -1], 0], values.values()):
            np.testing.assert_allclose(found, np.interp(own, levels, [-1, 1]), atol=1e-6)
