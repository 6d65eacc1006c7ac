"""One real comparison, whose directory each test copies, may alter, and reports on again."""

import json
import shutil
from html.parser import HTMLParser

import numpy as np
import polars as pl
import pytest

import unalike
from unalike.engine.storage.directory import RunDirectory
from unalike.kit import Averaging
from unalike.reporting import write_report

# A user's text must stay text everywhere, so all of it here tries to be something else.
NAMES = ("%{x} &amp; <!--<script>", "</script><img src=x>", "<b>=1+1", "=1+1")
WORD = "@<i>_{{7*7}}"


@pytest.fixture(scope="session")
def comparison(tmp_path_factory):
    """It has every section but those of trees and periods. `WORD` is a method, column and class."""
    draw = np.random.default_rng(0)
    site, x = np.resize(NAMES, 800), draw.normal(size=(800, 6))
    x[site == NAMES[0], 5] += 3
    job = draw.choice([WORD, "other"], 800)
    ill = x[:, :5].sum(1) + (job == WORD) + draw.normal(size=800) > 0.5
    rows = pl.DataFrame(x).with_columns(site=site, ill=np.where(ill, WORD, "well"))

    def own_method():
        return Averaging()

    own_method.__name__ = WORD
    out = tmp_path_factory.mktemp("comparison")
    unalike.compare(
        rows.with_columns(pl.Series(WORD, job)),
        out,
        data={"target": "ill", "client": "site", "report_by": [WORD], "positive": WORD},
        methods=["fedavg", own_method],
        compare={"trials": 1, "seeds": 2, "cross_fit": False, "sweep": {"train.epochs": [1, 2]}},
        model="mlp-8",
        trees=False,
        rounds=6,
        train={"lr": 0.1},
        clock={"speed": 100},
        gate={"worst": 0.1},
        workers=1,
        progress=False,
    )
    return out


class StoredRun:
    """A copy of the comparison, without its report. `logs` has each method's file."""

    names, word = NAMES, WORD

    def __init__(self, comparison, path):
        unread = shutil.ignore_patterns("report.html", "tables", "models", "repeats", "welcome")
        self.directory = RunDirectory(shutil.copytree(comparison, path, ignore=unread))
        self.results = self.read("results.json")
        self.logs = {name: own["log"] for name, own in self.results["methods"].items()}

    def read(self, file):
        return json.loads((self.directory.path / file).read_text())

    def write(self, file, *values):
        (path := self.directory.path / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(value) + "\n" for value in values))

    def lines(self, file):
        return list(map(json.loads, (self.directory.path / file).read_text().splitlines()))

    def report(self, tensorboard=False):
        """From `results` as they now stand."""
        self.write("results.json", self.results)
        write_report(self.directory, True, tensorboard)
        return Page(self.directory.report)

    def rename(self, names):
        """Give it these clients in place of its own, whose entries are dealt to them in turn."""

        def dealt(value, most):
            if not isinstance(value, dict | list):
                return value
            if value and all(own in NAMES for own in value):
                new = {name: NAMES[place % 4] for place, name in enumerate(names[:most])}
                new = {name: old for name, old in new.items() if old in value}
                return list(new) if isinstance(value, list) else {n: value[new[n]] for n in new}
            if isinstance(value, list):
                return [dealt(own, most) for own in value]
            sampled = {"drift": 256, "feature_means": 12}
            return {key: dealt(own, sampled.get(key, most)) for key, own in value.items()}

        self.results = dealt(self.results, None)
        self.write("labels.json", dealt(self.read("labels.json"), None))
        for log in ("fedavg", WORD):
            self.write(self.logs[log], *dealt(self.lines(self.logs[log]), 1000))
        # So that no two have the same gain.
        shifts = np.random.default_rng(0).normal(0, 0.02, len(names))
        for (name, own), shift in zip(list(self.results["clients"].items()), shifts.tolist()):
            own = own | own.get("evidence", {})
            moved = {"gain": own["gain"] + shift, "evidence": None}
            moved["gain_interval"] = [end + shift for end in own["gain_interval"]]
            self.results["clients"][name] = own | moved
        return self


class Page(HTMLParser):
    """The page's `text` and `tags`, and its `charts` by title, without running it."""

    def __init__(self, path):
        super().__init__()
        self.path, self.tags, self.charts, self._words = path, [], {}, []
        # Without plotly and our own script, which follow the footer.
        self.feed(path.read_text("utf-8").partition("</footer>")[0])
        self.text = " ".join(" ".join(self._words).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        if self.cdata_elem is None:
            self._words += [data] * bool(data.strip())
        elif data.startswith("{"):
            self.charts[self._words[-1]] = json.loads(data)

    def traces(self, title):
        (chart,) = (chart for key, chart in self.charts.items() if key.startswith(title))
        return chart["frames"][-1][1]


@pytest.fixture
def stored(comparison, tmp_path):
    return StoredRun(comparison, tmp_path / "study")


@pytest.fixture
def read_page():
    return Page


@pytest.fixture(scope="session")
def crowd(comparison, tmp_path_factory):
    """The page of 10,000 clients. To train so many would take minutes, so they are copies."""
    names = ["<b>=1+1", *(f"device-{number:05}" for number in range(1, 10_000))]
    stored = StoredRun(comparison, tmp_path_factory.mktemp("crowd") / "study")
    del stored.results["contributions"]  # They take a training a client, so no crowd has them.
    return stored.rename(names).report()
