import gzip
import hashlib
import struct
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pooch
import pytest
from PIL import Image

from unalike.core.errors import InputError
from unalike.data.datasets import named
from unalike.data.datasets.named import load_images

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 3, 32, 32), dtype=np.uint8)
GREY, LABELS = PIXELS[:, :1, :28, :28], np.arange(12, dtype=np.uint8) % 10


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """No test here may find the machine's own sets, or reach a real mirror."""
    monkeypatch.setenv("UNALIKE_DATA", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(named, "SYSTEM", tmp_path / "system")
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    served = tmp_path / "served"
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{site.server_port}/"
        for name, upstream in named.UPSTREAM.items():
            local = named.DownloadSource((address + "gone/", address), dict(upstream.files))
            monkeypatch.setitem(named.UPSTREAM, name, local)
        yield
        site.shutdown()


def write_idx(folder, zipped=True):
    folder.mkdir(parents=True)
    for part, rows in (("train", slice(8)), ("t10k", slice(8, 12))):
        count = len(LABELS[rows])
        for name, content in {
            "images-idx3": struct.pack(">4I", 2051, count, 28, 28) + GREY[rows].tobytes(),
            "labels-idx1": struct.pack(">2I", 2049, count) + LABELS[rows].tobytes(),
        }.items():
            file = folder / f"{part}-{name}-ubyte{'.gz' * zipped}"
            file.write_bytes(gzip.compress(content) if zipped else content)


@pytest.mark.parametrize(("place", "zipped"), [("mnist", True), ("system/mnist", False)])
def test_idx_files_are_pooled_train_then_test(ready, tmp_path, place, zipped):
    write_idx(tmp_path / place, zipped)
    rows = ready(source="mnist", partition={"kind": "iid", "clients": 2}).rows
    np.testing.assert_allclose(rows.x, GREY[rows.origin] / 255 * 2 - 1, atol=1e-7)
    assert rows.y.tolist() == LABELS[rows.origin].tolist()


def test_a_file_cut_short_is_named(tmp_path):
    write_idx(tmp_path / "mnist", zipped=False)
    file = tmp_path / "mnist" / "t10k-images-idx3-ubyte"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match="t10k-images-idx3-ubyte: it is damaged"):
        load_images("mnist")


@pytest.mark.parametrize("form", ["loose", "subfolder", "archive"])
@pytest.mark.parametrize("name", ["cifar-10", "cifar-100"])
def test_cifar_is_read_in_each_upstream_form(tmp_path, name, form):
    if name == "cifar-10":
        inner, heads = "cifar-10-batches-bin", LABELS[:, None]
        files = [*(f"data_batch_{batch}.bin" for batch in range(1, 6)), "test_batch.bin"]
    else:
        inner, heads = "cifar-100-binary", np.stack([LABELS * 0 + 19, LABELS], 1)
        files = ["train.bin", "test.bin"]
    home = tmp_path / name
    folder = {"loose": home, "subfolder": home / inner, "archive": home / "packed"}[form]
    folder.mkdir(parents=True)
    for file, part in zip(files, np.split(np.hstack([heads, PIXELS.reshape(12, -1)]), len(files))):
        part.tofile(folder / file)
    if form == "archive":
        with tarfile.open(home / f"{name}-binary.tar.gz", "w:gz") as archive:
            archive.add(folder, inner)
    images = load_images(name)
    assert np.array_equal(images.pixels, PIXELS) and np.array_equal(images.labels, LABELS)


def test_the_pickled_cifar_is_named_and_left_alone(tmp_path):
    (tmp_path / "cifar-10" / "cifar-10-batches-py").mkdir(parents=True)
    with pytest.raises(InputError, match=r"Python version.*cifar-10-binary\.tar\.gz"):
        load_images("cifar-10")


def test_a_download_is_checked_and_kept(tmp_path):
    write_idx(tmp_path / "served")
    with pytest.raises(InputError, match="wrong checksum") as refusal:
        load_images("mnist")
    assert str(tmp_path / "mnist") in str(refusal.value)
    files = list((tmp_path / "served").iterdir())
    for file in files:
        checksum = hashlib.md5(file.read_bytes()).hexdigest()
        named.UPSTREAM["mnist"].files[file.name] = f"md5:{checksum}"
    assert np.array_equal(load_images("mnist").pixels, GREY)
    for file in files:
        file.unlink()
    assert np.array_equal(load_images("mnist").pixels, GREY)


def test_the_official_test_rows_are_dealt_evenly_and_never_train(ready, tmp_path):
    write_idx(tmp_path / "mnist")
    partition = {"kind": "quantity", "clients": 2}
    rows = ready(source="mnist", test="official", partition=partition).rows
    held = rows.bounds[2, 0]
    assert sorted(rows.origin[:held]) == list(range(8))
    assert sorted(rows.origin[held:]) == [8, 9, 10, 11] and rows.counts("test").tolist() == [2, 2]
    assert rows.y.tolist() == LABELS[rows.origin].tolist()


def test_with_official_test_rows_the_test_share_trains(ready, tmp_path):
    write_idx(tmp_path / "mnist")
    keys = {"split": [0.25, 0.25, 0.5], "partition": {"kind": "iid", "clients": 2}}
    rows = ready(source="mnist", test="official", **keys).rows
    assert np.diff(rows.bounds).tolist() == [[3, 3], [1, 1], [2, 2]]


def test_a_set_without_official_test_rows_is_refused(ready):
    with pytest.raises(InputError, match=r"data\.test needs a set with official test rows"):
        ready(source="digits", test="official")


@pytest.fixture
def tiny(tmp_path):
    """Each image is flat, at 100 times its class. The first of each class is grey."""
    root = tmp_path / "tiny-imagenet" / "tiny-imagenet-200"
    ids, lines = ["n01", "n02", "n07"], []
    for place in ("val", "test", *(f"train/{name}" for name in ids)):
        (root / place / "images").mkdir(parents=True)
    Image.new("RGB", (64, 64)).save(root / "test/images/test_0.JPEG")
    for label, name in enumerate(ids):
        image = Image.new("L", (64, 64), 100 * label)
        (root / "train" / name / f"{name}_boxes.txt").write_text("boxes")
        for index, mode in enumerate(["L", "RGB"]):
            image.convert(mode).save(root / "train" / name / "images" / f"{name}_{index}.JPEG")
        image.save(root / "val" / "images" / f"val_{2 - label}.JPEG")
        lines.append(f"val_{2 - label}.JPEG\t{name}\t0\t32\t44\t62\n")
    (root / "val" / "val_annotations.txt").write_text("".join(lines))
    return root


def test_tiny_imagenet_is_read_from_its_own_layout(tiny):
    images = load_images("tiny-imagenet")
    assert images.labels.tolist() == [0, 0, 1, 1, 2, 2, 2, 1, 0]
    assert (images.pixels.shape, images.classes, images.tests) == ((9, 3, 64, 64), 3, 3)
    assert np.abs(images.pixels - 100 * images.labels[:, None, None, None]).max() <= 1


def test_a_damaged_tiny_imagenet_is_named(tiny):
    (tiny / "val" / "images" / "val_1.JPEG").unlink()
    with pytest.raises(InputError, match=r'differ in "val_1\.JPEG"'):
        load_images("tiny-imagenet")
    (tiny / "val" / "val_annotations.txt").write_text("val_0.JPEG\tn01\nval_2.JPEG\tn99\n")
    with pytest.raises(InputError, match="line 2"):
        load_images("tiny-imagenet")


def test_an_absent_tiny_imagenet_says_where_to_put_it():
    with pytest.raises(InputError, match="into DIR/tiny-imagenet"):
        load_images("tiny-imagenet")
