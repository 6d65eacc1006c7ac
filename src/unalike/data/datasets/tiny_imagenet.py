"""Tiny-ImageNet's own folder layout. Its test images have no labels, so `val` stands for them."""

from pathlib import Path

import numpy as np

from unalike.core.errors import InputError, printable, quoted
from unalike.data.datasets.downloads import folders
from unalike.data.io.image_folders import ImageFolder, find_images
from unalike.data.table.table import Ints

SHAPE = (3, 64, 64)
_FOLDER = "tiny-imagenet-200"


def find_tiny_imagenet() -> tuple[ImageFolder, Ints, int]:
    """Training images then `val`'s, their classes by the order of the ids, and how many are val."""
    homes = folders("tiny-imagenet")
    places = [p for home in homes for p in (home, home / _FOLDER, home.with_name(_FOLDER))]
    root = next((place for place in places if (place / "train").is_dir()), None)
    if root is None:
        raise InputError(
            f"tiny-imagenet is not on this machine. Unpack http://cs231n.stanford.edu/{_FOLDER}.zip"
            " into DIR/tiny-imagenet, and set UNALIKE_DATA=DIR."
        )
    train, held = _files(root / "train"), _files(root / "val")
    ids = {name: index for index, name in enumerate(sorted({file.parts[0] for file in train}))}
    listing = root / "val" / "val_annotations.txt"
    named = _annotations(listing, ids)
    if odd := sorted(named.keys() ^ {file.name for file in held}):
        raise InputError(
            f"{printable(str(listing))} and the images beside it differ in {quoted(odd[0])}. "
            "Unpack the set again."
        )
    labels = [ids[file.parts[0]] for file in train] + [named[file.name] for file in held]
    files = ["train" / file for file in train] + ["val" / file for file in held]
    return ImageFolder(root, files), np.array(labels, np.int64), len(held)


def _files(folder: Path) -> list[Path]:
    if (pictures := find_images(folder, [])) is None:
        raise InputError(f"{printable(str(folder))} holds no images. Unpack the set again.")
    return pictures.files


def _annotations(path: Path, ids: dict[str, int]) -> dict[str, int]:
    """Each line has a file's name, its class's id, and a box."""
    place, named = printable(str(path)), {}
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise InputError(f"Cannot read {place}: {error.strerror}. Unpack the set again.") from None
    for number, line in enumerate(lines, 1):
        if not (cells := line.split()):
            continue
        if len(cells) < 2 or cells[1] not in ids:
            raise InputError(
                f"{place}, line {number}: {quoted(line)} names no class of the train folder. "
                "Unpack the set again."
            )
        named[cells[0]] = ids[cells[1]]
    return named
