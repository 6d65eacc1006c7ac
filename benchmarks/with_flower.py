"""Flower's simulation, one core a client, contacting no other host: `with_flower.py FOLDER`."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

from joblib import cpu_count

# Flower and Ray read these as they are imported.
_OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # On every system, this makes Ray use loopback. Else it finds its address by way of 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def main(folder: Path) -> None:
    os.environ.update(_OFFLINE, FLWR_HOME=str(folder / "flwr"))
    from flower_apps import client_app, load, server_app
    from flwr.simulation import run_simulation

    ray_settings = {
        "address": "local",
        "num_cpus": cpu_count(),
        "num_gpus": 0,
        # On finding a TPU, Ray would ask the cloud's metadata server about it.
        "resources": {"TPU": 0},
        "include_dashboard": False,
        "_temp_dir": str(folder / "ray"),
    }
    # With the dashboard and usage statistics both off, Ray still starts its API server, which asks
    # three clouds' metadata servers where it is. No setting stops that, and Flower does not use it.
    with patch("ray._private.node.Node.start_api_server"):
        run_simulation(
            server_app(str(folder)),
            client_app,
            num_supernodes=len(load(str(folder)).sizes),
            backend_config={
                "init_args": ray_settings,
                "client_resources": {"num_cpus": 1, "num_gpus": 0.0},
            },
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
