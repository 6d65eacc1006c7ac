import numpy as np
import polars as pl
import pytest


@pytest.mark.slow
def test_a_site_in_other_units_stops_and_joins_again_once_converted(federation, files, settings):
    draw = np.random.default_rng(0)
    tables = {name: pl.read_csv(files[name]) for name in "ab"}
    for name, table in tables.items():
        tables[name] = table.with_columns(kg=draw.normal(75, 10, len(table)).round(1))
        tables[name].with_columns(pl.col("kg") * (1 + 9 * (name == "b"))).write_csv(files[name])
    real = federation().serve(settings(rounds=1), "ab")
    for name in "ab":
        real.join(name, files[name])
    # Of two sites, neither can tell which is the odd one.
    assert [real.ended(name) for name in "ab"] == [2, 2]
    assert 'data.confirm = ["kg"]' in real.said("b") and not real.lines()

    tables["b"].write_csv(files["b"])
    real.kill("hub")
    real.restart("hub")
    for name in "ab":
        real.join(name, files[name])
    assert real.finish().lines()
