"""What is planted at one site is in none of the bytes that it sends, and in nobody else's files."""

import hashlib
import shutil
from functools import partial

import numpy as np
import polars as pl
import pytest
from deploy.hooks import recording
from deploy.test_forms import NAMES, ROWS, graph, ratings, text, written
from PIL import Image

pytestmark = pytest.mark.slow

LONE, LONE_TARGET = 1.23456789, 187.654321
PEOPLE = ["Zorblatt", "Quixanne", "Vexmore", "Yllenia", "Wumpert", "Xanthor", "Ulfrika", "Thrandu"]
PEOPLE += [name[::-1].title() for name in PEOPLE]
SECRETS = [*PEOPLE, "MRN-77", "Saint Oddkin", "glassblower", "moonpox", "feels dizzy"]


def table(draw, name, rows=240):
    """Only "a" has the secrets. A patient has 5 rows, and `ward` looks like a category."""
    person = np.arange(rows) % 48
    x, own = draw.normal(size=rows), name == "a"
    columns = {
        "patient": [
            f"{PEOPLE[i % 16]} {'ABC'[i // 16]}." if own else f"{name}-{i}" for i in person
        ],
        "carer": [PEOPLE[i % 2] if own else f"{name}{i % 2}" for i in person],
        "mrn": [f"MRN-77{i:02}" if own else f"{name}{i}" for i in person],
        "record_id": 7700123 + person if own else person,
        "ward": np.where(person % 2, "Saint Oddkin" if own else "east", "west"),
        "job": draw.choice(["cook", "nurse"], rows).astype(object),
        "note": [f"feels dizzy on day {i}" if own else f"{name} {i}" for i in range(rows)],
        "x": x,
        "rare": [LONE if i == 0 else None for i in range(rows)] if own else draw.normal(size=rows),
        "ill": np.where(x > 0, "yes", "no").astype(object),
    }
    if own:
        columns["job"][:3], columns["ill"][:240:80] = "glassblower", "moonpox"
    return {key: list(own) for key, own in columns.items()}


def traces():
    """The secrets as text, as unkeyed hashes, and as numbers."""
    for word in (own for secret in SECRETS for own in {secret, secret.lower()}):
        yield word.encode()
        for kind in ("md5", "sha1", "sha256", "blake2b"):
            digest = hashlib.new(kind, word.encode()).digest()[:8]
            yield from (digest, digest.hex().encode())
    for number in (LONE, LONE_TARGET):
        yield from (str(number)[:8].encode(), np.float64(number).tobytes())


@pytest.fixture
def leaks(federation, tmp_path):
    """Where a trace was found. Also all that "a" sent, and the federation."""

    def leaks(own, files, *options, joining=lambda name: ()):
        real = federation().serve(own | {"report": {"html": True}}, files, *options)
        for name, file in files.items():
            hook = partial(recording, tmp_path / f"{name}.sent")
            real.join(name, file, "--share-scores", *joining(name), before=hook)
        real.finish()
        others = [name for name in real.processes if name != "a"]
        paths = [
            path for name in others for path in (real.folder / name).rglob("*") if path.is_file()
        ]
        paths += [*tmp_path.glob("*.sent"), *(real.folder / f"{name}.txt" for name in others)]
        marks = list(traces())
        found = [
            (p.name, m) for p in paths for whole in [p.read_bytes()] for m in marks if m in whole
        ]
        return found, (tmp_path / "a.sent").read_bytes(), real

    return leaks


def files_of(tables, tmp_path):
    folder = written(tables, tmp_path / "rows")
    return {name: folder / f"{name}.csv" for name in tables}


@pytest.mark.parametrize("case", ["serve", "compare", "unmasked", "number", "whole number"])
def test_a_table(leaks, settings, tmp_path, case):
    draw = np.random.default_rng(0)
    tables = {name: table(draw, name) for name in NAMES}
    # A site of one row, whose sums would be that row.
    tables["d"] = {key: own[:1] for key, own in table(draw, "d").items()} | {"x": [LONE]}
    own = settings(rounds=2, baselines=["alone"], data={"split": [0.6, 0.2, 0.2]})
    if "number" in case:
        for name, columns in tables.items():
            target = 100 + 30 * np.array(columns["x"])
            columns["ill"] = [LONE_TARGET] if name == "d" else target.round(case == "number")
    if case == "compare":
        del own["method"]
        own["compare"] = {"trials": 1}
    if case in ("unmasked", "number"):
        own["uplink"] = {"secure": False}
    found, sent, real = leaks(own, files_of(tables, tmp_path), *["--compare"] * (case == "compare"))
    assert not found
    assert b"nurse" in sent and b"west" in sent
    assert (b"update/" in sent) == ("uplink" in own)
    inputs = (real.hub / "wire/sites.json").read_text()
    assert '"record_id"' not in inputs.partition('"features"')[2].partition('"notices"')[0]
    assert "number" in case or "left out" in real.said("a").lower()


@pytest.mark.parametrize(("form", "model"), [(graph, "gcn"), (ratings, None), (text, "hf")])
def test_a_form_with_a_second_file(leaks, settings, tmp_path, form, model):
    (others := tmp_path / "others").mkdir()
    tables, key, keys = form(np.random.default_rng(0), others)
    for name, columns in tables.items():
        columns["ill"] = ["moonpox" if (name, i) == ("a", 0) else "ny"[i % 2] for i in range(ROWS)]
    own = tables["a"]
    if form is graph:
        own["node"] = [f"Zorblatt{node}" for node in own["node"]]
        pl.DataFrame({"from": own["node"][2:], "to": own["node"][:-2]}).write_csv(others / "a")
    elif form is text:
        own["review"] = [f"Zorblatt feels dizzy {review}" for review in own["review"]]
    else:
        for name, columns in tables.items():
            columns["ill"] = np.arange(ROWS) % 5 + 1
            columns["user"] = [
                PEOPLE[i % 12] if name == "a" else f"{name}{i % 12}" for i in range(ROWS)
            ]
        keys |= {"user": "user", "users": 12}
    data = {form.__name__: keys | {key: str(others / "all")}}
    found, sent, _ = leaks(
        settings(rounds=1, model=model, data=data),
        files_of(tables, tmp_path),
        joining=lambda name: ("--set", f"data.{form.__name__}.{key}={others / name}"),
    )
    assert not found and b"@secure/" in sent


@pytest.mark.parametrize(
    "data",
    [
        {"time": "t", "windows": {"length": 3, "channels": ["x", "rare"]}},
        {"modalities": {"channels": {"one": ["x"], "two": ["rare"]}}},
        {"periods": {"column": "t", "starts": [0, 120], "rounds": 1}},
    ],
    ids=["windows", "modalities", "periods"],
)
def test_a_form_in_one_table(leaks, settings, tmp_path, data):
    draw = np.random.default_rng(0)
    tables = {name: table(draw, name) | {"t": np.arange(240)} for name in NAMES}
    own = settings(rounds=None if "periods" in data else 1, model=None, data=data)
    found, sent, _ = leaks(own, files_of(tables, tmp_path))
    assert not found and b"@secure/" in sent


def test_images(leaks, settings, tmp_path):
    draw, folders = np.random.default_rng(0), {name: tmp_path / "pictures" / name for name in NAMES}
    for name, folder in folders.items():
        for label in ("no", "yes"):
            (folder / label).mkdir(parents=True)
            for i in range(16):
                pixels = draw.integers(0, 255, (8, 8), np.uint8)
                Image.fromarray(pixels).save(
                    folder / label / f"{PEOPLE[i] if name == 'a' else i}.png"
                )
    (folders["a"] / "moonpox").mkdir()
    shutil.copy(folders["a"] / "no/Zorblatt.png", folders["a"] / "moonpox")
    own = settings(rounds=1)
    del own["data"]
    found, sent, _ = leaks(own, folders)
    assert not found and b"@secure/" in sent
