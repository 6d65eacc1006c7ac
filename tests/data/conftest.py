import hashlib
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from unalike.core.messages import encode
from unalike.data.agreement import questions
from unalike.data.agreement.server import agree
from unalike.data.config.settings import DataSettings
from unalike.data.prepare import prepare, read_site
from unalike.data.survey import LocalSurvey
from unalike.data.table.names import natural


class Sites(LocalSurvey):
    """Real sites in one process, each with a secret. `log` has (site, op, message, reply)."""

    def __init__(self, settings, sources, seed=0):
        self.settings, self.log = settings, []
        names = sorted(sources, key=natural)
        self.holdings = {name: read_site(settings, seed, name, sources[name]) for name in names}
        self.secrets = {name: hashlib.sha256(name.encode()).digest() for name in names}
        super().__init__({name: partial(self._answer, name) for name in names}, questions.channels)

    def _answer(self, name, op, message):
        site = self.holdings[name]
        reply = site.answer(op, message, self.secrets[name])
        claimed = site.counts[0] if site.people[0] >= site.min_count else 1
        questions.check_answer(op, message, reply, claimed, self.settings)
        self.log.append((name, op, message, reply))
        return reply

    def agree(self):
        first = next(iter(self.holdings.values()))
        self.encoding, self.notices, _ = agree(self, self.settings, first.target, first.pictures)
        return self

    def sent(self, site=None):
        return b"".join(encode(reply) for name, *_, reply in self.log if site in (None, name))


@pytest.fixture
def joined():
    """`Sites`, with the settings as keywords."""
    return lambda sources, seed=0, **keys: Sites(DataSettings.model_validate(keys), sources, seed)


@pytest.fixture
def ready():
    """`prepare`, with the settings as keywords."""

    def ready(given=None, seed=0, dtype=None, **keys):
        return prepare(DataSettings.model_validate(keys), seed, given, *filter(None, [dtype]))

    return ready


@pytest.fixture
def people():
    """300 made-up rows at three sites, with a split column and gaps."""
    draw = np.random.default_rng(0)
    income = draw.normal(5e4, 1e4, 300).round(2)
    return pl.DataFrame(
        {
            "site": draw.choice(["NA", "10", "2"], 300),
            "age": draw.integers(20, 80, 300),
            "income": pl.Series(np.where(draw.random(300) < 0.1, np.nan, income), nan_to_null=True),
            "job": draw.choice(["cook", "nurse", "pilot"], 300),
            "part": draw.choice(["train", "val", "TEST"], 300, p=[0.6, 0.2, 0.2]),
            "ill": draw.choice(["no", "yes"], 300, p=[0.7, 0.3]),
        }
    )


@pytest.fixture
def keys():
    return {"target": "ill", "client": "site", "split": "part"}


@pytest.fixture
def real():
    folder = Path(__file__).resolve().parents[3] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not beside this checkout")
    return folder
