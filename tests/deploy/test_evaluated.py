import polars as pl
import pytest

import unalike

pytestmark = pytest.mark.slow


def test_a_site_is_evaluated_as_in_simulation_once_its_file_is_gone(
    across, settings, files, tmp_path
):
    real = across(settings())
    real.finish()
    unalike.run(None, tmp_path / "a", workers=1, progress=False, **settings())
    rows = pl.read_csv(files["b"]).with_columns(pl.col("age") + 2)
    files["a"].unlink()
    site, simulated = (
        unalike.evaluate(own, rows, "a") for own in (real.folder / "a", tmp_path / "a")
    )
    assert [own["column"] for own in site["drift"]] == ["age"]
    assert (site["drift"], site["columns"]) == (simulated["drift"], simulated["columns"])
    assert site["score"] == pytest.approx(simulated["score"])
    assert not list(real.hub.rglob("reference.jsonl"))
    with pytest.raises(unalike.InputError, match="Give the directory of a site"):
        unalike.evaluate(real.hub, rows, "a")
    card = unalike.export(real.folder / "a", "a", tmp_path / "out", onnx=False) / "model_card.md"
    assert "Sites (4): `a`, `b`, `c`, `d`." in card.read_text()
