import pytest
from outcome_tables import KEYS, draw_table

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("kind", "method"), [("survival", "trees"), ("count", "fedavg")])
def test_real_sites_under_masks_end_as_the_simulation_does(
    federation, settings, simulated, tmp_path, kind, method
):
    (folder := tmp_path / kind).mkdir()
    files = {name: folder / f"{name}.csv" for name in "pqr"}
    for name, file in files.items():
        draw_table(kind).filter(site=name).drop("site").write_csv(file)
    data = {"source": str(folder), **KEYS[kind]}
    own = settings(data=data, method=method, rounds=1, uplink={"secure": True})
    real = federation().serve(own, files)
    for name, file in files.items():
        real.join(name, file)
    expected = simulated(own)["clients"]
    real.finish()
    for name in files:
        assert real.results(name)["clients"][name]["score"] == pytest.approx(
            expected[name]["score"]
        )
