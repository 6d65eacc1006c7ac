import numpy as np
import polars as pl
import pytest


@pytest.mark.slow
def test_sites_with_other_sensors_and_models_end_as_their_simulation_does(
    federation, settings, simulated, tmp_path
):
    draw, folder = np.random.default_rng(0), tmp_path / "sensors"
    folder.mkdir()
    held = {"a": ["p"], "b": ["q"], "c": ["p", "q"]}
    for name, columns in held.items():
        t = np.arange(200)
        values = {column: 50 + t // 10 % 2 + draw.normal(size=200) for column in columns}
        pl.DataFrame(values | {"t": t, "ill": t // 10 % 2}).write_csv(folder / f"{name}.csv")
    data = {"source": str(folder), "time": "t", "windows": {"length": 5, "stride": 2}}
    data["modalities"] = {"channels": {"first": ["p"], "second": ["q"]}}
    experiment = settings(data=data, model=["fusion", "gru", "transformer"], method="pfedes")
    own = federation().serve(experiment, held)
    for name in held:
        own.join(name, folder / f"{name}.csv")
    expected = simulated(experiment)["clients"]
    assert own.finish().digests() == {name: client["digest"] for name, client in expected.items()}
