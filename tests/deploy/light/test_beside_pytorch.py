"""Light sites against the real coordinator, each party in a process of its own."""

import json
import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import numpy as np
import polars as pl
import pytest
import torch
from deploy.federations import Federation, until
from deploy.light.linear_site import EXAMPLES, note_first_update
from safetensors.numpy import load_file
from sklearn.datasets import load_digits
from torch import nn

from unalike.deploy.https.audit_log import verify
from unalike.engine.storage import models as kept_models
from unalike.methods.pfedes import _build_embedder

pytestmark = pytest.mark.slow

QUICK = {"report": {"html": False}, "train": {"lr": 0.1}}


@pytest.fixture
def federation(tmp_path):
    own = Federation(tmp_path / "federation")
    yield own
    own.close()


@pytest.fixture
def start():
    started = []

    def start(*arguments):
        environment = os.environ | {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
        started.append(subprocess.Popen([sys.executable, *arguments], env=environment))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.mark.parametrize(
    ("names", "channels"), [("ab", {"update", "validation"}), ("abc", {"@secure"})]
)
def test_a_numpy_site_ends_with_the_pytorch_sites_model_through_a_kill(
    federation, start, sites, tmp_path, names, channels
):
    for name in names:
        pl.read_csv(sites).filter(site=name).write_csv(tmp_path / f"{name}.csv")
    columns = {"age": [20, 26], "dose": [0, 2], "job": ["cook", "nurse", "pilot"]}
    data = {"target": "ill", "schema": {"classes": ["no", "yes"], "columns": columns}}
    settings = {"rounds": 12, "data": data, "model": {"name": "linear"}}
    federation.serve(settings | QUICK | {"method": {"name": "fedavg"}}, names)
    for name in names.replace("b", ""):
        federation.join(name, tmp_path / f"{name}.csv")
    out = federation.folder / "b"
    command = EXAMPLES / "numpy_site.py", federation.invite("b"), tmp_path / "b.csv", "ill", out
    first = start(*command)
    until(lambda: len(federation.lines()) > 1 or first.poll() is not None)
    first.kill()
    assert first.wait() < 0
    assert start(*command).wait(100) == 0
    federation.finish()

    found = federation.results("b")["clients"]["b"]
    assert (found["rounds"], found["score"] > 0.75, found["alone"] > 0.7) == (12, True, True)
    assert found["gain"] == found["score"] - found["alone"]
    assert federation.results("hub")["withheld"] == list(names)
    ours = load_file(out / "model.safetensors")
    (common,) = (federation.folder / "a" / "models").glob("common-*")
    theirs = {key.rpartition("/")[2]: own for key, own in load_file(common).items()}
    np.testing.assert_array_equal(ours["kernel"].T, theirs["head.weight"])
    sent = verify(out / "log.jsonl", federation.hub / "log.jsonl")
    assert {name for line in sent for name in line.get("sends", ())} == {"rows", *channels}
    assert not (out / "checkpoints").exists()


# The example's trainer as it is, with a record of what each round gave it and made of that.
KERAS = """
import runpy, sys
import numpy as np
from unalike import light

example, invite, file, out, record = sys.argv[1:]
data, seen = np.load(file), {}
rows = {own: (data[f"x_{own}"], data[f"y_{own}"]) for own in ("train", "validation", "test")}

class Watched(runpy.run_path(example)["Pictures"]):
    def train(self, x, y, seed):
        before = self.get()["conv2/bias"]
        super().train(x, y, seed)
        seen.setdefault("biases", []).append([before, self.get()["conv2/bias"]])

    def predict(self, x):
        seen.update(x=x, vector=np.asarray(self.extractor(x)))
        return super().predict(x)

light.join(invite, Watched, rows, out, methods=["pfedes"], yes=True, share_scores=True)
assert "torch" not in sys.modules
np.savez(record, **seen)
"""


@pytest.mark.skipif(not find_spec("keras") and not os.environ.get("CI"), reason="needs Keras")
def test_a_keras_site_learns_beside_pytorch_sites_and_shares_their_build_embedder(
    federation, start, tmp_path
):
    x, y = load_digits(return_X_y=True)
    x = (x.reshape(-1, 1, 8, 8) / 8 - 1).astype(np.float32)
    for first, name in enumerate("ab"):
        np.savez(tmp_path / f"{name}.npz", x=x[first::8], y=y[first::8])
    parts = dict(zip(("train", "validation", "test"), np.split(np.arange(2, 1790, 4), [256, 350])))
    np.savez(
        tmp_path / "k.npz",
        **{f"{k}_{s}": v[own] for s, own in parts.items() for k, v in (("x", x), ("y", y))},
    )
    schema = {"shape": [1, 8, 8], "classes": [str(digit) for digit in range(10)]}
    settings = {"rounds": 6, "baselines": [], "data": {"schema": schema}, **QUICK}
    settings |= {"model": {"name": ["mlp", "linear"]}, "uplink": {"secure": False}}
    federation.serve(settings | {"method": {"name": "pfedes", "weighting": "equal"}}, "abk")
    given = federation.invite("k"), tmp_path / "k.npz", federation.folder / "k", tmp_path / "seen"
    keras = start("-c", KERAS, EXAMPLES / "keras_site.py", *given)
    for name in "ab":
        watch = partial(note_first_update, "extractor.0.3.bias", tmp_path / f"{name}.npy")
        federation.join(name, tmp_path / f"{name}.npz", before=watch)
    assert keras.wait(300) == 0
    federation.finish()

    score = federation.results("k")["clients"]["k"]["score"]
    assert federation.results("hub")["clients"]["k"]["score"] == score > 0.7
    assert all(sorted(line["answered"]) == list("abk") for line in federation.lines())
    seen, models = np.load(tmp_path / "seen.npz"), federation.folder / "a" / "models"
    weights = kept_models.read(
        models, json.loads((models / "index.json").read_text())["clients"]["a"]
    )
    extractor = nn.Sequential(_build_embedder((1, 8, 8), 128), nn.LayerNorm(128))
    extractor.load_state_dict(
        {
            key.removeprefix("extractor."): own
            for key, own in weights.items()
            if key.startswith("extractor.")
        }
    )
    vector = extractor(torch.tensor(seen["x"])).detach()
    np.testing.assert_allclose(seen["vector"], vector, atol=1e-4)
    # What the next round starts from, less the PyTorch sites' parts, is the Keras site's part.
    (before, after), (following, _) = seen["biases"][:2]
    others = sum(np.load(tmp_path / f"{name}.npy") for name in "ab")
    assert np.abs(after - before).max() > 1e-3
    np.testing.assert_allclose(3 * (following - before) - others, after - before, atol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads Linux's figures")
def test_the_coordinators_memory_does_not_grow_with_the_sites():
    def peak(sites):
        command = [sys.executable, EXAMPLES.parent / "benchmarks" / "sites.py", "large"]
        command += ["--megabytes", "36", "--sites", str(sites)]
        found = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        return json.loads(found)["coordinator_peak_mb"]

    # Holding each update would add five models. Which buffers overlap moves the peak by over one.
    assert peak(7) - peak(2) < 5 * 36 / 2
