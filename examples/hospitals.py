"""Hospitals under FedProx: what a grid over mu does to the spread, and to the worst site.

    python examples/hospitals.py [--data FOLDER]

FOLDER holds heart-disease/hospitals/, a CSV file a hospital, from the UCI heart disease data.
"""

import numpy as np
import polars as pl
from _common import Table, options

import unalike


def made_up():
    draw, hospitals = np.random.default_rng(0), {}
    for name, count, offset in [("a", 200, -1.0), ("b", 160, 0.0), ("c", 90, 1.5), ("d", 120, 0.5)]:
        x = draw.normal(offset / 2, size=(count, 5))
        ill = x @ np.linspace(-1, 1.5, 5) + offset + draw.normal(size=count) > 0.5
        hospitals[name] = pl.DataFrame(x).with_columns(disease=ill)
    return hospitals


def main(given):
    source = given.data / "heart-disease/hospitals" if given.data else made_up()
    # Five epochs a round let the hospitals drift apart, which is what mu holds back.
    common = {"target": "disease", "model": "mlp", "train": {"epochs": 5}, "baselines": []}
    common |= {"rounds": 20 if given.data else 2, "report": {"html": False}}
    methods = {"alone": "alone", "fedavg": "fedavg"}
    methods |= {f"fedprox, mu = {mu}": {"name": "fedprox", "mu": mu} for mu in (0.01, 0.1, 1, 10)}
    table = Table()
    for number, (name, method) in enumerate(methods.items()):
        # No rate is given, so each row gets its own, chosen on validation rows.
        runs = [
            unalike.run(
                source,
                given.out / f"{number}-{seed}",
                method=method,
                seed=seed,
                trees=False,
                workers=given.workers,
                progress=False,
                **common,
            )
            for seed in given.seeds
        ]
        columns = {"AUC": "weighted", "spread": "std", "worst site": "worst"}
        table[name] = {title: [r["summary"][key] for r in runs] for title, key in columns.items()}
        table[name]["validation"] = [r["training"]["validation"] for r in runs]
    table.show()
    best = max(table, key=lambda name: np.mean(table[name]["validation"]))
    print(f"Validation rows choose {best}.")


if __name__ == "__main__":
    with options(__doc__) as given:
        main(given)
