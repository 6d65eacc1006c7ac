import json
import subprocess
import sys

import pytest
from deploy.light.linear_site import EXPERIMENT, ROWS, Logistic, X

from unalike import InputError, light
from unalike.config.reading import merged
from unalike.deploy.https.invites import Invite
from unalike.deploy.light import joining
from unalike.deploy.site import handler


@pytest.fixture
def join(tmp_path, monkeypatch):
    monkeypatch.setattr(handler, "TaskClient", lambda *_: pytest.fail("it called the coordinator"))

    def join(changes=None, compare=False, rows=ROWS, yes=True):
        offer = {"run": "0" * 32, "compare": compare, "methods": []}
        offer["experiment"] = merged(EXPERIMENT, changes or {})
        Invite("s", "https://127.0.0.1:1", None, "secret", offer).write(tmp_path / "invite.json")
        light.join(tmp_path / "invite.json", Logistic, rows, tmp_path / "out", yes=yes)

    return join


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"changes": {"data": {"schema": None}}}, "no data.schema"),
        ({"changes": {"uplink": {"compress": {"bits": 8}}}}, "uplink.compress"),
        ({"changes": {"data": {"windows": {}, "periods": {}}}}, "data.windows and data.periods"),
        ({"changes": {"uplink": {"privacy": {"epsilon": 1}}}}, "uplink.privacy"),
        ({"changes": {"downlink": {"compress": {"bits": 8}}}}, "downlink.compress"),
        ({"changes": {"method": {"correction": "spc"}}}, "method.correction"),
        ({"changes": {"method": {"name": "scaffold"}}}, "can do only"),
        ({"changes": {"method": {"name": "pfedes"}}}, r'pass methods=\["pfedes"\]'),
        ({"compare": True}, "comparison"),
        ({"rows": {"train": (X[:, :2], ROWS["train"][1])}}, r"Give an array of \(10, 3\)"),
        ({"rows": {"train": (X, list("ababababca"))}}, 'row 8: the label "c"'),
        ({"yes": False}, "(?s)reads this site.s updates.*how many rows it has"),
    ],
)
def test_it_refuses_before_it_sends_or_writes_anything(join, tmp_path, given, words):
    with pytest.raises(InputError, match=words):
        join(**given)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("file", ["light.json", "model.safetensors"])
def test_another_runs_directory_is_left_alone(join, tmp_path, file):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / file).write_text(json.dumps({"format": 1, "run": "1", "name": "s"}))
    with pytest.raises(InputError, match="another run's"):
        join()


def test_a_directory_in_use_is_refused(join, tmp_path):
    letter = Invite("s", "", None, "", {"run": "0" * 32})
    with joining._claimed(tmp_path / "out", letter), pytest.raises(InputError, match="in use"):
        join()


def test_it_imports_only_what_its_install_line_brings():
    program = """
import sys, sysconfig
sysconfig.get_config_vars()  # It imports a module of the standard library that is not listed.
INSTALLED = {"numpy", "safetensors", "filelock", "tenacity", "unalike"}
INSTALLED |= {"pydantic", "pydantic_core", "annotated_types"}
INSTALLED |= {"typing_extensions", "typing_inspection"}
INSTALLED |= {"httpx", "httpcore", "h11", "anyio", "idna", "certifi"}
class Bar:
    def find_spec(self, name, *_):
        if name.partition(".")[0] not in {*INSTALLED, *sys.stdlib_module_names}:
            raise ImportError(name)
sys.meta_path.insert(0, Bar())
import unalike.light
"""
    subprocess.run([sys.executable, "-c", program], check=True)
