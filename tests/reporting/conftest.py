"""Made-up run directories, in the form that `compare` writes, of any size and without training."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest

from unalike.core.metrics import METRICS
from unalike.engine.server.diagnostics import due
from unalike.engine.storage.directory import RunDirectory
from unalike.reporting import write_report
from unalike.study.evaluation.summaries import spread
from unalike.study.evaluation.verdict import judged, verdict

HOSTILE = "<b>=1+1"
AUC = METRICS["auc"]
COURSE = {"lr": 0.1, "rounds": 12, "kept_round": 10, "own_rounds": 0, "validation": 0.8}
COURSE |= {"improving": False, "unstable": False, "diverged": False, "out_of_time": False}


class MadeUp:
    """`word` goes wherever a user's text can, other than in the clients' `names`."""

    def __init__(self, path, names, word="ward"):
        self.directory, self.names, self.word = RunDirectory(path), list(names), word
        self._draw = np.random.default_rng(0)
        self.logs = {"fedavg": "methods/0.jsonl", word: "methods/1.jsonl"}
        self.logs |= {name: f"baselines/{name}.jsonl" for name in ("alone", "pooled")}
        for place, (name, log) in enumerate(self.logs.items()):
            lines = [self._line(n, place, name in ("alone", "pooled")) for n in range(1, 13)]
            self.write(log, *lines)
        self.write("rounds.jsonl", *self.lines("methods/1.jsonl"))
        settings = {"seed": 0, "data": {"target": word}}
        manifest = {"format": 1, "kind": "comparison", "versions": {"unalike": "0.1.0"}}
        self.write("run.json", manifest | {"experiment": settings})
        counts = {name: self._draw.integers(1, 90, 2).tolist() for name in self.names}
        rows = {name: sum(own) for name, own in counts.items()}
        self.write("labels.json", {"classes": ["well", word], "rows": rows, "clients": counts})
        self.write("inspection.json", {"findings": [f"Feature shift: it is largest in {word}."]})
        self.results = self._results()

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

    def _line(self, number, place, baseline):
        draw, left = self._draw, 1 / (number + 1)
        score = 0.84 - (0.03, 0, 0.06, 0.01)[place] - 0.3 * left
        line = {"round": number, "seconds": 0.5, "bytes_up": 1000, "bytes_down": 3000}
        line |= {"screened": {}, "validation": {"score": score, "loss": 1.2 - score, "failed": 0}}
        line |= {} if baseline else self._ledger(number)
        if baseline or not due(number):
            return line
        drift = {n: [left * draw.uniform(1, 2), draw.uniform(-0.2, 0.8)] for n in self.names[:256]}
        features = {
            name: [[y * number / 3 + draw.normal(), draw.normal(), y] for y in [0, 1] * 10]
            for name in self.names[:12]
        }
        return line | {"loss": 1.1 - score, "drift": drift, "feature_means": features}

    def _ledger(self, number):
        """Of a crowd, a twelfth is asked in each round. One is late, and one lost."""
        asked = self.names[number - 1 :: 12] if len(self.names) > 100 else self.names
        turn = number % len(asked)
        order = asked[turn:] + asked[:turn]
        return {
            "clock": 30.0 * number,
            "answered": order[2:],
            "late": order[:1],
            "lost": dict.fromkeys(order[1:2], f"it declined: {self.word}"),
            "bytes": {name: [250, 750] for name in asked},
            "ledger": {name: {"seconds": 20.0, "error": 0.25} for name in asked},
        }

    def _client(self):
        alone, gain = self._draw.uniform(0.7, 0.85), self._draw.normal(0.04, 0.035)
        width, share = self._draw.uniform(0.015, 0.04), round(self._draw.random(), 3)
        joint = [gain - 1.3 * width, gain + 1.3 * width]
        return {
            "rows": {"train": 600, "validation": 200, "test": 200},
            "model": self.word,
            "rounds": 12,
            "score": alone + gain,
            "alone": alone,
            "pooled": alone + 0.04,
            "gain": gain,
            "gain_interval": [gain - width, gain + width],
            "joint_interval": joint,
            "verdict": judged(joint),
            "bytes_up": 3000,
            "bytes_down": 9000,
            "metrics": {"auc": alone + gain, "log-loss": 1.2 - alone},
            "choice": {self.word: share, "alone": 1 - share},
            "methods": dict.fromkeys(self.logs, alone),
        }

    def _results(self):
        clients, word = {name: self._client() for name in self.names}, self.word
        owns, sizes = clients.values(), [200] * len(clients)
        summary = spread([own["score"] for own in owns], sizes, AUC)
        summary |= {k: float(np.mean([o[k] for o in owns])) for k in ("alone", "pooled", "gain")}
        summary |= {k: sum(own[k] for own in owns) for k in ("bytes_up", "bytes_down")}
        summary["gain_interval"] = [summary["gain"] - 0.012, summary["gain"] + 0.012]
        summary["pooled_gain_interval"] = None
        summary["metrics"] = {
            name: spread([own["metrics"][name] for own in owns], sizes, METRICS[name])
            for name in ("auc", "log-loss")
        }
        group = {"rows": 400, "score": 0.8, "alone": 0.75, "metrics": {"auc": 0.8}}
        groups = {
            name: group | {"tpr": rate, "tpr_interval": [rate - 0.05, rate + 0.05]}
            for name, rate in ((word, 0.6), ("other", 0.75))
        }

        def point(alpha):
            def figures(score):
                return {
                    "by_seed": [score - 0.01, score + 0.01],
                    "weighted": score,
                    "weighted_sd": 0.014,
                }

            methods = {name: figures(0.7 + alpha * i / 400) for i, name in enumerate(self.logs)}
            return {"settings": {word: alpha}, "choice": figures(0.8), "methods": methods}

        added = {n: {"added": o["gain"] / 9, "share": 1 / len(owns)} for n, o in clients.items()}
        results = {
            "format": 1,
            "metric": "auc",
            "method": word,
            "winner": word,
            "trials": 6,
            "clients": clients,
            "summary": summary,
            "groups": [{"column": word, "groups": groups, "tpr_gap": 0.15, "too_small": 0}],
            "privacy": None,
            "training": dict(COURSE),
            "baselines": {"alone": dict(COURSE), "pooled": dict(COURSE)},
            "methods": {
                name: summary | {"chosen": 0.25, "training": dict(COURSE), "log": log}
                for name, log in self.logs.items()
            },
            "contributions": {"method": word, "loss": "log-loss", "clients": added},
            "series": [point(alpha) for alpha in (0.1, 1, 10)],
            "gate": {"passed": True, "failures": [], "unjudged": []},
            "notices": [f"The column {word} has gaps."],
        }
        return results | {"verdict": verdict(results, AUC)}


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
def made_up(tmp_path):
    def made_up(names=("north", "south", "east", "west"), word="ward"):
        return MadeUp(tmp_path / "study", names, word)

    return made_up


@pytest.fixture
def read_page():
    return Page


@pytest.fixture
def hostile(made_up):
    names = [HOSTILE, "=1+1", "</script><img src=x>", "%{x} &amp; <!--<script>"]
    return made_up(names, word="@<i>_{{7*7}}")


@pytest.fixture(scope="session")
def crowd(tmp_path_factory):
    """The page of 10,000 clients."""
    names = [HOSTILE, *(f"device-{number:05}" for number in range(1, 10_000))]
    return MadeUp(tmp_path_factory.mktemp("crowd"), names).report()
