"""Time 100 federated trees on many rows, beside LightGBM on the same rows in one place.

    python benchmarks/trees.py [--rows 1000000] [--columns 50] [--clients 20]

Both get one thread, 64 bins and trees of depth 6. Ours is a whole `unalike.run`, with the encoding
and the stored models. The peak of memory is read before LightGBM starts, and includes the rows.
"""

import argparse
import json
import resource
import tempfile
import time

import numpy as np

import unalike


def made_up(rows: int, columns: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    draw = np.random.default_rng(seed)
    x = draw.standard_normal((rows, columns), np.float32)
    signal = np.sin(2 * x[:, :10]).sum(1) + x[:, 0] * x[:, 1]
    return x, (signal + draw.normal(size=rows) > 0).astype(np.int64)


def ours(clients: dict, rounds: int) -> tuple[float, float]:
    method = {"name": "trees", "personal": False, "column_share": 1.0, "min_leaf": 20}
    settings = {"method": method, "rounds": rounds, "baselines": [], "report": {"html": False}}
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        found = unalike.run(clients, folder, workers=1, progress=False, **settings)
        return time.perf_counter() - start, found["summary"]["metrics"]["log-loss"]["weighted"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rows": 1_000_000, "columns": 50, "clients": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()

    def dealt(rows: int) -> dict:
        return {
            f"c{n}": {
                "train": made_up(rows, given.columns, n),
                "test": made_up(1000, given.columns, 99 + n),
            }
            for n in range(given.clients)
        }

    ours(dealt(200), 1)  # The kernels are compiled or loaded here.
    seconds, loss = ours(clients := dealt(given.rows // given.clients), 10)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    import lightgbm

    (x, y), (x_test, y_test) = (
        map(np.concatenate, zip(*(own[split] for own in clients.values())))
        for split in ("train", "test")
    )
    like = {"objective": "binary", "max_depth": 6, "num_leaves": 64, "max_bin": 64, "lambda_l2": 1}
    start = time.perf_counter()
    peer = lightgbm.train(like | {"num_threads": 1, "verbose": -1}, lightgbm.Dataset(x, y), 100)
    theirs, chances = time.perf_counter() - start, peer.predict(x_test)
    figures = {"seconds": seconds, "lightgbm_seconds": theirs, "ratio": seconds / theirs}
    figures |= {"peak_mb": peak, "test_loss": loss}
    figures["lightgbm_test_loss"] = -np.log(np.where(y_test, chances, 1 - chances)).mean()
    print(json.dumps({key: round(float(own), 4) for key, own in figures.items()}))


if __name__ == "__main__":
    main()
