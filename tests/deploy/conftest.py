import itertools

import polars as pl
import pytest
from deploy.federations import Federation

import unalike
from unalike.config.reading import merged, spelled_out


@pytest.fixture
def federation(tmp_path):
    made, counter = [], itertools.count()

    def federation():
        made.append(Federation(tmp_path / f"federation-{next(counter)}"))
        return made[-1]

    yield federation
    for own in made:
        own.close()


@pytest.fixture
def files(sites, tmp_path):
    """A file for each of four sites, by name, in one folder."""
    folder, frame = tmp_path / "files", pl.read_csv(sites)
    folder.mkdir()
    for name in "abcd":
        frame.filter(site=name).drop("site", "cost", "part").write_csv(folder / f"{name}.csv")
    return {name: folder / f"{name}.csv" for name in "abcd"}


@pytest.fixture
def settings(files):
    """An experiment on those files, small and with nothing left to search for."""

    def settings(**changes):
        usual = {"rounds": 3, "baselines": [], "model": "mlp", "method": "fedavg"}
        usual |= {"data": {"source": str(files["a"].parent), "target": "ill"}, "train": {"lr": 0.1}}
        usual |= {"engine": {"stack": False}, "report": {"html": False}, "trees": False}
        found = merged(spelled_out(usual), spelled_out(changes))
        return {key: value for key, value in found.items() if value not in (None, {"name": None})}

    return settings


@pytest.fixture
def simulated(tmp_path):
    counter = itertools.count()

    def simulated(settings, command=unalike.run):
        out = tmp_path / f"simulated-{next(counter)}"
        return command(None, out, workers=1, progress=False, **settings)

    return simulated


@pytest.fixture
def across(federation, files):
    """Serve, and join at every site."""

    def across(settings, *options, joining=()):
        own = federation().serve(settings, files, *options)
        for name, file in files.items() if own.alive("hub") else ():
            own.join(name, file, *joining)
        return own

    return across
