"""A light site without a network: the example's trainer, its rows, and tasks written by hand."""

import runpy
from pathlib import Path

import numpy as np

from unalike.core import tensor_files
from unalike.deploy.https.payloads import EMPTY, Body
from unalike.deploy.light.joining import LightClient, make_scope
from unalike.deploy.site.handler import Site

EXAMPLES = Path(__file__).parents[3] / "examples"
Logistic = runpy.run_path(str(EXAMPLES / "numpy_site.py"))["Logistic"]

EXPERIMENT = {
    "seed": 0,
    "data": {"schema": {"shape": [3], "classes": ["a", "b"]}},
    "method": {"name": "fedper"},
    "train": {"lr": 0.5, "batch_size": 4, "epochs": 1, "dtype": "float32"},
}
ENCODING = {
    "features": {"kind": "array", "shape": [3], "pixel_max": None},
    "target": {"name": "y", "classes": ["a", "b"], "mean": 0, "scale": 1},
}
X = np.random.default_rng(0).normal(size=(10, 3))
ROWS = dict.fromkeys(("train", "validation", "test"), (X, np.where(X[:, 0] > 0, "b", "a")))
WEIGHT = {"model/head.weight": np.arange(6, dtype=np.float32).reshape(2, 3) / 10}


def site(folder, build=Logistic, rows=ROWS, masked=()):
    scope = make_scope({"experiment": EXPERIMENT, "masked": masked}, None, False)
    own = Site(LightClient("s", EXPERIMENT, scope, build, rows, folder), folder, print)
    if not (folder / "encoding.json").exists():
        own.answer({"kind": "adopt", "encoding": ENCODING}, EMPTY)
    return own


def ask(own, op="train", tick=1, version=0, keep=(0,), message=WEIGHT, **more):
    task = {"kind": "work", "training": "method", "settings": EXPERIMENT, "model": "linear"}
    task |= {"op": op, "round": 1, "tick": tick, "version": version, "keep": list(keep)}
    head, body = own.answer(task | more, Body.of(tensor_files.pieces(message), own.client.work))
    head = {key: own for key, own in head.items() if key not in ("kind", "op", "round", "sends")}
    return head, {name: array.tolist() for name, array in tensor_files.read(body.read())}


def note_first_update(name, path):
    """In a PyTorch site's process: save the first update that it sends of one tensor."""
    from unalike.core.messages import decode

    answer = Site.answer

    def noting(own, task, body):
        head, reply = answer(own, task, body)
        if task.get("op") == "train" and not path.exists():
            np.save(path, decode(reply.read())["update"][name].numpy())
        return head, reply

    Site.answer = noting
