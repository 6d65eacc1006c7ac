"""Where the named image sets are kept, and fetching them when they are not there."""

import os
from dataclasses import dataclass
from pathlib import Path

from unalike.core.errors import InputError, listed, printable


@dataclass(frozen=True)
class DownloadSource:
    """Addresses to try in turn, and the published checksum of each file."""

    mirrors: tuple[str, ...]
    files: dict[str, str]


UPSTREAM = {
    "mnist": DownloadSource(
        (
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ),
        {
            "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": DownloadSource(
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        {
            "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar-10": DownloadSource(
        ("https://www.cs.toronto.edu/~kriz/",),
        {
            "cifar-10-binary.tar.gz": (
                "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
            )
        },
    ),
    "cifar-100": DownloadSource(
        ("https://www.cs.toronto.edu/~kriz/",),
        {
            "cifar-100-binary.tar.gz": (
                "sha256:58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"
            )
        },
    ),
}

SYSTEM = Path("/usr/share/datasets")
"""Where Debian's dataset-fashion-mnist puts its files."""


def folders(name: str) -> list[Path]:
    """Where to look for a set, in order."""
    own = os.environ.get("UNALIKE_DATA")
    return [Path(own).expanduser() / name, SYSTEM / name] if own else [SYSTEM / name]


def download(name: str) -> Path:
    """A folder in the user's cache that holds the set's files, each checked against its sum."""
    import pooch

    upstream, folder = UPSTREAM[name], Path(pooch.os_cache("unalike")) / name
    for file, checksum in upstream.files.items():
        reasons = []
        for mirror in upstream.mirrors:
            try:
                pooch.retrieve(mirror + file, checksum, fname=file, path=folder)
                break
            except OSError as error:
                reasons.append(error.strerror or type(error).__name__)
            except ValueError:
                reasons.append("wrong checksum")
        else:
            reason = ", ".join(dict.fromkeys(reasons))
            own = printable(os.environ.get("UNALIKE_DATA", ""))
            where = f"{Path(own) / name}" if own else f"DIR/{name}, and set UNALIKE_DATA=DIR"
            raise InputError(
                f"{name} is not on this machine, and its download failed ({reason}). "
                f"Get {listed(upstream.files)} from {upstream.mirrors[0]} into {where}."
            )
    return folder
