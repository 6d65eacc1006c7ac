"""Whether `glm`'s 95% intervals cover the truth, and the stroke trial across real sites.

    python studies/regression.py coverage [--repeats 1000]
    python studies/regression.py stroke --data FOLDER --out FOLDER

`coverage` runs the method's two halves on made-up sites, in memory. For `stroke`, the first FOLDER
holds stroke/ist.csv.gz, from the International Stroke Trial. Its countries are dealt to four sites,
each a process that runs the command, with masks on. That needs statsmodels. The exit status is 1
if a figure is not the pooled fit's.
"""

import argparse
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
from runner import table
from scipy import special, stats

from unalike.core.channels import Inbox
from unalike.core.client import Client
from unalike.core.method import Member
from unalike.core.outcomes import pack_outcomes
from unalike.core.task import Task
from unalike.methods.glm import glm

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from deploy.federations import Federation, until

SLOPES = np.array([0.5, -0.3, 0.0])


class Setting(NamedTuple):
    """Each site has so many `people`, with `visits` rows each that share most of their luck."""

    family: str
    intercept: str = "common"
    visits: int = 1
    errors: str = "auto"
    sites: int = 5
    people: int = 120


SETTINGS = [
    *(Setting(family) for family in ("linear", "logistic", "multinomial", "poisson")),
    *(Setting(family, visits=4) for family in ("linear", "logistic", "poisson")),
    Setting("logistic", visits=4, errors="ordinary"),
    Setting("logistic", "site", visits=4),
    Setting("logistic", "random", sites=12, people=50),
    Setting("linear", "random", visits=4, sites=12, people=30),
]


class InMemory:
    """As much of a `Federation` as a regression uses, with no files and no masks."""

    def __init__(self, method: Any, task: Task, sites: list[tuple[Any, Any, Any]]) -> None:
        layout: Any = SimpleNamespace(task=task, initial={}, context={})
        self.method, self.layouts, self.min_count, self.clients = method, [layout], 1, {}
        self.cohort = [Member(at, str(at), len(own[0]), layout) for at, own in enumerate(sites)]
        for member, (x, y, people) in zip(self.cohort, sites):
            rows = torch.from_numpy(x), torch.from_numpy(y)
            own = Client(member.name, task, layout, *rows, {}, (), layout, groups=people.copy)
            self.clients[member.name] = own

    def ask(self, op: str, message_for: Any, to: list[Member]) -> Inbox:
        inbox, channels = Inbox(), self.method.uploads(op, self.layouts[0])
        for member in to:
            reply = self.method.client(op, self.clients[member.name], message_for(member))
            inbox.put(member.name, 1, reply, channels)
        return inbox


def draw_site(setting: Setting, draw: np.random.Generator) -> tuple[Any, Any, Any]:
    """Rows of one person are alike, and each row by itself follows the model."""
    people = np.arange(setting.people).repeat(setting.visits)

    def alike(*shape: int) -> Any:
        common = draw.normal(size=(setting.people, *shape))[people]
        return 0.8 * common + 0.6 * draw.normal(size=common.shape)

    x, luck = alike(len(SLOPES)) + draw.normal(0, 0.5, len(SLOPES)), special.ndtr(alike())
    eta = x @ SLOPES + draw.normal(0, 0.7) * (setting.intercept != "common")
    if setting.family == "multinomial":
        chances = special.softmax(np.outer(eta, [0, 1, -1]), 1)
        return x, (chances.cumsum(1) < luck[:, None]).sum(1), people
    if setting.family == "poisson":
        years = draw.uniform(0.5, 2, len(x))
        return x, pack_outcomes(stats.poisson.ppf(luck, years * np.exp(eta)), None, years), people
    linear = setting.family == "linear"
    return x, eta + special.ndtri(luck) if linear else 1 * (luck < special.expit(eta)), people


def measure_coverage(repeats: int) -> bool:
    lines = []
    for number, setting in enumerate(SETTINGS):
        classes = {"logistic": 2, "multinomial": 3}.get(setting.family)
        task = Task(
            (len(SLOPES),), classes, outcome="count" if setting.family == "poisson" else None
        )
        method: Any = glm(intercept=setting.intercept, errors=setting.errors)
        draw, covered, trips = np.random.default_rng(number), [], []
        for _ in range(repeats):
            sites = [draw_site(setting, draw) for _ in range(setting.sites)]
            found = method.summary(method.round(InMemory(method, task, sites), {}), task)
            facts, signs = found["regression"], {None: 1, "0": 0, "1": 1, "2": -1}
            for own in (own for own in found["coefficients"] if own["term"] != "intercept"):
                sign = signs[own.get("outcome")] - (signs[facts["baseline"]] if classes == 3 else 0)
                low, high = own["interval"] or (np.nan, np.nan)
                covered.append(low <= sign * SLOPES[int(own["term"][1:])] <= high)
            trips.append(facts["trips"])
        size = f"{setting.sites} x {setting.people} x {setting.visits}"
        figures = f"{np.mean(covered):.1%}", f"{np.median(trips):g}", max(trips)
        lines.append([setting.family, setting.intercept, size, facts["errors"], *figures])
    sizes = "sites x people x rows"
    table(["family", "intercept", sizes, "errors", "covered", "median trips", "most"], lines)
    return True


def fit_stroke(data: Path, out: Path) -> bool:
    import statsmodels.api as sm

    columns = ["AGE", "RSBP", "SEX", "RCONSC", "RXASP", "ID14"]
    trial = pl.read_csv(data / "stroke/ist.csv.gz", columns=["COUNTRY", *columns])
    levels = [("SEX", "M"), ("RCONSC", "D"), ("RCONSC", "U"), ("RXASP", "Y")]
    marks = [(pl.col(name) == level).alias(f"{name}={level}") for name, level in levels]
    x = trial.select(pl.lit(1).alias("intercept"), "AGE", "RSBP", *marks).cast(pl.Float64)
    pooled = sm.Logit(trial["ID14"].to_numpy(), x.to_numpy()).fit(disp=False, tol=1e-12)
    countries, files = trial["COUNTRY"].unique().sort().to_list(), {}
    out.mkdir(parents=True, exist_ok=True)
    for at, name in enumerate("abcd"):
        files[name] = out / f"{name}.csv"
        trial.filter(pl.col("COUNTRY").is_in(countries[at::4]))[columns].write_csv(files[name])
    reference = {"SEX": "F", "RCONSC": "F", "RXASP": "N"}
    settings = {"method": {"name": "glm"}, "data": {"target": "ID14", "reference": reference}}
    settings |= {"uplink": {"secure": True}, "baselines": []}
    return fit_at_sites(settings, files, out, ("nobody", "b", "hub"), x.columns, pooled, "a")[0]


def fit_at_sites(
    settings: dict[str, Any],
    files: dict[str, Path],
    out: Path,
    victims: Sequence[str],
    terms: Sequence[str],
    pooled: Any,
    watched: str,
) -> tuple[bool, dict[str, Any]]:
    """One run for each of the `victims`, with the trips that the `watched` site counts.

    Returns whether every table is statsmodels' `pooled` fit, and the last run's results.
    """
    lines, tables = [], []
    for killed in victims:
        shutil.rmtree(folder := out / f"killed-{killed}", ignore_errors=True)
        with closing(Federation(folder)) as real:
            real.serve(settings, files)
            for name, file in files.items():
                real.join(name, file)
            if killed != "nobody":
                until(lambda real=real: count_trips(real, watched)["step"] >= 2, 1800)
                real.kill(killed)
                real.restart(killed)
            real.finish(seconds=1800)
        tables.append(found := (results := real.results("hub"))["coefficients"])
        own = {row["term"]: (row["estimate"], row["se"]) for row in found}
        gaps = np.abs(np.array([own[term] for term in terms]).T - [pooled.params, pooled.bse])
        trips = count_trips(real, watched)
        fitting = sum(count for op, count in trips.items() if not op.startswith("@"))
        at_sites = [real.results(name)["coefficients"] for name in files]
        same = all(own == found for own in (tables[0], *at_sites))
        lines.append([killed, fitting, trips.total(), *gaps.max(1), same])
    header = ["killed", "trips of both fits", "with scoring and delivery"]
    header += ["largest gap to statsmodels: estimate", "standard error", "equal to the bit"]
    table(header, ([*own[:3], f"{own[3]:.0e}", f"{own[4]:.0e}", own[5]] for own in lines))
    return all(max(own[3:5]) < 1e-5 and own[5] for own in lines), results


def count_trips(real: Federation, site: str) -> Counter[str]:
    """The trainings' questions that one site got, by op."""
    lines = [own for own in real.lines(site, "log.jsonl") if own["event"] == "task-received"]
    return Counter(own["op"] for own in lines if own.get("kind") in ("work", "mask"))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=["coverage", "stroke"])
    parser.add_argument("--repeats", type=int, default=1000, help="made-up federations a setting")
    parser.add_argument("--data", type=Path, help="the folder with stroke/ist.csv.gz")
    parser.add_argument("--out", type=Path, help="where the runs are kept")
    options = parser.parse_args()
    if options.study == "coverage":
        return not measure_coverage(options.repeats)
    if not (options.data and options.out):
        parser.error("stroke needs --data and --out")
    return not fit_stroke(options.data, options.out.absolute())


if __name__ == "__main__":
    sys.exit(main())
