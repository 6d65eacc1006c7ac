"""Reference runs, to show that a change to the code changes no result.

    python studies/digests.py before.json --write    # on the commit to start from
    python studies/digests.py before.json            # on the changed code

Each run's `results.json`, with every client's digest, must be equal but for its timings and
any new keys. Results depend on the machine, so write and check on the same one.
 Only the public interface is used.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import unalike

TABLE = {"target": "ill", "client": "site", "data": {"ignore": ["cost"]}}
COST = {"target": "cost", "client": "site", "data": {"ignore": ["ill"]}}
QUICK = {"rounds": 3, "model": "mlp", "method": "fedavg", "train": {"lr": 0.1}, "baselines": []}
METHODS = (
    *("fedavg-ft", "fedper", "fedrep", "fedprox", "scaffold", "feddyn", "fednova", "ditto"),
    *("apfl", "pfedme", "ifca", "cfl", "fedamp", "fedfomo", "fedproto", "fedgh", "fml", "fedem"),
    *("fedmd", "feddf", "heterofl", "fedala", "afl", "qffl", "fedlama", "fedasync", "fedbuff"),
    *("pfedes", "pfedla", "fedpac", "moon", "fedrod", "per-fedavg", "alone"),
)
RUNS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "defaults": ("run", "table", TABLE | {"rounds": 10}),
    "numbers": ("run", "table", QUICK | COST | {"baselines": ["alone", "pooled"]}),
    "trees": ("run", "table", TABLE | {"method": "trees", "rounds": 10, "baselines": []}),
    "search": ("run", "arrays", {"rounds": 6}),
    "compare": (
        "compare",
        "table",
        TABLE | {"methods": ["fedavg", "fedper+spc"], "rounds": 4, "trees": False},
    ),
    "compare-arrays": ("compare", "arrays", {"methods": ["fedavg", "ifca"], "rounds": 3}),
    "inspect": ("inspect", "table", TABLE),
    "workers": ("run", "arrays", QUICK | {"workers": 2}),
    "images": ("run", "images", QUICK | {"method": "pfedes", "model": "cnn-1", "rounds": 2}),
    "sampled": ("run", "arrays", QUICK | {"schedule": {"fraction": 0.5}}),
    "dropout": ("run", "arrays", QUICK | {"faults": {"dropout": 0.3}}),
    "masked": ("run", "arrays", QUICK | {"uplink": {"secure": True}}),
    "compressed": ("run", "arrays", QUICK | {"uplink": {"compress": {"top_k": 0.2, "bits": 4}}}),
    "robust": ("run", "arrays", QUICK | {"uplink": {"robust": {"rule": "median"}}}),
    **{name: ("run", "arrays", QUICK | {"method": name}) for name in METHODS},
}


def table(folder: Path) -> Path:
    """Four sites' visits: a repeated identifier, gaps, text, and two targets."""
    draw, rows = np.random.default_rng(0), 480
    patient = np.repeat(np.arange(rows // 2), 2)
    job, dose = draw.choice(["cook", "nurse", "pilot"], rows), draw.normal(size=rows).round(2)
    signal = dose + (job == "cook") + 0.3 * (patient % 4) + draw.normal(size=rows)
    columns = {
        "site": np.array(list("abcd"))[patient % 4],
        "patient_id": patient,
        "age": draw.integers(20, 80, rows),
        "dose": pl.Series(np.where(draw.random(rows) < 0.1, np.nan, dose), nan_to_null=True),
        "job": job,
        "ill": np.where(signal > 0.8, "yes", "no"),
        "cost": (1000 + 100 * signal).round(2),
    }
    pl.DataFrame(columns).write_csv(folder / "visits.csv")
    return folder / "visits.csv"


def arrays(shape: tuple[int, ...]) -> dict[str, Any]:
    """Five clients, each with its own shift of three Gaussian classes."""
    draw = np.random.default_rng(0)
    centres, clients = draw.normal(size=(3, *shape)), {}
    for client, rows in enumerate((120, 90, 150, 80, 100)):
        y = np.arange(rows) % 3
        x = centres[y] + draw.normal(size=shape) + 1.5 * draw.normal(size=(rows, *shape))
        clients[f"c{client}"] = (x.astype(np.float32), y)
    return clients


def outcome(name: str, folder: Path) -> Any:
    command, data, settings = RUNS[name]
    shape = (1, 16, 16) if data == "images" else (6,)
    source = table(folder) if data == "table" else arrays(shape)
    if command == "inspect":
        return unalike.inspect(source, **settings)
    settings = {"workers": 1, "progress": False, "report": {"html": False}} | settings
    return getattr(unalike, command)(source, folder / "out", **settings)


def differences(old: Any, new: Any, place: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old):
            if "seconds" not in key:
                pair = (side.get(key, "(absent)") for side in (old, new))
                yield from differences(*pair, f"{place}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new)):
            yield from differences(*pair, f"{place}[{index}]")
    elif old != new:
        yield f"{place}: {old!r:.100} -> {new!r:.100}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()
    known = {} if options.write else json.loads(options.file.read_text())
    changed = 0
    for name in options.only:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            found = json.loads(json.dumps(outcome(name, Path(folder))).replace(folder, "."))
        lines = list(differences(known.setdefault(name, found), found))
        changed += bool(lines)
        took = time.monotonic() - start
        print(f"{name}: {len(lines)} differences ({took:.1f} s)", *lines[:5], sep="\n  ")
    if options.write:
        options.file.write_text(json.dumps(known))
    print(f"{changed} of {len(options.only)} runs differ")
    return int(changed > 0)


if __name__ == "__main__":
    sys.exit(main())
