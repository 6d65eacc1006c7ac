"""What `inspect` names when label, feature or concept shift is planted in Fashion-MNIST.

python studies/shift.py [--seeds 3 4 5]
"""

import argparse
from collections import Counter

from runner import table

from unalike.api.inspect import inspect

SKEWS = {
    "iid": {"kind": "iid"},
    "Dirichlet 0.5": {"kind": "dirichlet", "alpha": 0.5},
    "Dirichlet 0.1": {"kind": "dirichlet", "alpha": 0.1},
    "two classes": {"kind": "classes"},
}
SHIFTS = {
    None: [],
    **{shift: ["feature"] for shift in ("rotation", "noise", "brightness")},
    **{f"{how}-labels": ["concept"] for how in ("permuted", "reversed", "random")},
}


def named(source: str, partition: dict[str, object], seed: int) -> str:
    found = inspect(source, seed=seed, data={"partition": partition})
    return " + ".join(kind for kind, shift in found["shifts"].items() if shift["found"]) or "none"


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--source", default="fashion-mnist")
    arguments.add_argument("--clients", type=int, default=10)
    arguments.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5])
    options = arguments.parse_args()
    lines = []
    for shift, kinds in SHIFTS.items():
        line = [shift or "none"]
        for name, skew in SKEWS.items():
            partition = skew | {"clients": options.clients} | ({"shift": shift} if shift else {})
            found = Counter(named(options.source, partition, seed) for seed in options.seeds)
            right = " + ".join(["label"] * (name != "iid") + kinds) or "none"
            cells = (f"{k} ({n})" if k == right else f"**{k} ({n})**" for k, n in found.items())
            line.append(", ".join(cells))
        lines.append(line)
    print("What was named, and in how many seeds. Bold is not what was planted.\n")
    table(["Planted", *SKEWS], lines)


if __name__ == "__main__":
    main()
