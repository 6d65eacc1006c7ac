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

from unalike.core.errors import InputError
from unalike.data import downloads
from unalike.data.images import load_images

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 3, 32, 32), dtype=np.uint8)
GREY, LABELS = PIXELS[:, :1, :28, :28], np.arange(12, dtype=np.uint8) % 10


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """No test here may find the machine's own sets, or reach a real mirror."""
    monkeypatch.setenv("UNALIKE_DATA", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "SYSTEM", tmp_path / "system")
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    served = tmp_path / "served"
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{site.server_port}/"
        for name, upstream in downloads.UPSTREAM.items():
            local = downloads.Upstream((address + "gone/", address), dict(upstream.files))
            monkeypatch.setitem(downloads.UPSTREAM, name, local)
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
        downloads.UPSTREAM["mnist"].files[file.name] = f"md5:{checksum}"
    assert np.array_equal(load_images("mnist").pixels, GREY)
    for file in files:
        file.unlink()
    assert np.array_equal(load_images("mnist").pixels, GREY)
