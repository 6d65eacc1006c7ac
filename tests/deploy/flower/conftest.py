import os

import polars as pl
import pytest

# Flower reads these as it is imported.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")


@pytest.fixture
def settings(sites, tmp_path):
    """pFedES with unlike models, on a file for each of three sites."""
    (tmp_path / "files").mkdir()
    for name in "abc":
        own = pl.read_csv(sites).filter(site=name).drop("site", "cost", "part")
        own.write_csv(tmp_path / "files" / f"{name}.csv")
    return {
        "rounds": 3,
        "baselines": [],
        "data": {"source": str(tmp_path / "files"), "target": "ill"},
        "method": {"name": "pfedes"},
        "model": {"name": ["mlp", "linear", "mlp-16"]},
        "train": {"lr": 0.1},
        "engine": {"stack": False},
        "report": {"html": False},
    }
