"""The real coordinator under load, on loopback. It needs Linux.

    sites.py many [--sites 500] [--rounds 20]
    sites.py large [--sites 2] [--megabytes 1000]

The sites are light ones, as threads of a few processes. In a round, half of them add 1 to every
weight and half add 3, so their final models show whether the mean left an update out.
"""

import argparse
import json
import math
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from unalike import light

_THREADS, _PATIENCE = 250, 1500
_EXPERIMENT = """
rounds = {rounds}
metric = "accuracy"
baselines = []
data.schema = {{ shape = [{side}], classes = ["a", "b"] }}
model = {{ name = "mlp", hidden = [{side}] }}
method.name = "fedavg"
train.lr = 0.1
schedule.evaluate_every = 0
report.html = false
uplink.secure = {masked}
"""


class Counter:
    """It adds `step` in a round, and scores 0 unless its weights end `growth` higher."""

    def __init__(self, side: int, step: int, growth: float) -> None:
        shapes = {"body.fc1.weight": (side, side), "body.fc1.bias": (side,)}
        shapes |= {"head.weight": (2, side), "head.bias": (2,)}
        self.names, self._step, self._growth = {name: name for name in shapes}, step, growth
        self._weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        self._first: np.ndarray | None = None

    def get(self) -> dict[str, np.ndarray]:
        return self._weights

    def set(self, weights: dict[str, np.ndarray]) -> None:
        self._weights |= weights
        self._first = self._sample() if self._first is None else self._first

    def train(self, x: np.ndarray, y: np.ndarray, seed: int) -> None:
        for weight in self._weights.values():
            weight += self._step

    def predict(self, x: np.ndarray) -> np.ndarray:
        counted = np.allclose(self._sample() - self._first, self._growth, rtol=0, atol=2e-4)
        return np.tile([0, 1] if counted else [1, 0], (len(x), 1))

    def _sample(self) -> np.ndarray:
        return self._weights["body.fc1.weight"].diagonal().copy()


def take_part(
    folder: Path, steps: dict[str, int], side: int, growth: float, validates: bool
) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4096, hard)), hard))
    pair = np.zeros((2, side)), ["a", "b"]
    rows = {"train": pair, "test": (pair[0], ["b", "b"])} | (
        {"validation": pair} if validates else {}
    )

    def site(name: str) -> None:
        invite, out = folder / "hub" / "invites" / f"{name}.json", folder / name
        found = light.join(
            invite,
            lambda _: Counter(side, steps[name], growth),
            rows,
            out,
            min_count=1,
            yes=True,
            progress=False,
        )
        assert found["clients"][name]["score"] == 1, f"{name} got a wrong model"
        (out / "model.safetensors").unlink()

    with ThreadPoolExecutor(len(steps)) as pool:
        for ended in [pool.submit(site, name) for name in steps]:
            if error := ended.exception():
                # The other threads would wait for this site without end.
                print(repr(error), file=sys.stderr, flush=True)
                os._exit(1)


def measure(sites: int, rounds: int, side: int, masked: bool) -> dict[str, float]:
    names, spawn = [f"s{number}" for number in range(sites)], multiprocessing.get_context("spawn")
    steps = [(name, 1 + 2 * (number % 2)) for number, name in enumerate(names)]
    growth = rounds * sum(step for _, step in steps) / sites
    with tempfile.TemporaryDirectory() as name:
        folder, hub, start = Path(name), Path(name) / "hub", time.monotonic()
        settings = _EXPERIMENT.format(rounds=rounds, side=side, masked=str(masked).lower())
        (folder / "run.toml").write_text(settings)
        command = [sys.executable, "-m", "unalike", "serve", folder / "run.toml"]
        command += ["--out", hub, "--listen", "127.0.0.1:0", "--clients", ",".join(names)]
        coordinator = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        waiting = [
            spawn.Process(
                target=take_part,
                args=(folder, dict(steps[i : i + _THREADS]), side, growth, rounds > 1),
            )
            for i in range(0, sites, _THREADS)
        ]
        started, usage = [], None
        try:
            while usage is None or any(own.is_alive() for own in started):
                time.sleep(0.1)
                if usage is None and (ended := os.wait4(coordinator.pid, os.WNOHANG))[0]:
                    coordinator.returncode, usage = os.waitstatus_to_exitcode(ended[1]), ended[2]
                if not started and (hub / "invites" / f"{names[-1]}.json").exists():
                    for own in waiting:
                        own.start()
                        started.append(own)
                if coordinator.returncode or any(own.exitcode for own in started):
                    sys.exit("The coordinator or a site failed.")
                if time.monotonic() - start > _PATIENCE:
                    sys.exit("The run did not end in time.")
        finally:
            for own in (coordinator, *started):
                own.kill()
        lines = [json.loads(line) for line in (hub / "rounds.jsonl").read_text().splitlines()]
    assert [len(line["answered"]) for line in lines] == [sites] * rounds
    return {
        "sites": sites,
        "rounds": len(lines),
        "model_mb": round(lines[0]["bytes_up"] / sites / 1e6, 3),
        "seconds": round(time.monotonic() - start, 1),
        "seconds_a_round": round(float(np.median([line["seconds"] for line in lines])), 2),
        "coordinator_cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "coordinator_peak_mb": round(usage.ru_maxrss * 1024 / 1e6),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["many", "large"])
    parser.add_argument("--sites", type=int)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--masked", action="store_true")
    given = parser.parse_args()
    if given.what == "many":
        print(json.dumps(measure(given.sites or 500, given.rounds, 8, given.masked)))
    else:
        side = int(math.sqrt(given.megabytes * 1e6 / 4))
        print(json.dumps(measure(given.sites or 2, 1, side, given.masked)))


if __name__ == "__main__":
    main()
