"""How often `evaluate` raises a false alarm, and how often it finds a planted drift.

    python studies/drift.py made-up --out FOLDER
    python studies/drift.py real --data FOLDER --out FOLDER

Every client of a run is one trial, with a reference and new rows of its own. `made-up` draws both
from one law. `real` trains on a random half of each table, and evaluates on the other half. It
reads heart-disease/hospitals/, lending-club/loans.csv and school/school.csv, and any further
`--table FILE TARGET CLIENT`.
"""

import argparse
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from runner import table
from scipy.signal import lfilter

import unalike

QUICK = {"model": "linear", "method": "fedavg", "rounds": 15, "train": {"lr": 0.05}, "workers": 1}
QUICK |= {"baselines": [], "trees": False, "report": {"html": False}, "progress": False}
Law = Callable[[np.random.Generator, int, bool], pl.DataFrame]


def draw_rows(
    draw: np.random.Generator,
    count: int,
    later: bool,
    visits: int = 1,
    memory: float = 0.0,
    more: int = 0,
    numeric: bool = False,
) -> pl.DataFrame:
    """Twelve unlike columns, and `more`. A person's `visits` are alike, as are a series' rows."""
    person = np.sort(draw.integers(0, count // visits, count))

    def normal() -> np.ndarray:
        noise = draw.normal(size=count + 200)
        own = lfilter([(1 - memory**2) ** 0.5], [1, -memory], noise)[200:]
        return 0.9 * draw.normal(size=count)[person] + 0.436 * own if visits > 1 else own

    age, dose, job = normal(), normal(), normal()
    # Five years for training, and then half a year.
    days = np.linspace(*((19_000, 19_180) if later else (17_175, 19_000)), count).astype(int)
    columns = {
        "age": (60 + 10 * age).round(1),
        "dose": np.exp(1 + dose / 2).round(2),
        "income": np.exp(10 + 1.5 * normal()).round(),
        "claims": np.maximum(np.floor(2 * normal() - 1), 0),
        "smokes": (normal() > 0.5) * 1,
        "rare_sign": (normal() > 2) * 1,
        "pulse": pl.Series(np.where(normal() > 1.64, np.nan, 70 + 8 * normal()), nan_to_null=True),
        "grade": np.clip(normal().round(), -2, 2),
        "job": np.array(["cook", "nurse", "pilot"])[np.digitize(job, [0, 0.85])],
        "town": [f"town {own:.0f}" for own in np.exp(1.5 + normal())],
        "admitted": pl.Series(days).cast(pl.Date),
        "visit_year": 1970 + days // 365,
        **{f"lab_{number}": normal().round(2) for number in range(more)},
    }
    risk = 1.2 * age + 0.6 * dose + 0.4 * job
    if numeric:
        columns["y"] = (50 + 10 * risk + 4 * normal() * np.exp(normal() / 2)).round(2)
    else:
        columns["y"] = np.where(risk + 1.3 * normal() > 1, "yes", "no")
    return pl.DataFrame(columns | ({"patient_id": person} if visits > 1 else {}))


def plant(
    rows: pl.DataFrame, number: str, text: str | None, target: str
) -> dict[str, pl.DataFrame]:
    value, lot = pl.col(number), pl.int_range(pl.len()).shuffle(0) / pl.len()
    changes = {
        "mean up by half a spread": value + value.std() / 2,
        "spread times 1.5": value.median() + 1.5 * (value - value.median()),
        "units times 2.2": value * 2.2,
        "15% more gaps": pl.when(lot >= 0.15).then(value),
    }
    if text:
        word, counts = pl.col(text), rows[text].drop_nulls().value_counts().sort("count", text)
        for name, share, new in (("mix", 0.25, counts[text][-2:][0]), ("new value", 0.1, "unseen")):
            changed = pl.when(lot < share).then(pl.lit(new)).otherwise(word)
            changes[f"{name} for {share:.0%}"] = changed.alias(text)
    changes["labels shuffled"] = pl.col(target).shuffle(0)
    return {name: rows.with_columns(change) for name, change in changes.items()}


def try_planted(
    run: Path, client: str, samples: Mapping[str, pl.DataFrame], names: Any
) -> list[bool]:
    """Whether each is found in the right place. `names` are the changed columns."""
    found = []
    for name, rows in samples.items():
        own = unalike.evaluate(run, rows, client)
        if name == "labels shuffled":
            found.append(any(finding["kind"] == "score" for finding in own["outcomes"]))
        else:
            column = names[" for " in name]
            found.append(any(finding["column"] == column for finding in own["drift"]))
    return found


def count_alarms(found: list[dict[str, Any]]) -> list[object]:
    parts = ([bool(own[key]) for own in found] for key in ("drift", "outcomes", "alarm"))
    return [len(found), *map(sum, parts)]


def train(source: Any, out: Path, **data: Any) -> Path:
    if not (out / "results.json").exists():
        unalike.run(source, out, data={"confirm": ["*"]} | data, overwrite=True, **QUICK)
    return out


def made_up(options: argparse.Namespace) -> None:
    cases: dict[str, tuple[int, int, Law]] = {
        "300 rows, then 300": (300, 300, draw_rows),
        "30, then 1,000": (30, 1000, draw_rows),
        "1,000, then 15": (1000, 15, draw_rows),
        "2,000, then 2,000": (2000, 2000, draw_rows),
        "60 columns": (300, 300, partial(draw_rows, more=48)),
        "A number with heavy tails": (300, 300, partial(draw_rows, numeric=True)),
        "5 rows a person": (500, 500, partial(draw_rows, visits=5)),
        "The same, new rows unnamed": (500, 500, partial(draw_rows, visits=5)),
        "A series, AR(1) of 0.8": (1000, 500, partial(draw_rows, memory=0.8)),
    }
    alarms, power, planted = [], {}, {}
    for number, (name, (before, now, law)) in enumerate(cases.items()):
        draw = np.random.default_rng([options.seed, number])
        clients = {f"c{own}": law(draw, before, False) for own in range(options.trials)}
        keys = {"time": "admitted"} if "series" in name else {}
        run = train(clients, options.out / f"made-up-{options.seed}-{number}", target="y", **keys)
        later = {client: law(draw, now, True) for client in clients}
        later = {
            c: own.drop(["patient_id"] * ("unnamed" in name), strict=False)
            for c, own in later.items()
        }
        alarms.append([name, *count_alarms([unalike.evaluate(run, later[c], c) for c in later])])
        if name.startswith(("300 rows", "2,000", "5 rows")):
            found = []
            for client in list(clients)[: options.trials // 5]:
                planted = plant(later[client], "age", "job", "y")
                found.append(try_planted(run, client, planted, ["age", "job"]))
            power[f"{name} ({len(found)} trials)"] = np.mean(found, 0)
    show(alarms, power, list(planted))


def real(options: argparse.Namespace) -> None:
    hospitals = sorted((options.data / "heart-disease/hospitals").glob("*.csv"))
    read = partial(pl.read_csv, null_values=["?", "NA"], infer_schema_length=None)
    heart = [read(own).with_columns(site=pl.lit(own.stem)) for own in hospitals]
    tables = {"heart": (pl.concat(heart, how="vertical_relaxed"), "disease", "site")}
    files = [(options.data / "lending-club/loans.csv", "Class", "addr_state")]
    files += [(options.data / "school/school.csv", "score", "school"), *options.table]
    tables |= {Path(file).stem: (read(file), target, client) for file, target, client in files}
    alarms, power, names = [], {}, []
    for name, (whole, target, client) in tables.items():
        whole = whole.drop("part", strict=False).sample(fraction=1, shuffle=True, seed=options.seed)
        before, later = whole[::2], whole[1::2]
        out = options.out / f"{name}-{options.seed}"
        run = train(before, out, target=target, client=client, group=False)
        sizes = before[client].value_counts().filter(pl.col("count") >= 10).sort("count", client)
        rows = {str(own): later.filter(pl.col(client) == own) for own in sizes[client].reverse()}
        found = {c: unalike.evaluate(run, own, c) for c, own in rows.items() if len(own)}
        alarms.append([name, *count_alarms(list(found.values()))])
        largest, hits = list(found)[:5], []
        for own in largest:
            # The number that has most values, and the text that has fewest.
            columns = {c["column"]: c["kind"] for c in found[own]["columns"]}
            varied = sorted(columns, key=lambda column: rows[own][column].n_unique())
            number = [c for c in varied if columns[c] == "number"][-1]
            texts = [c for c in varied if columns[c] == "category" and rows[own][c].n_unique() > 1]
            text = next((c for c in texts if rows[own][c].dtype == pl.String), None)
            planted = plant(rows[own], number, text, target)
            hits.append(dict(zip(planted, try_planted(run, own, planted, [number, text]))))
            names = max(names, list(planted), key=len)
        span = f"{len(rows[largest[-1]]):,} to {len(rows[largest[0]]):,} rows"
        power[f"{name} ({span})"] = hits
    shares = {
        title: [np.mean([own[n] for own in hits if n in own] or np.nan) for n in names]
        for title, hits in power.items()
    }
    show(alarms, shares, names)


def show(alarms: list[list[Any]], power: Mapping[str, Any], planted: list[str]) -> None:
    total = ["all", *(sum(line[place] for line in alarms) for place in range(1, 5))]
    table(["Unchanged", "Trials", "Inputs", "Outcomes or score", "Any alarm"], [*alarms, total])
    lines = [
        [name, *("" if np.isnan(s) else f"{s:.0%}" for s in own)] for name, own in power.items()
    ]
    table(["Found", *planted], lines)


def main() -> None:
    arguments = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    arguments.add_argument("study", choices=["made-up", "real"])
    arguments.add_argument("--out", type=Path, required=True, help="where the runs are kept")
    arguments.add_argument("--data", type=Path, help="the folder with the real tables")
    arguments.add_argument("--table", nargs=3, action="append", default=[])
    arguments.add_argument("--trials", type=int, default=100, help="for each made-up case")
    arguments.add_argument("--seed", type=int, default=0)
    options = arguments.parse_args()
    logging.getLogger("unalike").setLevel(logging.ERROR)
    {"made-up": made_up, "real": real}[options.study](options)


if __name__ == "__main__":
    main()
