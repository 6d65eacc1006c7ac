"""Four hospitals as real sites: beside the simulation, under kills, and on a bad network.

    python studies/sites.py digests|kills|network|masks --data FOLDER --out FOLDER
    python studies/sites.py trees --table TABLE.csv --data FOLDER --out FOLDER

The first FOLDER holds heart-disease/hospitals/, a CSV file a hospital, from the UCI heart disease
data. Each party is a process that runs the command. The coordinator is given no data, and a site
only its own file. `network`, `masks` and `trees` need Linux, root, and what `testbed.py` names.
`trees` deals the clients (`site`) of a table with `y` and `part` to the four sites. The exit
status is 1 if a digest or a choice is not the simulation's.
"""

import argparse
import json
import random
import shutil
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from runner import table
from testbed import HUB, Link, Testbed, enter

import unalike
from unalike.config.reading import merged
from unalike.deploy.https import audit_log

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from deploy.federations import Federation, until

COMMON = {"data": {"target": "disease"}, "engine": {"stack": False}}
FIXED = {"rounds": 20, "model": {"name": "mlp"}, "train": {"lr": 0.05}}
UNLIKE = {"model": {"name": ["mlp", "linear", "mlp-16", "mlp-64-64"]}}
EXPERIMENTS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "pfedes": FIXED | UNLIKE | {"method": {"name": "pfedes"}},
    "fedrep+spc": FIXED | {"method": {"name": "fedrep", "correction": "spc"}},
    "fedmd": FIXED | UNLIKE | {"method": {"name": "fedmd"}},
    "trees": {"method": {"name": "trees"}},
    "compare": {"compare": {"cross_fit": False}, "trees": True},
}
# The public rows are no patient's: each column is drawn by itself from its range.
RANGES = {"age": (30, 75), "sex": (0, 1), "cp": (1, 4), "trestbps": (100, 180), "chol": (150, 350)}
RANGES |= {"fbs": (0, 1), "restecg": (0, 2), "thalach": (80, 190), "exang": (0, 1)}
RANGES |= {"oldpeak": (0, 4), "slope": (1, 3), "ca": (0, 3), "thal": (3, 7)}

LINKS = {
    "cleveland": Link(delay=5),
    "hungarian": Link(delay=40, loss=2),
    "switzerland": Link(delay=100, loss=10),
    "va": Link(delay=20),
}
CUT, CUT_AFTER, MENDED_AFTER = "va", 10, 20


class Study:
    def __init__(self, data: Path, out: Path) -> None:
        self._hospitals, self._out = data / "heart-disease/hospitals", out
        self.files = {}
        for file in sorted(self._hospitals.glob("*.csv")):
            (folder := out / "files" / file.stem).mkdir(parents=True, exist_ok=True)
            self.files[file.stem] = shutil.copyfile(file, folder / file.name)
        if self.files.keys() != LINKS.keys():
            sys.exit(f"{self._hospitals} should hold a CSV file for each of {', '.join(LINKS)}.")
        draw = np.random.default_rng(0)
        public = {name: draw.integers(low, high + 1, 200) for name, (low, high) in RANGES.items()}
        pl.DataFrame(public).write_csv(out / "public.csv")

    def settings(self, name: str) -> dict[str, Any]:
        public = {"data": {"public": str(self._out / "public.csv")}} if name == "fedmd" else {}
        return merged(merged(COMMON, EXPERIMENTS[name]), public)

    def simulated(self, name: str) -> dict[str, Any]:
        out = self._out / "simulated" / name
        if not (out / "results.json").exists():
            command = unalike.compare if name == "compare" else unalike.run
            own = {"workers": 1, "progress": False, "overwrite": True}
            command(self._hospitals, out, **own, **self.settings(name))
        return json.loads((out / "results.json").read_text())

    def federation(self, *place: str) -> Federation:
        folder = self._out.joinpath(*place)
        shutil.rmtree(folder, ignore_errors=True)
        return Federation(folder)

    def begin(self, real: Federation, name: str) -> None:
        real.serve(self.settings(name), self.files, *["--compare"] * (name == "compare"))
        for site, file in self.files.items():
            real.join(site, file)

    def unbroken(self, name: str) -> Federation:
        """A run that has finished is read back."""
        real = Federation(self._out / "digests" / name)
        if not all((real.folder / own / "results.json").exists() for own in ("hub", *self.files)):
            with closing(self.federation("digests", name)) as real:
                self.begin(real, name)
                real.finish(seconds=3600)
        return real

    def alike(self, real: Federation, name: str, key: str) -> int:
        """At how many sites this entry of the results is the simulation's."""
        expected = self.simulated(name)["clients"]
        return sum(
            real.results(site)["clients"][site].get(key) == expected[site].get(key)
            for site in self.files
        )

    def verify_logs(self, real: Federation) -> None:
        for site in self.files:
            audit_log.verify(real.folder / site / "log.jsonl", real.hub / "log.jsonl")
            audit_log.verify(real.hub / "log.jsonl", real.folder / site / "log.jsonl")


class Tasks:
    """How far a run is: the different tasks that have been sent, of which a repeat is none."""

    def __init__(self, real: Federation) -> None:
        self._path, self._read, self._sent = real.hub / "log.jsonl", 0, set[tuple[str, ...]]()

    def __len__(self) -> int:
        with self._path.open("rb") as file:
            file.seek(self._read)
            # What follows the last line end is still being written.
            for line in file.read().split(b"\n")[:-1]:
                self._read += len(line) + 1
                if (own := json.loads(line))["event"] == "task-sent":
                    self._sent.add((own["site"], own["head_sha256"], own["body_sha256"]))
        return len(self._sent)


def digests(study: Study, options: argparse.Namespace) -> bool:
    lines, keys, same = [], ("digest", "score", "alone", "choice"), True
    for name in options.only:
        real, expected = study.unbroken(name), study.simulated(name)
        counts = [study.alike(real, name, key) for key in keys]
        ours, theirs = (own["method"] for own in (real.results("hub"), expected))
        same &= min(counts) == len(study.files) and ours == theirs
        figures = (f"{expected['summary'][key]:.3f}" for key in ("weighted", "alone"))
        lines.append([name, f"{ours}, {theirs}", *counts, *figures, len(Tasks(real))])
    alike = (f"same {key}" for key in keys)
    table(["experiment", "method: real, simulated", *alike, "AUC", "alone", "tasks"], lines)
    return same


def killing(real: Federation, tasks: int, count: int, draw: random.Random) -> Iterator[str]:
    """Kill and restart a party at each of `count` random points among the run's `tasks`."""
    sent = Tasks(real)
    for point in sorted(draw.randrange(tasks) for _ in range(count)):
        until(lambda point=point: len(sent) >= point or not real.alive("hub"))
        time.sleep(draw.uniform(0, 0.02))
        real.check()
        if living := [name for name in real.processes if real.alive(name)]:
            victim = "hub" if "hub" in living and draw.random() < 1 / 3 else draw.choice(living)
            real.kill(victim)
            if real.ended(victim) < 0:
                yield victim
                real.restart(victim)


def kills(study: Study, options: argparse.Namespace) -> bool:
    lines, same = [], True
    for name in options.only:
        tasks, draw = len(Tasks(study.unbroken(name))), random.Random(f"{options.seed} {name}")
        with closing(study.federation("kills", name)) as real:
            study.begin(real, name)
            killed = Counter(killing(real, tasks, options.kills, draw))
            real.finish(seconds=3600)
        study.verify_logs(real)
        counts = [study.alike(real, name, key) for key in ("digest", "alone", "choice")]
        same &= min(counts) == len(study.files)
        lines.append([name, killed["hub"], killed.total() - killed["hub"], *counts])
    killed = ["kills of the coordinator", "of sites"]
    table(["experiment", *killed, "same digest", "same alone", "same choice"], lines)
    return same


def network(study: Study, options: argparse.Namespace) -> bool:
    schedule = {"kind": "deadline", "deadline": 1.0}
    settings = study.settings("fedrep+spc") | {"rounds": 40, "schedule": schedule}
    with Testbed(LINKS) as hosts, closing(study.federation("network")) as real:
        at = {name: partial(enter, hosts.namespace(name)) for name in ("hub", *LINKS)}
        real.serve(settings, LINKS, "--listen", f"{HUB}:8443", before=at["hub"])
        for site, file in study.files.items():
            real.join(site, file, "--share-scores", before=at[site])
        until(lambda: len(real.lines()) >= CUT_AFTER)
        with hosts.cut_off(CUT):
            start = time.monotonic()
            until(lambda: len(real.lines()) >= MENDED_AFTER)
        seconds = time.monotonic() - start
        real.finish(seconds=1800)
    study.verify_logs(real)
    rounds, results, lines = real.lines(), real.results("hub"), []
    for site, link in LINKS.items():
        missed = [own["round"] for own in rounds if site not in own["answered"]]
        late = sum(site in own["late"] for own in rounds)
        taken = [own["ledger"][site]["seconds"] for own in rounds if site in own["answered"]]
        ledger = len(taken), late, f"{np.median(taken):.2f}", " ".join(map(str, missed))
        score = results["clients"][site]["score"]
        lines.append([site, link.delay, link.loss, *ledger, score and f"{score:.3f}"])
    ledger = ["answered", "late", "median seconds", "rounds missed"]
    table(["site", "delay (ms)", "loss (%)", *ledger, "AUC"], lines)
    times = [own["seconds"] for own in rounds]
    print(f"{CUT} was cut off for {seconds:.0f} s, after round {CUT_AFTER} until {MENDED_AFTER}.")
    print(f"A round took {np.median(times):.1f} s at the median, and {max(times):.1f} s at most.")
    return len(rounds) == settings["rounds"]


def masks(study: Study, options: argparse.Namespace) -> bool:
    """A round with its validation, in runs that take turns, since the machine's speed wanders."""
    seconds: dict[tuple[str, bool], list[float]] = {}
    with Testbed(dict.fromkeys(LINKS, Link(delay=options.delay))) as hosts:
        at = {name: partial(enter, hosts.namespace(name)) for name in ("hub", *LINKS)}
        for _, name, masked in product(range(3), ("fedavg", "pfedes"), (False, True)):
            settings = study.settings("pfedes") if name == "pfedes" else merged(COMMON, FIXED)
            settings |= {"method": {"name": name}, "baselines": []}
            settings |= {} if masked else {"uplink": {"secure": False}}
            with closing(study.federation("masks")) as real:
                real.serve(settings, LINKS, "--listen", f"{HUB}:8443", before=at["hub"])
                for site, file in study.files.items():
                    real.join(site, file, before=at[site])
                real.finish(seconds=1800)
            sent = {key for own in real.lines(file="log.jsonl") for key in own.get("sends", ())}
            assert ("@secure" in sent, "update" in sent) == (masked, not masked)
            seconds.setdefault((name, masked), []).extend(own["seconds"] for own in real.lines())
    lines = []
    for name in ("fedavg", "pfedes"):
        plain, masked = (np.median(seconds[name, own]) for own in (False, True))
        lines.append([name, f"{plain:.3f}", f"{masked:.3f}", f"{masked / plain:.2f}"])
    table(["method", "median seconds a round", "masked", "ratio"], lines)
    return True


def trees(study: Study, options: argparse.Namespace) -> bool:
    rows = pl.read_csv(options.table, infer_schema=False)
    clients = rows["site"].value_counts().sort("count", "site", descending=True)["site"]
    settings = {"data": {"target": "y", "split": "part"}, "method": {"name": "trees"}}
    links = dict.fromkeys(LINKS, Link(delay=options.delay))
    with Testbed(links) as hosts, closing(study.federation("trees")) as real:
        at = {name: partial(enter, hosts.namespace(name)) for name in ("hub", *LINKS)}
        start = time.monotonic()
        real.serve(settings, LINKS, "--listen", f"{HUB}:8443", before=at["hub"])
        for place, site in enumerate(LINKS):
            file = real.folder / f"{site}.csv"
            own = pl.col("site").is_in(clients[place :: len(LINKS)].to_list())
            rows.filter(own).drop("site").write_csv(file)
            real.join(site, file, "--share-scores", before=at[site])
        real.finish(seconds=3600)
    seconds, found = time.monotonic() - start, real.results("hub")
    summary, rounds = found["summary"], real.lines()
    line = [f"{seconds:.0f}", f"{sum(own['seconds'] for own in rounds):.0f}", len(rounds)]
    line += [
        len(Tasks(real)) // len(LINKS),
        *(f"{summary[k] / 4e6:.0f}" for k in ("bytes_up", "bytes_down")),
    ]
    titles = ["seconds", "in the trees' rounds", "rounds", "trips a site", "MB up a site", "down"]
    table(
        [*titles, "score", "alone"],
        [[*line, f"{summary['weighted']:.3f}", f"{summary['alone']:.3f}"]],
    )
    return True


if __name__ == "__main__":
    studies = {own.__name__: own for own in (digests, kills, network, masks, trees)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="where the runs are kept")
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--kills", type=int, default=50, help="in each experiment")
    parser.add_argument("--seed", type=int, default=0, help="of the kills")
    parser.add_argument("--delay", type=int, default=40, help="ms each way, for masks and trees")
    parser.add_argument("--table", type=Path, help="for trees")
    options = parser.parse_args()
    study = Study(options.data.absolute(), options.out.absolute())
    sys.exit(not studies[options.study](study, options))
