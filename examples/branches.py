"""Bank branches, one of them faulty: an admission gate stops the model, and screening mends it.

    python examples/branches.py [--data FOLDER]

FOLDER holds lending-club/loans.csv. The eight largest states stand for the branches.
"""

import json

import numpy as np
import polars as pl
from _common import Table, options

import unalike


def loans(folder):
    table = pl.read_csv(folder / "lending-club/loans.csv", infer_schema=False)
    largest = table["addr_state"].value_counts(sort=True)["addr_state"][:8]
    return table.filter(pl.col("addr_state").is_in(largest.to_list())), largest[-1]


def made_up():
    draw = np.random.default_rng(0)
    x = draw.normal(size=(1200, 6))
    bad = x @ np.linspace(-1, 1, 6) + draw.normal(size=1200) > 1
    return pl.DataFrame(x).with_columns(Class=bad, addr_state=np.resize([*"ABCDEF"], 1200)), "F"


def main(given):
    source, faulty = loans(given.data) if given.data else made_up()
    common = {"target": "Class", "client": "addr_state", "model": "linear", "method": "fedavg"}
    common |= {"rounds": 30 if given.data else 5, "train": {"lr": 0.03}, "report": {"html": False}}
    # No branch may end more than 0.1 of AUC behind training alone, or the command exits with 3.
    common |= {"gate": {"loss": 0.1}, "workers": given.workers, "progress": False}
    # As if that branch had a sign wrong, and its amounts in other units.
    fault = {"faults": {"corrupt": {"clients": [faulty], "kind": "sign-flip", "factor": 30}}}
    screened = fault | {"uplink": {"robust": {"screen": True}}}
    table = Table()
    for name, own in {"sound": {}, "faulty": fault, "faulty and screened": screened}.items():
        runs = [
            unalike.run(
                source, given.out / f"{name}-{seed}", seed=seed, trees=False, **common, **own
            )
            for seed in given.seeds
        ]
        columns = {"AUC": "weighted", "alone": "alone", "worst branch": "worst"}
        table[name] = {title: [r["summary"][key] for r in runs] for title, key in columns.items()}
        print(f"{name}: the gate passed {sum(r['gate']['passed'] for r in runs)} of {len(runs)}.")
    log = (given.out / f"{name}-{given.seeds[0]}" / "rounds.jsonl").read_text().splitlines()
    for branch, reason in json.loads(log[0])["screened"].items():
        print(f"Screened out in round 1: {branch}, as {reason}.\n")
    table.show()


if __name__ == "__main__":
    with options(__doc__) as given:
        main(given)
