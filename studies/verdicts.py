"""Whether intervals cover, whether verdicts are false, and how many clients get one.

    python studies/verdicts.py coverage|claims|folds
    python studies/verdicts.py held-out --tables A.csv B.csv --out FOLDER

The first three simulate. `held-out` takes tables with the columns `y`, `site` and `part`. It
compares on the rows that `part` does not mark "test". On the others, it checks each verdict by the
delivered model and the client's own.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
from runner import table

import unalike
from unalike.core.metrics import METRICS
from unalike.study.evaluation import paired
from unalike.study.evaluation.paired import Gain, Sample, judge_clients

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from study.evaluation.test_paired import NAMES, two_models

ROWS = (20, 60, 200, 2000)
KINDS = {f"{n} visits": {"visits": n} for n in (1, 5, 12)}
KINDS |= {f"series, memory {own}": {"memory": own} for own in (0.8, 0.95)}


def coverage(options: argparse.Namespace) -> None:
    draw, lines = np.random.default_rng(0), []

    def covered(name: str, rows: int, keys: dict[str, float]) -> str:
        hits = []
        for _ in range(options.studies):
            *predictions, truth = two_models(name, rows, draw, **keys)
            if (gain := paired.gain(METRICS[name], *predictions)) and (ends := gain.interval()):
                hits.append(ends[0] <= truth <= ends[1])
        return f"{100 * np.mean(hits):.0f}" if hits else "none"

    for kind, keys in KINDS.items():
        lines.append([kind, *(", ".join(covered(n, rows, keys) for n in NAMES) for rows in ROWS)])
    table([", ".join(NAMES), *(f"{rows} rows" for rows in ROWS)], lines)


def claims(options: argparse.Namespace) -> None:
    """Gains are in a typical client's standard errors."""
    draw, lines = np.random.default_rng(0), []
    for gain, loss in ((0, 0), (1, -0.05), (2, -0.05), (2, -2)):
        for clients in (10, 50):
            truth, said = np.where(np.arange(clients) % 10, gain, loss), []
            for _ in range(options.studies):
                errors = np.exp(0.4 * draw.normal(size=clients))
                gains = [Gain(t + e * draw.normal(), e * e, 1e6) for t, e in zip(truth, errors)]
                said.append(
                    [
                        own["verdict"] == "gains"
                        for own in judge_clients(gains, [1] * clients, clients)
                    ]
                )
            found = np.array(said)
            shares = found.any(1).mean(), found.mean(), found[:, truth <= 0].sum() / found.sum()
            lines.append([clients, gain, loss, *(f"{own:.1%}" for own in shares)])
    titles = ["studies that claim a gain", "clients said to gain", "false among those"]
    table(["clients", "true gain", "that of a tenth", *titles], lines)


def folds(options: argparse.Namespace) -> None:
    """Ridge regression on one client's rows, against the same with three more clients' rows.

    The truth is the mean gain of the five folds' models, which is known in closed form.
    """
    draw, lines = np.random.default_rng(0), []

    def ridge(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.linalg.solve(x.T @ x + 3 * np.eye(x.shape[1]), x.T @ y)

    for rows, columns, apart in ((50, 20, 0), (200, 10, 0), (200, 10, 0.1), (1000, 10, 0.3)):
        hits = []
        for _ in range(options.studies):
            slopes = draw.normal(size=columns) / 3 + apart * draw.normal(size=(4, columns))
            x = draw.normal(size=(4, rows, columns))
            y = np.einsum("crk,ck->cr", x, slopes) + draw.normal(size=(4, rows))
            gains, truth = [], 0.0
            for fold in range(5):
                test, train = (np.arange(rows) % 5 == fold), (np.arange(rows) - fold) % 5 > 1
                fits = [
                    ridge(x[:n, train].reshape(-1, columns), y[:n, train].ravel()) for n in (4, 1)
                ]
                ours, alone = (x[0, test] @ own for own in fits)
                gains.append(paired.gain(METRICS["rmse"], ours, alone, Sample(y[0, test])))
                ours, alone = (np.sqrt(1 + np.square(own - slopes[0]).sum()) for own in fits)
                truth += (alone - ours) / 5
            low, high = paired.cross_fitted(gains, [1] * 5).interval()
            hits.append(low <= truth <= high)
        lines.append([rows, columns, apart, f"{np.mean(hits):.1%}"])
    table(["rows a client", "columns", "slopes apart by", "covered"], lines)


def held_out(options: argparse.Namespace) -> None:
    lines = []
    for path in options.tables:
        rows, out = pl.read_csv(path, infer_schema_length=None), options.out / path.stem
        held, rows = rows.filter(part="test"), rows.filter(pl.col("part") != "test").drop("part")
        keys = {"target": "y", "client": "site", "progress": False, "overwrite": True}
        keys |= {"report": {"html": False, "contributions": False}}
        if not (out / "alone" / "results.json").exists():
            unalike.compare(rows, out / "joined", **keys)
            unalike.compare(rows, out / "alone", methods="alone", **keys)
        found = json.loads((out / "joined" / "results.json").read_text())
        metric, said, later = METRICS[found["metric"]], [], []
        for name, own in found["clients"].items():
            new = held.filter(site=name)
            if own["verdict"] == "cannot tell":
                continue
            said.append(own)
            ours, alone = (unalike.predict(out / run, new, name) for run in ("joined", "alone"))
            if metric.name == "rmse":
                given = (
                    [each["prediction"].to_numpy() for each in (ours, alone)],
                    new["y"].to_numpy(),
                )
            else:
                classes = [column[2:] for column in ours.columns[-2:]]
                y = (new["y"].cast(str) == classes[1]).to_numpy() * 1
                given = [each[:, -2:].to_numpy() for each in (ours, alone)], y
            if gain := paired.gain(metric, *given[0], Sample(given[1])):
                sign = 1 if own["verdict"] == "gains" else -1
                later.append(
                    (sign * gain.value > 0, sign * gain.value < -(gain.half_width() or np.inf))
                )
        counts = len(found["clients"]), len(said), sum(own["borrowed"] for own in said)
        lines.append([path.stem, *counts, len(later), *np.sum(later, 0)])
    titles = ["scored later", "same sign", "clearly opposite"]
    table(["table", "clients", "with a verdict", "leaning", *titles], lines)


if __name__ == "__main__":
    studies = {own.__name__.replace("_", "-"): own for own in (coverage, claims, folds, held_out)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("--studies", type=int, default=1000, help="for each simulated figure")
    parser.add_argument("--tables", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, help="where the runs are kept")
    options = parser.parse_args()
    studies[options.study](options)
