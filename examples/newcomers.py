"""Six of thirty people are held out of a federation, and then join it with 20 labelled rows each.

With --data it reads FOLDER/activity/windows.npz.
"""

import polars as pl
from _activity import SENSORS, recordings
from _common import Table, options

import unalike

METHODS = ["fedavg", "fedper"]


def windows(folder):
    """A row for each window, with each sensor's mean and spread; and the `data` keys."""
    steps, data = recordings(folder)
    sensors = pl.col([name for names in SENSORS.values() for name in names])
    table = steps.group_by(pl.col("step") // data.pop("windows")["length"]).agg(
        pl.col("person", "bout", "activity").first(),
        sensors.mean(),
        (sensors.std() + 1e-3).log().name.suffix("_spread"),
    )
    return table.sort("step").drop("step"), data


def scores(found):
    """Test accuracy over the newcomers: at arrival, adapted, and at the worst-off newcomer."""
    worst = min(own["alone"] for own in found["clients"].values())
    yield "alone", {"after 20 rows": found["summary"]["alone"], "worst newcomer": worst}
    for name, own in (found["methods"] | {"each one's choice": found["summary"]}).items():
        figures = {"after 20 rows": own["weighted"], "worst newcomer": own["worst"]}
        yield name, figures | {"not adapted": own["unadapted"]}


if __name__ == "__main__":
    with options(__doc__) as given:
        (rows, data), table = windows(given.data), Table()
        newcomers, trials, rounds = (6, 3, 30) if given.data else (2, 1, 5)
        for seed in given.seeds:
            results = unalike.compare(
                rows,
                given.out / str(seed),
                data=data,
                model="mlp",
                methods=METHODS,
                compare={"newcomers": newcomers, "newcomer_rows": 20, "trials": trials},
                rounds=rounds,
                trees="auto" if given.data else False,
                train={"epochs": 3},
                report={"html": False, "contributions": False},
                seed=seed,
                workers=given.workers,
                progress=False,
            )
            for name, figures in scores(results["newcomers"]):
                table.add(name, figures)
        print("The newcomers' test accuracy\n")
        table.show()
