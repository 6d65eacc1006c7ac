"""Flower's own simulation runtime, contacting no other host: `runtime.py FOLDER`."""

import json
import sys
from pathlib import Path

from flwr.simulation import run_simulation

from unalike import flower
from unalike.engine.executors.ray_connection import confined

folder = Path(sys.argv[1])


def configure(config):
    name = "abc"[config["partition-id"]]
    return {
        "name": name,
        "data": f"{folder}/files/{name}.csv",
        "out": f"{folder}/{name}",
        "yes": True,
    }


settings = json.loads((folder / "settings.json").read_text())
ray = {"address": "local", "num_cpus": 1, "num_gpus": 0, "include_dashboard": False}
# Where Ray counts TPUs, it asks a metadata address about them.
ray |= {"resources": {"TPU": 0}, "object_store_memory": 100_000_000}
with confined():
    run_simulation(
        flower.server_app(None, folder / "hub", clients=["a", "b", "c"], **settings),
        flower.client_app(configure),
        num_supernodes=3,
        backend_config={"init_args": ray, "client_resources": {"num_cpus": 1, "num_gpus": 0.0}},
    )
