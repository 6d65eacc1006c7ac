import hashlib

import numpy as np
import polars as pl
import pytest


@pytest.fixture(scope="session")
def quarter():
    """Rows of some sites, each in a file of its own. The same number gives the same rows."""

    def rows(name, number):
        draw, count = np.random.default_rng([number, ord(name)]), 100
        age, dose = draw.normal(60 + 3 * number, 10, count).round(1), draw.gamma(2, size=count)
        job = draw.choice(["cook", "nurse", *["pilot"] * number], count)
        risk = (age - 60) / 6 - dose + 2 * (job == "cook") + draw.normal(size=count)
        ill = np.where(risk > -1, "yes", "no")
        return pl.DataFrame({"age": age, "dose": dose.round(3), "job": job, "ill": ill})

    def quarter(folder, numbers, sites="abcd", change=lambda frame: frame):
        folder.mkdir()
        for name in sites:
            change(pl.concat(rows(name, n) for n in numbers)).write_csv(folder / f"{name}.csv")
        return folder

    return quarter


@pytest.fixture(scope="session")
def quick():
    usual = {"rounds": 4, "baselines": [], "model": "mlp", "method": "fedavg", "trees": False}
    return usual | {"train": {"lr": 0.3}, "report": {"html": False}, "target": "ill"}


@pytest.fixture(scope="session")
def checksums():
    def checksums(folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}

    return checksums
