"""Whether `cox`'s intervals cover the truth, and the stroke trial with countries as real sites.

    python studies/survival.py coverage [--repeats 1000]
    python studies/survival.py stroke --data FOLDER --out FOLDER [--largest 4] [--kill hub]

`coverage` runs the method's two halves on made-up sites, in memory. For `stroke`, the first FOLDER
holds stroke/ist.csv.gz, from the International Stroke Trial. The largest countries and the two
smallest are each a process that runs the command, with masks on. That needs statsmodels. The exit
status is 1 if a figure is not the pooled fit's.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from regression import SLOPES, InMemory, fit_at_sites
from runner import table
from scipy import special

from unalike.core.outcomes import pack_outcomes
from unalike.core.task import Task
from unalike.methods.cox import cox


class Setting(NamedTuple):
    """A person's `visits` share most of their luck. Times are rounded up to a multiple of `step`.

    With `fading`, the first column's effect is not the same at all times.
    """

    visits: int = 1
    errors: str = "auto"
    step: float = 1e-9
    fading: bool = False
    sites: int = 5
    people: int = 120


SETTINGS = [
    Setting(),
    Setting(errors="robust"),
    Setting(step=0.1),
    Setting(visits=4),
    Setting(visits=4, step=0.1),
    Setting(visits=4, errors="ordinary"),
    Setting(fading=True),
]


def draw_site(setting: Setting, draw: np.random.Generator) -> tuple[Any, Any, Any]:
    """Each site has a Weibull baseline of its own, and each row by itself follows the model."""
    people = np.arange(setting.people).repeat(setting.visits)

    def alike(*shape: int) -> Any:
        common = draw.normal(size=(setting.people, *shape))[people]
        return 0.8 * common + 0.6 * draw.normal(size=common.shape)

    x, luck = alike(len(SLOPES)) + draw.normal(0, 0.5, len(SLOPES)), special.ndtr(alike())
    power = draw.uniform(0.7, 1.4) * np.exp(0.15 * setting.fading * x[:, 0])
    time = (-np.log(luck) / np.exp(x @ SLOPES + draw.normal(0, 0.5))) ** power
    time, end = (np.ceil(own / setting.step) for own in (time, draw.uniform(0, 3, len(x))))
    return x, pack_outcomes(np.minimum(time, end), event=time <= end), people


def measure_coverage(repeats: int) -> bool:
    lines, task = [], Task((len(SLOPES),), None, outcome="survival")
    for number, setting in enumerate(SETTINGS):
        method: Any = cox(errors=setting.errors)
        draw, covered, rejected, trips = np.random.default_rng(number), [], [], []
        for _ in range(repeats):
            sites = [draw_site(setting, draw) for _ in range(setting.sites)]
            found = method.summary(method.round(InMemory(method, task, sites), {}), task)
            facts, intervals = found["regression"], (c["interval"] for c in found["coefficients"])
            covered += [low <= true <= high for true, (low, high) in zip(SLOPES, intervals)]
            rejected.append(facts["proportional_hazards"]["p"] < 0.05)
            trips.append(facts["trips"])
        size = f"{setting.sites} x {setting.people} x {setting.visits}"
        times = "an effect fades" if setting.fading else "tied" if setting.step > 1e-6 else "exact"
        coverage = "" if setting.fading else f"{np.mean(covered):.1%}"
        lines.append(
            [size, times, facts["errors"], coverage, f"{np.mean(rejected):.1%}", max(trips)]
        )
    header = ["sites x people x rows", "times", "errors", "covered", "check rejects", "most trips"]
    table(header, lines)
    return True


def fit_stroke(data: Path, out: Path, largest: int, victims: list[str]) -> bool:
    from statsmodels.duration.hazard_regression import PHReg

    columns = ["AGE", "RSBP", "SEX", "RCONSC", "RXASP", "TD", "DIED"]
    trial = pl.read_csv(data / "stroke/ist.csv.gz", columns=["COUNTRY", *columns])
    ranked = [name for name, _ in Counter(trial["COUNTRY"]).most_common()]
    files = {name: out / f"{name}.csv" for name in (*ranked[:largest], *ranked[-2:])}
    out.mkdir(parents=True, exist_ok=True)
    for name, file in files.items():
        trial.filter(COUNTRY=name)[columns].write_csv(file)
    rows = trial.filter(pl.col("COUNTRY").is_in([*files])).drop_nulls()
    levels = [("SEX", "M"), ("RCONSC", "D"), ("RCONSC", "U"), ("RXASP", "Y")]
    marks = [(pl.col(name) == level).alias(f"{name}={level}") for name, level in levels]
    x = rows.select("AGE", "RSBP", *marks).cast(pl.Float64)
    time, event, strata = (rows[name].to_numpy() for name in ("TD", "DIED", "COUNTRY"))
    pooled = PHReg(time, x.to_numpy(), event, strata=strata, ties="efron").fit()
    reference = {"SEX": "F", "RCONSC": "F", "RXASP": "N"}
    settings: dict[str, Any] = {"data": {"target": "TD", "event": "DIED", "reference": reference}}
    settings |= {"method": {"name": "cox"}, "uplink": {"secure": True}, "baselines": []}
    passed, results = fit_at_sites(settings, files, out, victims, x.columns, pooled, ranked[1])
    print(f"{len(files)} sites, {len(rows):,} rows.", *results["notices"], sep="\n")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=["coverage", "stroke"])
    parser.add_argument("--repeats", type=int, default=1000, help="made-up federations a setting")
    parser.add_argument("--data", type=Path, help="the folder with stroke/ist.csv.gz")
    parser.add_argument("--out", type=Path, help="where the runs are kept")
    parser.add_argument("--largest", type=int, default=4, help="34 takes all the countries")
    parser.add_argument(
        "--kill", nargs="+", default=["nobody", "UK", "hub"], help="one in each run"
    )
    options = parser.parse_args()
    if options.study == "coverage":
        return not measure_coverage(options.repeats)
    if not (options.data and options.out):
        parser.error("stroke needs --data and --out")
    return not fit_stroke(options.data, options.out.absolute(), options.largest, options.kill)


if __name__ == "__main__":
    sys.exit(main())
