"""pFedES on `experiments/scarce.toml`, beside training alone and its own control.

    python benchmarks/scarce.py --out FOLDER

Runs are kept in FOLDER, so the command goes on where it stopped.
"""

import argparse
import json
from pathlib import Path
from statistics import mean
from typing import Any

import unalike

EXPERIMENT = Path(__file__).resolve().parents[1] / "experiments" / "scarce.toml"
METHODS: dict[str, dict[str, Any]] = {
    "alone": {"name": "alone"},
    "embed": {"name": "pfedes"},
    "embed-control": {"name": "pfedes", "share": False},
    "enhance": {"name": "pfedes", "form": "enhance"},
    "enhance-control": {"name": "pfedes", "form": "enhance", "share": False},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    for name in options.methods:
        scores, notices = [], set()
        for seed in options.seeds:
            out = options.out / f"{name}-{seed}"
            if not (out / "run.json").exists():
                settings = {"seed": seed, "method": METHODS[name], "baselines": []}
                unalike.run(EXPERIMENT, out, progress=False, **settings)
            results = unalike.resume(out, progress=False)
            scores.append(100 * results["summary"]["mean"])
            notices.update(results["notices"])
        rounds = [json.loads(line) for line in (out / "rounds.jsonl").read_text().splitlines()]
        print(
            f"{name:16} {mean(scores):.1f} ({', '.join(f'{score:.1f}' for score in scores)}),",
            f"{results['summary']['bytes_up'] / 1e6:.1f} MB up,",
            f"{sum(line['seconds'] for line in rounds):.0f} s",
            *sorted(notices),
            flush=True,
        )


if __name__ == "__main__":
    main()
