"""`make test-flower` runs these, in the environment that has Flower."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import unalike
from unalike.deploy.https.audit_log import verify

pytest.importorskip("flwr")

from flwr.app import Context, Error, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from unalike import flower
from unalike.deploy.flower import pack, unpack

pytestmark = pytest.mark.slow


def digests(folder, names="abc"):
    found = {
        name: json.loads(next(folder.glob(f"{name}/*/results.json")).read_text()) for name in names
    }
    return {name: own["clients"][name]["digest"] for name, own in found.items()}


@pytest.mark.usefixtures("only_loopback")
def test_under_flowers_runtime_the_digests_are_the_simulations(settings, tmp_path, go):
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    environment = {"FLWR_HOME": str(tmp_path / "flwr"), "RAY_USAGE_STATS_ENABLED": "0"}
    environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    command = [sys.executable, Path(__file__).with_name("runtime.py"), tmp_path]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=400)
    assert digests(tmp_path) == go(None, **settings).digests
    (site,) = (tmp_path / "a").iterdir()
    assert unalike.predict(site, tmp_path / "files" / "a.csv", "a").height
    sent = {key for line in verify(site / "log.jsonl") for key in line.get("sends", ())}
    assert sent & {"update", "validation", "@secure"} == {"@secure"}
    assert not (site / "checkpoints").exists()


class Grid:
    """Nodes that answer at once. `meddle` may stand in for a node's reply."""

    def __init__(self, folder, meddle, configs):
        self.replies, self.seen, self._meddle, self.nodes = {}, [], meddle, {}
        for node, name in enumerate("abc", 10):
            own = {"name": name, "data": f"{folder}/files/{name}.csv", "out": f"{folder}/{name}"}
            self.nodes[node] = own | {"yes": True} | configs.get(name, {})

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        for message in messages:
            node, key = message.metadata.dst_node_id, str(len(self.seen))
            message.metadata.__dict__["_message_id"] = key
            context = Context(1, node, self.nodes[node], RecordDict(), {})
            reply = flower.client_app()(message, context)
            self.seen.append(str(reply.content))
            own = SimpleNamespace(name=self.nodes[node]["name"], node=node, message=message)
            own.task = unpack(message.content)[0]
            self.replies[key] = self._meddle(self, own) or reply
            yield key

    def pull_messages(self, keys):
        found = [self.replies.pop(key) for key in keys if key in self.replies]
        return [reply for reply in found if reply.metadata.src_node_id in self.nodes]

    def send_and_receive(self, messages, timeout):
        return self.pull_messages(list(self.push_messages(messages)))


@pytest.fixture
def serve(settings, tmp_path, monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)

    def serve(meddle=lambda *_: None, configs=None, **changes):
        grid = serve.grid = Grid(tmp_path, meddle, configs or {})
        app = flower.server_app(None, tmp_path / "hub", clients=[*"abc"], **settings | changes)
        app(grid, Context(1, 0, {}, RecordDict(), {}))
        return json.loads((tmp_path / "hub" / "results.json").read_text())

    return serve


def test_a_failed_run_goes_on_and_a_node_may_return_under_another_id(serve, settings, tmp_path, go):
    def crashes(grid, own):
        if own.name == "b" and own.task.get("round") == 2:
            return Message(Error(0, "out of memory"), reply_to=own.message)

    def restarts(grid, own):
        if own.node == 10 and own.task.get("round") == 3:
            grid.nodes[20] = grid.nodes.pop(10)

    with pytest.raises(unalike.InputError, match=r'"b" cannot go on.*out of memory'):
        serve(crashes)
    serve(restarts)
    assert digests(tmp_path) == go(None, **settings).digests
    with pytest.raises(unalike.InputError, match="holds another run"):
        serve(rounds=4)


def test_a_secure_sum_that_is_asked_for_runs_under_flower(serve, settings, tmp_path, go):
    changes = {"rounds": 2, "uplink": {"secure": True}}
    serve(schedule={"kind": "deadline", "deadline": 600}, **changes)
    assert digests(tmp_path) == go(None, **settings | changes).digests
    (site,) = (tmp_path / "a").iterdir()
    sent = {key for line in verify(site / "log.jsonl") for key in line.get("sends", ())}
    assert sent & {"update", "validation", "@secure"} == {"@secure"}


def test_an_undeclared_reply_is_screened_out(serve, tmp_path):
    def garbles(grid, own):
        if own.name == "b" and own.task.get("op") == "train":
            return Message(pack({}, b"no tensors"), reply_to=own.message)

    serve(garbles, rounds=1, uplink={"secure": False})
    line = json.loads((tmp_path / "hub" / "rounds.jsonl").read_text())
    assert (sorted(line["answered"]), list(line["screened"])) == (["a", "c"], ["b"])


@pytest.mark.parametrize("cause", ["consent", "policy", "data"])
def test_a_node_declines_by_its_own_config_and_keeps_the_reason(serve, tmp_path, caplog, cause):
    (tmp_path / "policy.toml").write_text('methods = ["fedavg"]')
    config, words = {
        "consent": ({"yes": False}, "how many rows it has"),
        "policy": ({"policy": str(tmp_path / "policy.toml")}, "policy allows only"),
        "data": ({"data": str(tmp_path / "planted.csv")}, "planted"),
    }[cause]
    with pytest.raises(unalike.InputError, match=r'"b" cannot go on\. It declined'):
        serve(configs={"b": config})
    assert words in caplog.text
    assert words not in "".join(serve.grid.seen)
    assert not (tmp_path / "b").exists()


def test_a_run_with_a_deadline_goes_on_without_a_node_that_declines(serve):
    found = serve(
        configs={"b": {"yes": False}}, rounds=1, schedule={"kind": "deadline", "deadline": 60}
    )
    assert list(found["clients"]) == ["a", "c"]
