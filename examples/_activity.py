"""Phones' motion sensors as one long table: a row for each person and step of time."""

import numpy as np
import polars as pl

import unalike

SENSORS = {
    "accelerometer": ["acc_x", "acc_y", "acc_z"],
    "gyroscope": ["gyro_x", "gyro_y", "gyro_z"],
}


def recordings(folder):
    """The table, and the `data` keys that read it. A bout is one stretch of one activity."""
    if folder:
        arrays = np.load(folder / "activity" / "windows.npz")
        x, y, person = arrays["x"].astype(np.float32), arrays["y"], arrays["client"]
    else:
        x, y, person = made_up()
    bout, length = np.cumsum(np.diff(y, prepend=-1) != 0), x.shape[2]
    steps = x.transpose(0, 2, 1).reshape(-1, x.shape[1])
    table = pl.DataFrame(steps, [name for names in SENSORS.values() for name in names])
    marks = {"person": person, "bout": bout, "activity": y}
    table = table.with_columns(**{name: own.repeat(length) for name, own in marks.items()})
    # Whole bouts are held out, so a test window is not even the neighbour of a training one.
    data = {"target": "activity", "client": "person", "group": "bout", "task": "classification"}
    data["disclosure_control"] = False  # A client is one person, with nobody to hide among.
    return table.with_row_index("step"), data | {"windows": {"length": length, "time": "step"}}


def made_up():
    """Six people, and three activities that each have a pose and a rhythm."""
    draw, y = np.random.default_rng(0), np.arange(360) // 4 % 3
    waves = np.sin((1 + y[:, None, None]) * np.arange(16) / 2 + draw.uniform(0, 7, (360, 6, 1)))
    x = draw.normal(size=(3, 6, 1))[y] / 2 + waves + draw.normal(size=(360, 6, 16))
    return x, y, np.arange(360) // 60 + 1


def train(rows, data, out, method, model, lr, **more):
    return unalike.run(
        rows,
        out,
        data=data | {"split": [0.5, 0.2, 0.3]},
        model=model,
        method=method,
        train={"lr": lr, "batch_size": 16},
        schedule={"evaluate_every": 2},
        baselines=[],
        report={"html": False},
        progress=False,
        **more,
    )
