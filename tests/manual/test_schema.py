"""The JSON Schema, held by another library against the reader of experiment files."""

import json
import tomllib

import jsonschema
import pytest
from manual.pages import PAGES, ROOT, blocks

from unalike import InputError
from unalike.config.reading import experiment_from

SCHEMA = json.loads((ROOT / "src/unalike/config/schema.json").read_text())
EDITOR = jsonschema.Draft202012Validator(SCHEMA)


def test_it_is_a_schema_and_takes_every_shipped_experiment():
    EDITOR.check_schema(SCHEMA)
    texts = [file.read_text() for file in (ROOT / "experiments").rglob("*.toml")]
    texts += [code for page in PAGES for code in blocks(page, "toml") if not code.startswith("# p")]
    assert len(texts) > 20
    # Editors give a schema TOML's dates as text.
    files = [json.loads(json.dumps(tomllib.loads(text), default=str)) for text in texts]
    assert [error.message for file in files for error in EDITOR.iter_errors(file)] == []


@pytest.mark.parametrize(
    "text",
    [
        "round = 3",
        "rounds = -1",
        "train.lr = 'fast'",
        "train.optimiser = 'adam'",
        "schedule.kind = 'later'",
        "uplink.compress.bits = 9",
        "data.partition.kind = 'other'",
    ],
)
def test_an_editor_flags_what_the_reader_refuses(text):
    assert not EDITOR.is_valid(tomllib.loads(text))
    with pytest.raises(InputError):
        experiment_from(tomllib.loads(text))
