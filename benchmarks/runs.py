"""Run an experiment with the `unalike` command, as a user would."""

import json
import sys
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
from processes import Usage, measure

Settings = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """`rounds` holds each round's seconds. `accuracy` is over all clients' test rows."""

    rounds: list[float]
    accuracy: float
    usage: Usage


def experiment(name: str) -> Settings:
    path = Path(__file__).resolve().parents[1] / "experiments" / f"{name}.toml"
    return tomllib.loads(path.read_text()) | {"metric": "accuracy"}


def write_experiment(settings: Settings, folder: Path) -> Path:
    path = folder / "experiment.toml"
    path.write_text(tomli_w.dumps(settings))
    return path


def run_unalike(file: Path, out: Path, watch: Callable[[int], None] | None = None) -> Run:
    command = [sys.executable, "-m", "unalike", "run", str(file), "--out", str(out)]
    usage = measure(command, file.with_name("unalike.log"), watch)
    with (out / "rounds.jsonl").open() as lines:
        rounds = [json.loads(line)["seconds"] for line in lines]
    results = json.loads((out / "results.json").read_text())
    return Run(rounds, results["summary"]["weighted"], usage)
