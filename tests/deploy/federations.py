"""Coordinators and sites as processes of their own, each running the command."""

import json
import multiprocessing
import os
import signal
import sys
import time
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import tomli_w

# Each process starts from one that has the imports behind it, and nothing else.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["deploy.preloaded"])
# Only a test that fails waits this long.
PATIENCE = 300


def _command(arguments, output, before):
    from unalike.cli.main import main

    with open(output, "ab", buffering=0) as file:  # noqa: PTH123
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if before:
        before()
    sys.argv = ["unalike", *arguments]
    main()


def _start_forkserver():
    # It does not inherit pytest's path.
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
        forkserver.ensure_running()


def until(condition, seconds=PATIENCE):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it did not happen in time"
        time.sleep(0.02)
    return found


class Federation:
    """The coordinator is called "hub". Each party's directory and output are under `folder`."""

    def __init__(self, folder):
        self.folder, self.processes, self._commands = folder, {}, {}
        self.hub = folder / "hub"
        folder.mkdir(parents=True, exist_ok=True)

    def serve(self, settings, sites, *options, before=None):
        file = self.folder / "experiment.toml"
        file.write_text(tomli_w.dumps(settings))
        listen = () if "--listen" in options else ("--listen", "127.0.0.1:0")
        own = ("--out", self.hub, "--clients", ",".join(sites), *listen, *options)
        self.start("hub", "serve", file, *own, before=before)
        until(lambda: all(self.invite(name).exists() for name in sites) or not self.alive("hub"))
        return self

    def invite(self, name):
        return self.hub / "invites" / f"{name}.json"

    def join(self, name, data, *options, before=None):
        own = ("--data", data, "--out", self.folder / name, "--yes", *options)
        self.start(name, "join", self.invite(name), *own, before=before)

    def start(self, name, *arguments, before=None):
        arguments = [str(own) for own in arguments]
        self._commands.setdefault(name, arguments)
        output = str(self.folder / f"{name}.txt")
        self.processes[name] = _CONTEXT.Process(target=_command, args=(arguments, output, before))
        _start_forkserver()
        self.processes[name].start()

    def restart(self, name):
        """By `resume`, or by its first command if that had not got far enough."""
        begun = (self.folder / name / ("run.json" if name == "hub" else "invite.json")).exists()
        self.start(name, *(["resume", self.folder / name] if begun else self._commands[name]))

    def alive(self, name):
        return self.processes[name].is_alive()

    def kill(self, name, how=signal.SIGKILL):
        if self.alive(name):
            os.kill(self.processes[name].pid, how)
        assert self.ended(name) is not None, f"{name} did not stop"

    def ended(self, name):
        self.processes[name].join(PATIENCE)
        return self.processes[name].exitcode

    def check(self, *names):
        """Fail, with its output, if one of these, or of all, has failed."""
        for name in names or self.processes:
            assert self.processes[name].exitcode in (None, 0), self.said(name)

    def finish(self, *names, seconds=PATIENCE):
        """Wait until these, or all, have ended well. One that fails ends the wait at once."""

        def over():
            ended = not any(map(self.alive, names or self.processes))
            self.check(*names)
            return ended

        until(over, seconds)
        return self

    def said(self, name):
        return (self.folder / f"{name}.txt").read_text()

    def results(self, name):
        return json.loads((self.folder / name / "results.json").read_text())

    def digests(self):
        sites = [name for name in self.processes if name != "hub"]
        return {name: self.results(name)["clients"][name]["digest"] for name in sites}

    def lines(self, name="hub", file="rounds.jsonl"):
        path = self.folder / name / file
        text = path.read_text() if path.exists() else ""
        return [json.loads(line) for line in text[: text.rfind("\n") + 1].splitlines()]

    def close(self):
        for name in self.processes:
            self.kill(name)
