"""The named image sets, read from their upstream formats. Nothing is ever unpickled."""

import gzip
import math
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from unalike.core.errors import InputError, printable
from unalike.data.datasets.downloads import UPSTREAM, download, folders
from unalike.data.datasets.tiny_imagenet import SHAPE, find_tiny_imagenet
from unalike.data.table.table import Ints

Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class Images:
    """Train then test, as (rows, channels, height, width). Classes are numbered from 0.

    The last `tests` rows are the official test set.
    """

    pixels: Pixels
    labels: Ints
    classes: int
    tests: int = 0
    pixel_max: int = 255


@dataclass(frozen=True)
class _Cifar:
    classes: int
    label_bytes: int
    subfolder: str
    files: tuple[str, ...]


_CIFAR = {
    "cifar-10": _Cifar(
        10,
        1,
        "cifar-10-batches-bin",
        (*(f"data_batch_{batch}.bin" for batch in range(1, 6)), "test_batch.bin"),
    ),
    "cifar-100": _Cifar(100, 2, "cifar-100-binary", ("train.bin", "test.bin")),
}
_CIFAR_SHAPE = (3, 32, 32)
_PICKLED = ("cifar-*-python*", "cifar-10-batches-py", "data_batch_1", "meta")


def load_images(name: str) -> Images:
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        return Images(digits.images[:, None].astype(np.uint8), digits.target, 10, pixel_max=16)
    if name == "tiny-imagenet":
        pictures, labels, tests = find_tiny_imagenet()
        return Images(pictures.pixels(SHAPE), labels, int(labels.max()) + 1, tests)
    read = _read_cifar if name in _CIFAR else _read_idx_set
    for folder in folders(name):
        if images := read(name, folder):
            return images
    try:
        folder = download(name)
    except InputError as error:
        if any(any(folder.glob(mark)) for folder in folders(name) for mark in _PICKLED):
            raise InputError(
                f"Only the Python version of {name} is there. It is a pickle, which can run code, "
                f"so unalike reads the binary version. {error}"
            ) from None
        raise
    images = read(name, folder)
    assert images
    return images


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, zlib.error, tarfile.TarError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged, or not in the upstream format"
        raise InputError(f"Cannot read {printable(str(path))}: {reason}. Replace it.") from None


def _read_idx_set(name: str, folder: Path) -> Images | None:
    paths = []
    for file in UPSTREAM[name].files:
        plain = file.removesuffix(".gz")
        spellings = (folder / n for n in (plain, file, plain.replace("-idx", ".idx")))
        if (path := next(filter(Path.is_file, spellings), None)) is None:
            return None
        paths.append(path)
    pixels, labels = [], []
    for images_path, labels_path in (paths[:2], paths[2:]):
        with _reading(images_path):
            pixels.append(_idx(images_path, (28, 28)))
        with _reading(labels_path):
            labels.append(_idx(labels_path, ()))
            if len(labels[-1]) != len(pixels[-1]) or labels[-1].max() > 9:
                raise ValueError("the labels are not these images'")
    pooled = np.concatenate(labels).astype(np.int64)
    return Images(np.concatenate(pixels)[:, None], pooled, 10, len(labels[1]))


def _idx(path: Path, row: tuple[int, ...]) -> Pixels:
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        content = gzip.decompress(content)
    magic, rows, *shape = np.frombuffer(content, ">u4", count=2 + len(row)).tolist()
    if magic != 0x0801 + len(row) or tuple(shape) != row:
        raise ValueError("not an idx file of unsigned bytes in this shape")
    return np.frombuffer(content, np.uint8, offset=8 + 4 * len(row)).reshape(rows, *row)


def _read_cifar(name: str, folder: Path) -> Images | None:
    form = _CIFAR[name]
    batches: dict[str, Pixels] = {}
    for place in (folder, folder / form.subfolder):
        if not batches and all((place / file).is_file() for file in form.files):
            for file in form.files:
                with _reading(place / file):
                    batches[file] = _cifar_records((place / file).read_bytes(), form)
    if not batches:
        archive = folder / next(iter(UPSTREAM[name].files))
        if not archive.is_file():
            return None
        with _reading(archive), tarfile.open(archive) as members:
            for member in members:
                file = PurePosixPath(member.name).name
                if file in form.files and member.isfile() and (body := members.extractfile(member)):
                    batches[file] = _cifar_records(body.read(), form)
            if len(batches) < len(form.files):
                raise ValueError("a batch is absent")
    records = np.concatenate([batches[file] for file in form.files])
    # CIFAR-100 has a coarse label, then the fine one.
    labels = records[:, form.label_bytes - 1].astype(np.int64)
    pixels = records[:, form.label_bytes :].reshape(-1, *_CIFAR_SHAPE)
    return Images(pixels, labels, form.classes, len(batches[form.files[-1]]))


def _cifar_records(content: bytes, form: _Cifar) -> Pixels:
    width = form.label_bytes + math.prod(_CIFAR_SHAPE)
    records = np.frombuffer(content, np.uint8).reshape(-1, width)
    if records[:, form.label_bytes - 1].max() >= form.classes:
        raise ValueError("a label is out of range")
    return records
