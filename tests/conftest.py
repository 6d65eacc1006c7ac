import gc
import itertools
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from threadpoolctl import threadpool_limits

import unalike
from unalike.config.reading import merged, spelled_out
from unalike.core.messages import decode
from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.storage import models

torch.set_num_threads(1)
threadpool_limits(1, "blas")


def pytest_collection_finish():
    # Each full collection would otherwise walk every imported module and every test.
    gc.freeze()


class Run:
    """A finished run, read back from its directory."""

    def __init__(self, path):
        self.path = Path(path)
        self.results = json.loads((self.path / "results.json").read_text())
        self.clients, self.summary = self.results["clients"], self.results["summary"]
        self.digests = {name: client["digest"] for name, client in self.clients.items()}

    def lines(self, file="rounds.jsonl"):
        return [json.loads(line) for line in (self.path / file).read_text().splitlines()]

    def weights(self, client):
        index = json.loads((self.path / "models/index.json").read_text())
        return models.read(self.path / "models", index["clients"][client])


@pytest.fixture(scope="session")
def only_loopback():
    """For tests that start Ray, which may call out by itself."""
    import psutil  # Ray brings it.

    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        pytest.skip("Ray starts only where there is just loopback: run under .ci/loopback.")


@pytest.fixture
def opened():
    return Run


@pytest.fixture
def go(tmp_path):
    """`unalike.run`, small and with nothing left to search for, unless a key is set to None."""
    counter = itertools.count()

    def go(source, **settings):
        quick = {"rounds": 3, "baselines": [], "model": "mlp", "method": "fedavg"}
        quick |= {"train": {"lr": 0.1}, "workers": 1, "progress": False}
        quick |= {"report": {"html": False}, "trees": False}
        out = settings.pop("out", None) or tmp_path / f"run-{next(counter)}"
        unalike.run(source, out, **merged(spelled_out(quick), spelled_out(settings)))
        return Run(out)

    return go


@pytest.fixture
def clouds():
    """Clients of the given sizes, each with its own shift of three Gaussian classes."""

    def clouds(sizes=(40, 25, 33, 18), shape=(6,), held_out=12, seed=0):
        draw = np.random.default_rng(seed)
        centres = draw.normal(size=(3, *shape))

        def rows(count, shift):
            y = np.arange(count) % 3
            return (centres[y] + shift + draw.normal(size=(count, *shape))).astype(np.float32), y

        clients = {}
        for i, size in enumerate(sizes):
            shift = 0.5 * draw.normal(size=shape)
            counts = {"train": size, "validation": held_out, "test": 12}
            clients[f"c{i}"] = {split: rows(n, shift) for split, n in counts.items() if n}
        return clients

    return clouds


@pytest.fixture
def sites(tmp_path):
    """A CSV file of 600 rows at five sites, with a split column, gaps, and two targets."""
    draw = np.random.default_rng(1)
    site, job = draw.choice(list("abcde"), 600), draw.choice(["cook", "nurse", "pilot"], 600)
    age, dose = draw.integers(20, 26, 600), draw.integers(0, 3, 600).astype(float)
    signal = (age - 23) / 2 + dose + (job == "cook") + (site == "a") + draw.normal(size=600)
    frame = pl.DataFrame(
        {
            "site": site,
            "age": age,
            "dose": pl.Series(np.where(draw.random(600) < 0.1, np.nan, dose), nan_to_null=True),
            "job": job,
            "part": draw.choice(["train", "validation", "test"], 600, p=[0.5, 0.2, 0.3]),
            "ill": np.where(signal > 1.8, "yes", "no"),
            "cost": (1000 + 100 * signal).round(2),
        }
    )
    frame.write_csv(tmp_path / "sites.csv")
    return tmp_path / "sites.csv"


@pytest.fixture
def ill():
    return {"target": "ill", "client": "site", "split": "part", "ignore": ["cost"]}


@pytest.fixture
def cost():
    return {"target": "cost", "client": "site", "split": "part", "ignore": ["ill"]}


@pytest.fixture
def traffic(monkeypatch):
    """Every message of an inline run's training, as (round, client, down, up)."""
    seen, handle = [], ClientRuntime.handle_batch

    def watched(runtime, batch):
        replies = handle(runtime, batch)
        for request, reply in zip(batch, replies):
            if request.op == "train":
                down, up = decode(request.message), decode(reply.content)
                seen.append((request.round, request.name, down, up))
        return replies

    monkeypatch.setattr(ClientRuntime, "handle_batch", watched)
    return seen
