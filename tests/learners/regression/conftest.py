import itertools
import json

import numpy as np
import pandas as pd
import pytest

import unalike


@pytest.fixture(scope="session")
def patients():
    """Five sites of unlike size and level, with each kind of column and of target."""
    draw, count = np.random.default_rng(0), 900
    site = np.repeat(np.arange(5), [330, 240, 150, 120, 60])
    frame = pd.DataFrame(
        {
            "site": np.array([*"abcde"])[site],
            "family": np.arange(count) // 3,
            "age": draw.normal(60 + 2 * site, 12).round(1),
            "income": draw.lognormal(10, 1, count).round(),
            "smoker": draw.integers(0, 2, count),
            "stage": draw.choice(["I", "II", "III"], count, p=[0.25, 0.45, 0.3]),
            "w": draw.uniform(0.2, 3, count).round(2),
            "years": draw.uniform(0.5, 4, count).round(2),
        }
    )
    eta = 0.03 * (frame.age - 60) + 0.5 * frame.smoker + 0.6 * (frame.stage == "III") - 0.5
    eta += np.array([-0.6, 0.4, 0, 0.7, -0.3])[site] + draw.normal(0, 0.5, count)[frame.family]
    return frame.assign(
        cost=(5000 + 900 * (eta + draw.normal(size=count))).round(2),
        ill=1 * (draw.logistic(size=count) < eta),
        visits=draw.poisson(frame.years * np.exp(eta)),
        care=np.array(["home", "ward", "icu"])[
            (np.outer(eta, [0, 1, -1]) + draw.gumbel([0, 0.8, 0], size=(count, 3))).argmax(1)
        ],
    )


@pytest.fixture
def fit(patients, tmp_path):
    """The results of `glm`, as results.json has them. Other columns are ignored."""
    counter = itertools.count()

    def fit(target, frame=patients, inputs=(), data=None, method=None, **settings):
        data, fit.out = dict(data or {}), tmp_path / f"run-{next(counter)}"
        roles = [data[key] for key in ("weight", "exposure", "group", "split") if key in data]
        used = inputs or ("age", "income", "smoker", "stage")
        columns = ["site", target, *used, *(own for own in roles if isinstance(own, str))]
        frame[columns].to_csv(file := tmp_path / "rows.csv", index=False)
        data |= {"target": target, "client": "site"}
        if target == "visits":
            data["task"] = "count"
        usual = {"baselines": [], "report": {"html": False}, "workers": 1, "progress": False}
        method = {"name": "glm", **(method or {})}
        unalike.run(file, fit.out, data=data, method=method, **usual | settings)
        return json.loads((fit.out / "results.json").read_text())

    return fit
